"""What must match for a run to resume: its settings, and digests of its data and code. Imports no torch.

The keys are stored in run folders, and one that an earlier run lacks is not compared: never rename one.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.migrations import current_facts
from kiln.observe.events import to_json_text
from kiln.run_files import CWD, DATA_SPEC
from kiln.settings import Settings, flag_of
from kiln.settings.declaration import DECLARATIONS
from kiln.settings.specs import CLASSIFICATION

_BINDING = [name for name, declared in DECLARATIONS.items() if declared.on_resume.startswith("must match")]
_KEEPS_SCORES = {flag_of(name) for name in _BINDING if DECLARATIONS[name].on_resume.endswith("keeps scores")}


def identity_of(
    settings: Settings, *, steps: int, data: dict[str, Any], spec: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`spec` and the working directory are stored with it, but not compared: the digests cover the data."""
    given = {flag_of(name): value for name, value in asdict(settings).items() if name in _BINDING}
    given["--objective"] = settings.objective or CLASSIFICATION
    identity = {"steps": steps, "facts": given | data, CWD: Path.cwd()}
    return json.loads(to_json_text(identity | ({DATA_SPEC: spec} if spec else {})))


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Extending a run is not a difference. What an older version did not record cannot be compared."""
    facts = current_facts(now["facts"], now["facts"])
    before = current_facts(earlier["facts"], facts) if earlier.get("facts") else {}
    found = [_change(name, before[name], value) for name, value in facts.items() if before.get(name, value) != value]
    if not found and now["steps"] < earlier.get("steps", 0):
        found.append(f"--epochs and --max-steps gave {earlier['steps']:,} steps, and now give {now['steps']:,}")
    return found


def has_same_scoring(earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the same weights would still get the same validation scores."""
    facts = {name: value for name, value in now["facts"].items() if name not in _KEEPS_SCORES}
    facts |= {
        name: value for name, value in current_facts(earlier.get("facts", {}), {}).items() if name in _KEEPS_SCORES
    }
    return bool(earlier) and not differences(earlier, {"facts": facts, "steps": earlier.get("steps", 0)})


def require_same_on_all_ranks(identities: list[dict[str, Any]]) -> None:
    """Checks that all ranks have the same identity."""
    for rank, identity in enumerate(identities):
        if found := differences(identities[0], identity) or differences(identity, identities[0]):
            cause = f"rank {rank} was given a different run from rank 0: {'; '.join(found)}."
            raise InputError(cause, "give every node the same command and the same data.")


def _change(name: str, before: object, now: object) -> str:
    if name.endswith(("data", "code")):  # a digest says nothing to a reader
        return f"the {name} has changed"
    return f"{name} was {_shown(before)}, and is now {_shown(now)}"


def _shown(value: object) -> str:
    text = "not given" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:79]}…"
