"""The file names in a run folder, and which files there torchkiln wrote: `--out` may be a folder of the user's."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.migrations import current_document, is_unmarked_run, unlisted_files

FORMAT = 1

WEIGHTS = "model.safetensors"
"""The trained weights, under the model's own key names. A text model has its config and tokenizer beside them."""
MODEL = "model.json"
"""The model's name, the classes in order, and the preprocessing."""
ADAPTER = "adapter"
"""With `--lora`: the LoRA adapter, in PEFT's format."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_BASE = "kiln-base.json"  # in adapter/: the digest, folder and quantization of its base model
ADAPTER_FILES = ("README.md", ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_BASE)
CHAT_TEMPLATE = "chat_template.jinja"
SUMMARY = "summary.json"
"""How the run ended, with its validation metrics and throughput."""
SETTINGS = "settings.json"
"""The settings, with the task's defaults filled in. `train --config RUN/settings.json` repeats the run."""
EVENTS = "events.jsonl"
"""The run's history, one JSON event per line."""
IDENTITY = "identity.json"
"""The settings and data digests that must match to resume; how the `data` is read; and the working directory."""
SPLIT_KEYS = "kiln-splits.npz"
"""A hash of each sample of each split, by which `kiln eval` leaves out what was trained on."""
CHECKPOINTS = "checkpoints"
"""The most recent checkpoints and the best one, each in a folder `step-N`."""
MEASUREMENTS = "measurements.json"
"""The timings of the plan's trial steps, the compile time, and any failure of CUDA graphs."""
MISTAKES = "mistakes.json"
"""A classifier's confusion matrix and its worst misclassified samples, for the report."""
REPORT = "report.html"
"""The page that `kiln report` writes."""
LOG = "kiln.log"
"""The output of a background run, your own command, a hyperparameter search or a trial."""
MEMORY_SUMMARY = "out-of-memory.txt"
"""Written when memory runs out, or nearly does: the error, the memory use and the largest tensors."""
COMPILED = "compile-cache"
"""The code that `torch.compile` generated, which a resume reuses."""
TENSORBOARD = "tensorboard"
"""With `--tensorboard`: TensorBoard's event files."""
TENSORBOARD_SUFFIX = ".kiln"
WANDB = "wandb"
"""With `--wandb`: the local files of Weights & Biases."""
WANDB_RUN = "wandb.json"
"""With `--wandb`: the ID of the W&B run, which a resume continues."""
SENT = ".last-step"  # in tensorboard/ and in wandb/
SYNC = "sync.json"
"""With `--sync`: the bucket's address, and the run's generation there."""
DRY_RUN = "dry-run"
"""The run folder of a `--dry-run`. The real run removes it."""
PREVIOUS = "previous"
"""Earlier runs that `--fresh` moved aside, and files that a later start replaced, each in a numbered folder."""

COMMAND = "kiln-command.json"
"""Of your own command: its arguments without secrets, `train`'s flags, and its summary."""
UNFINISHED = "unfinished"
"""Of a command, after `kiln runs pull`: the files that a crash may have left half-written."""
ATTEMPTS = ".kiln-attempts.json"
"""Of a command: when it ran and crashed in this folder."""
REPORTED = ".kiln-callback.jsonl"
"""Of a command: what its callback has reported since it last started."""
SYNCED_FILES = "files.json"  # in .sync/

STUDY = "study.json"
"""Of `kiln tune`: the search space, each trial's settings and score, and the best trial."""
STUDY_STORE = "study.db"
"""Of `kiln tune`: Optuna's SQLite database."""
TRIALS = "trials"
"""Of `kiln tune`: a numbered run folder for each trial."""

WRITTEN = ".kiln-files.json"
"""Marks the folder as a run folder, and lists the files of the final model."""
LOCK = ".lock"
"""Locked during training, so that two runs cannot use one folder."""
JOB = ".kiln-job"
"""Locked for as long as the command lives, including while it loads data or restarts its ranks."""
FRESH = ".fresh"
"""Records which command applied `--fresh`, so that restarted ranks do not start over again."""
RESERVE = ".kiln-reserve"
"""Holds some space while the run lives, so that its end can be recorded on a full disk."""
KEPT = ".kiln-kept"  # beside a command's folder, or else in it
SYNC_WORK = ".sync"
"""With `--sync`: files that are being uploaded or downloaded."""
DATA_SPEC, CWD = "data", "cwd"  # the keys of IDENTITY that are not compared

# The settings come last, so that a move or a deletion that fails can be tried again.
_FILES = (
    MEMORY_SUMMARY,
    WANDB_RUN,
    SYNC,
    SUMMARY,
    MODEL,
    MEASUREMENTS,
    SPLIT_KEYS,
    EVENTS,
    IDENTITY,
    SETTINGS,
)
_IN_CHECKPOINTS = re.compile(r"(damaged-)?step-\d{10}(-validated)?|\.partial|\.?load-\d+\.json(\.partial)?")
_END_OF_A_REPORT = b"Written by torchkiln"
_DEEPEST = 4


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return current_document(path.name, document) if isinstance(document, dict) else {}


def without_data(summary: dict[str, Any]) -> dict[str, Any]:
    """What may go to another service: the sample answers quote the dataset."""
    return {name: value for name, value in summary.items() if name != "answers"}


def has_run_settings(folder: Path) -> bool:
    """Many programs write a settings.json, so that alone is no proof."""
    settings = read_json(folder / SETTINGS)
    return settings.get("format") == FORMAT and {"batch_size", "checkpoint_every"} <= settings.keys()


def is_run_folder(folder: Path) -> bool:
    return read_json(folder / WRITTEN).get("format") == FORMAT or (has_run_settings(folder) and is_unmarked_run(folder))


def is_study(folder: Path) -> bool:
    study = read_json(folder / STUDY)
    return study.get("format") == FORMAT and {"space", "wanted"} <= study.keys()


def is_command_run(folder: Path) -> bool:
    record = read_json(folder / COMMAND)
    return record.get("format") == FORMAT and {"command", "settings"} <= record.keys()


def has_command_summary(folder: Path) -> bool:
    """False for a summary.json that the command itself has written."""
    summary = read_json(folder / SUMMARY)
    return summary.get("format") == FORMAT and {"status", "exit_status", "restarts"} <= summary.keys()


def is_own_report(file: Path) -> bool:
    return file.is_file() and _END_OF_A_REPORT in file.read_bytes()[-200:]


def own_paths(folder: Path) -> list[str]:
    """The files of the run in this folder, relative to it, without its caches, locks and log."""
    if not is_run_folder(folder):
        return []
    found = [*_among_shared(folder), *result_paths(folder), *_checkpoints(folder), *_FILES]
    return [path for path in dict.fromkeys(found) if os.path.lexists(folder / path)]


def result_paths(folder: Path) -> list[str]:
    """Each file by itself, since a user may add to a folder such as adapter/."""
    paths = _inside(read_json(folder / WRITTEN).get("result"))
    for name in _inside(read_json(folder / MODEL).get("files")):
        if not (folder / name).is_dir():
            paths.append(name)
        elif not any(path.startswith(f"{name}/") for path in paths):
            paths += [str(path.relative_to(folder)) for path in unlisted_files(folder / name)]
    return list(dict.fromkeys(paths))


def files_below(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file())


def require_free(folder: Path, result: Sequence[str] = ()) -> None:
    """Refuses a folder in which the run would overwrite someone else's file. `result` names the result's files."""
    if is_command_run(folder):
        raise InputError(f"{folder} holds the run of a script or a command.", "use another --out.")
    taken = [*result, *(name.partition("/")[0] for name in result if not (folder / name.partition("/")[0]).is_dir())]
    if is_run_folder(folder):
        own = result_paths(folder)
        taken = [name for name in taken if not any(path == name or path.startswith(f"{name}/") for path in own)]
        what = "holds"
    else:
        taken += [*_FILES, COMPILED, *_checkpoints(folder)]
        what = f"is not a run folder of format {FORMAT}, and holds"
    if clash := next((name for name in taken if os.path.lexists(folder / name)), None):
        cause = f"{folder} {what} {clash}, which this run did not write, and would overwrite."
        raise InputError(cause, "use another --out, or move that away.")


def is_output(folder: Path, depth: int = _DEEPEST) -> bool:
    """Whether it is a run or a study, or holds nothing else, as runs/ does. No such folder is read as data."""
    if os.path.lexists(folder / JOB) or is_run_folder(folder) or is_study(folder) or is_command_run(folder):
        return True
    has_any = False
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not (entry.name.startswith(".") or entry.name.endswith(".log")):
                    if not (depth and entry.is_dir() and is_output(Path(entry.path), depth - 1)):
                        return False
                    has_any = True
    except OSError:
        return False
    return has_any


def output_names(folder: Path) -> set[str]:
    """The names to skip when the dataset's folder is also --out."""
    if not (is_run_folder(folder) or is_study(folder)):
        return set()
    beside = {LOG, COMPILED, STUDY, STUDY_STORE}
    own = set(own_paths(folder))
    tops = {path.partition("/")[0] for path in own}
    return beside | {
        top for top in tops if all(f"{top}/{each.name}" in own for each in (folder / top).glob("*")) or top in own
    }


def _checkpoints(folder: Path) -> list[str]:
    found = (path.name for path in (folder / CHECKPOINTS).glob("*"))
    return [f"{CHECKPOINTS}/{name}" for name in sorted(found) if _IN_CHECKPOINTS.fullmatch(name)]


def _among_shared(folder: Path) -> Iterator[str]:
    """Other programs write to these places too."""
    if is_own_report(folder / REPORT):
        yield REPORT
    if "confusion" in read_json(folder / MISTAKES):
        yield MISTAKES
    curves = [*(folder / TENSORBOARD).glob(f"events.out.tfevents.*{TENSORBOARD_SUFFIX}")]
    if run_id := read_json(folder / WANDB_RUN).get("id"):
        curves += [path for path in (folder / WANDB).glob("*run-*") if path.name.endswith(f"-{run_id}")]
    yield from (str(path.relative_to(folder)) for path in curves)
    yield from (f"{place}/{SENT}" for place in (TENSORBOARD, WANDB))


def _inside(paths: object) -> list[str]:
    """A record that was edited must not lead out of the folder."""
    listed = [path for path in paths if isinstance(path, str)] if isinstance(paths, list) else []
    return [path for path in listed if not {"", ".", ".."} & set(path.split("/"))]
