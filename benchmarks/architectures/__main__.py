"""`python -m benchmarks.architectures [NAME…]`: exits 1 if a model neither trains nor is refused with a cause."""

import argparse
import json
import multiprocessing
import resource
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import transformers

from benchmarks.architectures.images import smallest_of_each_family, try_image_model
from benchmarks.architectures.text import TYPES, try_text_model
from benchmarks.architectures.training import Misread, NotBuilt
from kiln.errors import InputError

Case = Callable[[Path], None]
_MOST_BYTES = 18 * 2**30


def cases() -> dict[tuple[str, str], Case]:
    """By group and architecture."""
    found: dict[tuple[str, str], Case] = {
        (objective + " with LoRA" * lora, name): partial(try_text_model, name, objective, lora=lora)
        for objective, names in TYPES.items()
        for name in names
        for lora in (False, True)
    }
    return found | {("timm", name): partial(try_image_model, name) for name in smallest_of_each_family().values()}


def outcome_of(case: Case) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            case(Path(folder))
        except NotBuilt as error:
            return "not built", str(error)
        except Misread as error:
            return "adapter misread", str(error)
        except InputError as error:
            return "refused", error.cause.replace(f"{folder}/base", "it")
        except Exception:
            return "failed", traceback.format_exc(-3)
    return "passed", ""


def _apart(case: Case) -> tuple[str, str]:
    """These are large, and training keeps the memory that it has used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(outcome_of, case).result()
        except BrokenProcessPool:
            return "failed", "its process crashed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="an architecture or a group; by default all")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="keeps the outcomes; what has passed is not run again"
    )
    options = parser.parse_args()
    # A tiny config that has left one size large must fail, and not take the machine with it.
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for (group, name), case in cases().items():
        own = results.setdefault(group, {})
        if (not options.names or {group, name} & set(options.names)) and own.get(name, [""])[0] != "passed":
            own[name] = _apart(case) if group == "timm" else outcome_of(case)
            print(f"{group}: {name}:", *own[name], flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    counts = {group: Counter(outcome for outcome, _ in own.values()) for group, own in results.items() if own}
    for group, count in counts.items():
        print(f"{group}: " + ", ".join(f"{number} {outcome}" for outcome, number in count.most_common()))
    raise SystemExit(any(count["failed"] for count in counts.values()))


if __name__ == "__main__":
    main()
