"""Lists the files that a job has written to its folder, and tells what kind each is."""

import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kiln import run_files as names
from kiln.ownership import is_own_report
from kiln.rundir.file_formats import POINTER
from kiln.rundir.secrets import CREDENTIAL_FILE
from kiln.rundir.stop_requests import STOP

_LOCAL = {names.LOCK, names.JOB, names.FRESH, names.SYNC_WORK, names.COMPILED, names.ATTEMPTS, names.REPORTED, STOP}
_LOCAL |= {names.RESERVE, names.KEPT, "__pycache__"}
_TEMPORARY = re.compile(r"(^|/)(\.tmp[^/]*|\.nfs[^/]*|tmp-checkpoint-\d+)(/|$)|\.(tmp|temp|part|partial)(/|$)")
_ASIDE = re.compile(rf"({names.PREVIOUS}/\d+|{names.UNFINISHED})/")
_CHECKPOINT = re.compile(r"(checkpoint|ckpt)[-_=]?\d+|step-\d{10}(-validated)?|.*\.ckpt")
_CHECKPOINT_OR_STAGE = re.compile(r"(global_)?(step|epoch|iter)[-_=]?\d+")
_OUTPUT = re.compile(r".*\.(log|out|err|wandb)|events\.out\.tfevents\..*", re.DOTALL)
_TABLES = (".txt", ".csv", ".tsv", ".jsonl")
_WEIGHTS: tuple[str, ...]
_WEIGHTS = (".pt", ".pth", ".pth.tar", ".bin", ".safetensors", ".ckpt", ".distcp", ".pkl", ".npz", ".gguf", ".onnx")
_WEIGHTS += (".keras", ".h5", ".joblib", ".pickle", ".msgpack", ".pdparams")
_STEP = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)[-_=]?(\d+)")
NOT_CHECKPOINTS = (".json", ".yaml", ".yml", ".toml", ".md", ".jinja", ".py", ".html", ".png", ".jpg", ".svg", ".pdf")
RECORDS = (names.COMMAND, names.SUMMARY, names.STUDY, names.EVENTS, names.LOG, names.MEMORY_SUMMARY)
"""The files in which torchkiln records a job."""


class File(NamedTuple):
    size: int
    mtime_ns: int
    link: str | None = None
    """Relative, and within the folder."""

    @classmethod
    def at(cls, path: Path) -> "File":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


Files = dict[str, File]
"""By path in the folder."""


def command_files(folder: Path, since: int, known: Collection[str] = ()) -> Files:
    """A file from before `since` was not written by the command, unless it is `known`."""
    tops = [name for name in os.listdir(folder) if name != names.REPORT or not is_own_report(folder / name)]  # noqa: PTH208
    return {path: file for path, file, changed in walk(folder, tops) if changed >= since or path in known}


def files_among(folder: Path, paths: Iterable[str]) -> Files:
    return {path: file for path, file, _ in walk(folder, list(paths))}


def walk(folder: Path, paths: list[str]) -> Iterator[tuple[str, File, int]]:
    """With each file's ctime. A link that leads out of the folder is followed, since results may lie on a data disk."""
    root = os.path.realpath(folder)
    for path in paths:
        if (name := path.rpartition("/")[2]) in _LOCAL or CREDENTIAL_FILE.fullmatch(name):
            continue
        try:
            status = os.lstat(place := f"{root}/{path}")
            if stat.S_ISLNK(status.st_mode):
                if (target := os.path.realpath(place)).startswith(f"{root}/"):
                    link = os.path.relpath(target, os.path.dirname(place))  # noqa: PTH120
                    yield path, File(0, 0, link), status.st_ctime_ns
                    continue
                above = (os.path.realpath(f"{root}/{parent}") for parent in Path(path).parents)
                leads_back = any(Path(each).is_relative_to(target) for each in above)
                if leads_back or any(map(CREDENTIAL_FILE.fullmatch, target.split("/"))):
                    continue
                status = os.stat(place)  # noqa: PTH116
            if stat.S_ISDIR(status.st_mode):
                paths += [f"{path}/{each}" for each in os.listdir(place)]  # noqa: PTH208  (several times as fast)
            elif stat.S_ISREG(status.st_mode):
                yield path, File(status.st_size, status.st_mtime_ns), status.st_ctime_ns
        except PermissionError:  # its upload fails, and says so
            if os.path.lexists(place):
                yield path, File(0, 0), os.lstat(place).st_ctime_ns
        except OSError:  # it has just been deleted, or is a link to nothing
            continue


def checkpoint_of(path: str) -> str | None:
    """The checkpoint folder, such as checkpoint-500, that holds the file."""
    *parts, name = path.split("/")
    found = [n for n, part in enumerate(parts) if _CHECKPOINT.fullmatch(part)][:1]
    # A folder such as step1 may be a stage of a pipeline, with checkpoints and a growing log inside.
    if not found and (name.endswith(".txt") or not (name.endswith(_TABLES) or _OUTPUT.fullmatch(name))):
        found = [n for n, part in enumerate(parts) if _CHECKPOINT_OR_STAGE.fullmatch(part)][-1:]
    return "/".join(parts[: found[0] + 1]) if found else None


def is_log(path: str) -> bool:
    """A log is of use at any length."""
    name = path.rpartition("/")[2]
    if is_output(path) or (name.endswith(_TABLES) and not name.startswith(POINTER)):
        return not (checkpoint_of(path) or is_aside(path))
    return False


def is_output(path: str) -> bool:
    """A log that cannot be a result, as a table can."""
    return path in RECORDS or bool(_OUTPUT.fullmatch(path.rpartition("/")[2]))


def is_weights(path: str) -> bool:
    return path.endswith(_WEIGHTS)


def may_hold_state(path: str) -> bool:
    """Whether it may be a checkpoint or a model, in whatever format."""
    is_pointer = path.rpartition("/")[2].startswith(POINTER) and not is_weights(path)
    return not (is_log(path) or is_pointer or is_aside(path) or path.endswith(NOT_CHECKPOINTS))


def is_temporary(path: str) -> bool:
    return bool(_TEMPORARY.search(path))


def is_aside(path: str) -> bool:
    """Nothing resumes from such a file."""
    return bool(_ASIDE.match(path))


def series_of(path: str) -> str:
    """The same for checkpoint-500/a.pt and checkpoint-1000/a.pt."""
    return re.sub(r"\d+", "#", path)


def is_numbered(path: str) -> bool:
    """By a step or an epoch, which a fold or a learning rate is not."""
    return bool(_STEP.search(path))


def superseded(deleted: Iterable[str], new: Iterable[str]) -> set[str]:
    """The deleted files whose place a checkpoint with a higher number has taken."""

    def place_of(path: str) -> tuple[str, list[int]]:
        unit = (checkpoint_of(path) or path).removesuffix("-validated")
        parent, name = os.path.split(unit)
        return f"{parent}/{series_of(name)}", list(map(int, _STEP.findall(name)))

    highest = dict(sorted(map(place_of, new)))
    return {path for path in deleted if highest.get((place := place_of(path))[0], []) > place[1]}
