"""Which files in a folder torchkiln wrote. `--out` may be a folder in use, whose other files are not touched."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kiln import run_files as names
from kiln.errors import InputError
from kiln.run_files import FORMAT, read_json

# The settings come last, so that a move or a deletion that fails can be tried again.
_FILES = (
    names.MEMORY_SUMMARY,
    names.WANDB_RUN,
    names.SYNC,
    names.SUMMARY,
    names.MODEL,
    names.MEASUREMENTS,
    names.EVENTS,
    names.IDENTITY,
    names.SETTINGS,
)
_IN_CHECKPOINTS = re.compile(r"(damaged-)?step-\d{10}(-validated)?|\.partial|\.?load-\d+\.json(\.partial)?")
_END_OF_A_REPORT = b"Written by torchkiln"
_DEEPEST = 4


def has_run_settings(folder: Path) -> bool:
    """Many programs write a settings.json, so that alone is no proof."""
    settings = read_json(folder / names.SETTINGS)
    return settings.get("format") == FORMAT and {"batch_size", "checkpoint_every"} <= settings.keys()


def is_run_folder(folder: Path) -> bool:
    if read_json(folder / names.WRITTEN).get("format") == FORMAT:
        return True
    # Older runs lack that record. A copy of settings.json alone, made for --config, is not a run.
    return has_run_settings(folder) and any((folder / name).exists() for name in (names.IDENTITY, names.EVENTS))


def is_study(folder: Path) -> bool:
    study = read_json(folder / names.STUDY)
    return study.get("format") == FORMAT and {"space", "wanted"} <= study.keys()


def is_command_run(folder: Path) -> bool:
    record = read_json(folder / names.COMMAND)
    return record.get("format") == FORMAT and {"command", "settings"} <= record.keys()


def has_command_summary(folder: Path) -> bool:
    """False for a summary.json that the command itself has written."""
    summary = read_json(folder / names.SUMMARY)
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
    paths = _inside(read_json(folder / names.WRITTEN).get("result"))
    for name in _inside(read_json(folder / names.MODEL).get("files")):
        if not (folder / name).is_dir():
            paths.append(name)
        elif not any(path.startswith(f"{name}/") for path in paths):
            within = names.ADAPTER_FILES if name == names.ADAPTER else files_below(folder / name)
            paths += [f"{name}/{file}" for file in within]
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
        taken += [*_FILES, names.COMPILED, *_checkpoints(folder)]
        what = f"is not a run folder of format {FORMAT}, and holds"
    if clash := next((name for name in taken if os.path.lexists(folder / name)), None):
        cause = f"{folder} {what} {clash}, which this run did not write, and would overwrite."
        raise InputError(cause, "use another --out, or move that away.")


def is_output(folder: Path, depth: int = _DEEPEST) -> bool:
    """Whether it is a run or a study, or holds nothing else, as runs/ does. No such folder is read as data."""
    if os.path.lexists(folder / names.JOB) or is_run_folder(folder) or is_study(folder) or is_command_run(folder):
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
    beside = {names.LOG, names.COMPILED, names.STUDY, names.STUDY_STORE}
    own = set(own_paths(folder))
    tops = {path.partition("/")[0] for path in own}
    return beside | {
        top for top in tops if all(f"{top}/{each.name}" in own for each in (folder / top).glob("*")) or top in own
    }


def _checkpoints(folder: Path) -> list[str]:
    found = (path.name for path in (folder / names.CHECKPOINTS).glob("*"))
    return [f"{names.CHECKPOINTS}/{name}" for name in sorted(found) if _IN_CHECKPOINTS.fullmatch(name)]


def _among_shared(folder: Path) -> Iterator[str]:
    """Other programs write to these places too."""
    if is_own_report(folder / names.REPORT):
        yield names.REPORT
    if "confusion" in read_json(folder / names.MISTAKES):
        yield names.MISTAKES
    curves = [*(folder / names.TENSORBOARD).glob(f"events.out.tfevents.*{names.TENSORBOARD_SUFFIX}")]
    if run_id := read_json(folder / names.WANDB_RUN).get("id"):
        curves += [path for path in (folder / names.WANDB).glob("*run-*") if path.name.endswith(f"-{run_id}")]
    yield from (str(path.relative_to(folder)) for path in curves)
    yield from (f"{place}/{names.SENT}" for place in (names.TENSORBOARD, names.WANDB))


def _inside(paths: object) -> list[str]:
    """A record that was edited must not lead out of the folder."""
    listed = [path for path in paths if isinstance(path, str)] if isinstance(paths, list) else []
    return [path for path in listed if not {"", ".", ".."} & set(path.split("/"))]
