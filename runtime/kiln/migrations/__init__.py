"""Opens what earlier releases stored. Every rule that holds only for their runs is in this package.

This module has those for a run folder's files. It imports nothing of kiln, since every reader of a run folder uses it.
"""

import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

_RENAMED = {"clip": "max_grad_norm", "keep": "keep_weights", "shard": "fsdp", "processes": "nproc_per_node"}
_RENAMED_FLAGS = {f"--{old}": f"--{new.replace('_', '-')}" for old, new in _RENAMED.items()}
_UNSTORED_DEFAULTS = {
    **dict.fromkeys(("--warmup-steps", "--class-weights", "--freeze", "--eval-every", "--metric")),
    **dict.fromkeys(("--lora-alpha", "--lora-targets", "--quantize", "--chat-template")),
    **dict.fromkeys(("--label-smoothing", "--ema", "--mixup", "--cutmix", "--lora-dropout"), 0.0),
    "--optimizer": "adamw",
    "--dpo-beta": 0.1,
}
"""Format 1 leaves these out of a run's identity while they have these values."""
_NOT_APPLICABLE = {
    "only a GPU uses it",
    "only worker processes use it",
    "only image files use it",
    "only picture files use it",
    "only a run on the CPU uses it",
    "only the built-in image task uses it",
    "only torch.compile uses it",
    "only a language model uses it",
}
"""Before a plan's rows had the key `applies`, these reasons stood for it."""

OLD_SYNC_FILES = ("sync.json", "sent.json")
"""What format 1 also left in .sync/."""
_OLD_ADAPTER_FILES = ("README.md", "adapter_config.json", "adapter_model.safetensors", "kiln-base.json")


def current_settings(stored: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in stored.items()}


def current_document(name: str, document: dict[str, Any]) -> dict[str, Any]:
    """A JSON file of a run folder, as this version would have written it."""
    if name == "settings.json":
        return current_settings(document)
    if name not in ("kiln-command.json", "study.json"):
        return document
    for holder in (document, *(trial for trial in document.get("trials") or () if isinstance(trial, dict))):
        for key in ("settings", "space", "best_params", "params"):
            if isinstance(holder.get(key), dict):
                holder[key] = current_settings(holder[key])
    if name == "study.json" and isinstance(document.get("arguments"), list):
        document["arguments"] = list(map(_current_argument, document["arguments"]))
    return document


def _current_argument(word: str) -> str:
    searched = re.sub(r"^(--space=)(\w+)", lambda found: found[1] + _RENAMED.get(found[2], found[2]), word)
    return _RENAMED_FLAGS.get(word, searched)


def is_unmarked_run(folder: Path) -> bool:
    """The first release wrote no .kiln-files.json. A copy of settings.json alone, made for --config, is not a run."""
    return (folder / "identity.json").exists() or (folder / "events.jsonl").exists()


def unlisted_files(result: Path) -> list[Path]:
    """The files in a folder that model.json names, for a run with no .kiln-files.json to list them."""
    if result.name == "adapter":
        return [result / name for name in _OLD_ADAPTER_FILES]
    return sorted(path for path in result.rglob("*") if path.is_symlink() or path.is_file())


def current_plan(stored: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The plan of a summary, or of a `plan` event."""
    return {name: {"applies": row["reason"] not in _NOT_APPLICABLE} | row for name, row in stored.items()}


def migrate_study(database: Path) -> None:
    """A file that is damaged is left for Optuna to report."""
    if database.exists():
        with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as connection, connection:
            connection.executemany("UPDATE trial_params SET param_name = ?2 WHERE param_name = ?1", _RENAMED.items())


def current_facts(stored: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A run's facts as this version would have written them. `now` has those that they will be compared with."""
    facts = _UNSTORED_DEFAULTS | {_RENAMED_FLAGS.get(name, name): value for name, value in stored.items()}
    if "classes" in now and str(facts.get("classes")) == re.sub(r"(?<=\d),(?=\d)", ".", str(now["classes"])):
        facts["classes"] = now["classes"]  # the first release spelled the label 1,500 as 1.500
    return facts
