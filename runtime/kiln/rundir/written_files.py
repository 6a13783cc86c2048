"""Lists the files that a command or a study has written to its folder, and tells what kind each is."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kiln import run_files as names
from kiln.ownership import is_own_report
from kiln.rundir.file_formats import POINTER
from kiln.rundir.stop_requests import STOP

_LOCAL = {names.LOCK, names.JOB, names.FRESH, names.SYNC_WORK, names.COMPILED, names.ATTEMPTS, names.REPORTED, STOP}
_NEVER_UPLOADED = {".git", ".env"}
_TEMPORARY = re.compile(r"__pycache__|\.tmp.*|\.nfs.*|tmp-checkpoint-\d+|.*\.(tmp|temp|part|partial)")
_CHECKPOINT = re.compile(r"(checkpoint|ckpt)[-_=]?\d+|step-\d{10}(-validated)?|.*\.ckpt")
_CHECKPOINT_OR_STAGE = re.compile(r"(global_)?(step|epoch|iter)[-_=]?\d+")
_LOG = re.compile(r".*\.(log|out|err|txt|csv|tsv|jsonl|wandb)|events\.out\.tfevents\..*")
_WEIGHTS = (".pt", ".pth", ".pth.tar", ".bin", ".safetensors", ".ckpt", ".distcp", ".pkl", ".npz", ".gguf", ".onnx")
_OF_A_STUDY = (names.STUDY, names.STUDY_STORE, names.LOG, names.TRIALS)
RECORDS = (names.COMMAND, names.SUMMARY, names.STUDY, names.EVENTS, names.LOG, names.MEMORY_SUMMARY)
"""The files in which torchkiln records a command or a study."""


class File(NamedTuple):
    size: int
    mtime_ns: int
    link: str | None = None

    @classmethod
    def at(cls, path: Path) -> "File":
        status = path.lstat()
        return cls(status.st_size, status.st_mtime_ns, str(path.readlink()) if stat.S_ISLNK(status.st_mode) else None)


def command_files(folder: Path, since: int, known: Collection[str] = ()) -> dict[str, File]:
    """By path in the folder. A file from before `since` was not written by the command, unless it is `known`."""
    tops = [name for name in os.listdir(folder) if name not in (names.PREVIOUS, names.UNFINISHED)]  # noqa: PTH208
    if names.REPORT in tops and is_own_report(folder / names.REPORT):
        tops.remove(names.REPORT)
    return {path: file for path, file, changed in _walk(folder, tops) if changed >= since or path in known}


def study_files(folder: Path) -> dict[str, File]:
    return {path: file for path, file, _ in _walk(folder, list(_OF_A_STUDY))}


def _walk(folder: Path, paths: list[str]) -> Iterator[tuple[str, File, int]]:
    for path in paths:
        if (name := path.rpartition("/")[2]) in _LOCAL or name in _NEVER_UPLOADED or _TEMPORARY.fullmatch(name):
            continue
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            status = os.lstat(place := f"{folder}/{path}")
            if stat.S_ISDIR(status.st_mode):
                paths += [f"{path}/{each}" for each in os.listdir(place)]  # noqa: PTH208  (several times as fast)
            elif stat.S_ISREG(status.st_mode):
                yield path, File(status.st_size, status.st_mtime_ns), status.st_ctime_ns
            elif stat.S_ISLNK(status.st_mode):
                yield path, File.at(Path(place)), status.st_ctime_ns


def checkpoint_of(path: str) -> str | None:
    """The checkpoint folder, such as checkpoint-500, that holds the file."""
    *parts, name = path.split("/")
    found = [n for n, part in enumerate(parts) if _CHECKPOINT.fullmatch(part)][:1]
    # A folder such as step1 may be a stage of a pipeline, with checkpoints and a growing log inside.
    if not found and (name.endswith(".txt") or not _LOG.fullmatch(name)):
        found = [n for n, part in enumerate(parts) if _CHECKPOINT_OR_STAGE.fullmatch(part)][-1:]
    return "/".join(parts[: found[0] + 1]) if found else None


def is_log(path: str) -> bool:
    """A log is of use at any length."""
    name = path.rpartition("/")[2]
    return path in RECORDS or bool(_LOG.fullmatch(name) and not name.startswith(POINTER) and not checkpoint_of(path))


def is_weights(path: str) -> bool:
    return path.endswith(_WEIGHTS)


def leads_inside(path: str, link: str) -> bool:
    return Path(os.path.normpath(Path(path).parent / link)).parts[:1] not in (("..",), ("/",), ("//",))
