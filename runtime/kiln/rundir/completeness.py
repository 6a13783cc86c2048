"""Which files a job has written to its folder, and which of them are complete."""

import os
import pickletools
import re
import stat
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from kiln import run_files as names
from kiln.run_files import is_own_report, read_json
from kiln.rundir.folder import LONGEST_SAVE_PAUSE, SECOND, STOP, Attempts, RunFolder, file_system_time
from kiln.rundir.secrets import CREDENTIAL_FILE

TRAINER_STATE, POINTER = "trainer_state.json", "latest"
_BEFORE_TRAINER_STATE = re.compile(r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin)|optimizer\.pt")
_WRITTEN_LAST = ("SHA256SUMS", ".metadata")
"""By train's own loop, and by torch.distributed.checkpoint."""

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

_PAUSE_BETWEEN_FILES = 2 * SECOND
_PAUSE_BETWEEN_RANKS = SECOND // 2
_LARGEST_SET = 128


def is_complete_file(path: Path) -> bool | None:
    """None if its format cannot tell."""
    try:
        if path.suffix == ".safetensors":
            return _is_complete_safetensors(path)
        with path.open("rb") as file:
            start = file.read(4)
            if start[:1] == b"\x80" and path.suffix in (".pkl", ".pickle"):
                file.seek(-1, os.SEEK_END)
                return None if file.read(1) == b"." else False
        if start == b"PK\x03\x04":
            return _is_complete_zip(path)
        return False if not start and path.suffix in (".pt", ".pth", ".ckpt") else None
    except PermissionError:  # its upload fails, and says so
        return None
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


class CheckpointSeries:
    """The checkpoint folders that lie side by side in `parent`."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent

    def is_complete(self, name: str) -> bool | None:
        """Whether the checkpoint has the file that its library writes last. None if that cannot tell."""
        path = self._parent / name
        try:
            if (state := path / TRAINER_STATE).exists():
                if not read_json(state):
                    return False
                # Newer weights may be a callback's, or the start of a save over this one.
                earlier = [each for each in path.iterdir() if _BEFORE_TRAINER_STATE.fullmatch(each.name)]
                return all(each.stat().st_mtime_ns <= state.stat().st_mtime_ns for each in earlier) or None
        except OSError:
            return False
        if any((path / each).exists() for each in _WRITTEN_LAST) or name in self.pointers.values():
            return True
        is_of_trainer = name.startswith("checkpoint-") and (
            (path / "training_args.bin").exists() or self._is_of_trainer
        )
        return False if is_of_trainer else None

    @cached_property
    def pointers(self) -> dict[str, str]:
        """DeepSpeed's `latest` holds a folder's name, and Megatron's its number. Each is written after the folder."""
        folders = [each.name for each in self._parent.glob("*") if each.is_dir()]
        named = {str(int(found[0])): name for name in folders if (found := re.search(r"\d+$", name))}
        named |= {name: name for name in folders}
        pointers = {}
        for pointer in self._parent.glob(f"{POINTER}*"):
            with suppress(OSError, KeyError), pointer.open(errors="replace") as file:
                text = file.read(255).strip()
                pointers[pointer.name] = named[str(int(text)) if text.isdecimal() else text]
        return pointers

    @cached_property
    def _is_of_trainer(self) -> bool:
        return any(self._parent.glob(f"checkpoint-*/{TRAINER_STATE}"))


def _is_complete_safetensors(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False


def _is_complete_zip(path: Path) -> bool:
    """torch.save closes its archive properly even when an exception interrupts it, so the tensors are counted."""
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        if not (pickle := next((name for name in names if name.partition("/")[2] == "data.pkl"), None)):
            return True
        key = None
        for opcode, argument, _ in pickletools.genops(archive.read(pickle)):
            if opcode.name == "MARK":
                key = None
            elif isinstance(argument, str) and argument.isdecimal():
                key = argument
            elif opcode.name == "BINPERSID" and key and f"{pickle.removesuffix('.pkl')}/{key}" not in names:
                return False
    return True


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


class LooseWeights:
    """Learns which weights files are saved together, such as model.pt and optimizer.pt, from the last whole save."""

    def __init__(self, saved: Files) -> None:
        self._whole = {path: file.mtime_ns for path, file in saved.items() if _is_loose(path) and not file.link}
        self._changed_at: dict[str, int] = {}
        """When, in this attempt, a file was first seen to differ from the whole save."""

    def sets_among(self, files: Files, began: int) -> dict[str, tuple[set[str], bool]]:
        """For each changed file: the others of its save, and whether one that is written after it is still missing."""
        now = {path: file.mtime_ns for path, file in files.items() if _is_loose(path) and not file.link}
        changed = {path for path in now if now[path] != self._whole.get(path)}
        seen = {path: time for path, time in self._changed_at.items() if time >= began}
        self._changed_at = {path: seen.get(path, now[path]) for path in changed}
        last = {series_of(path): path for path in sorted(self._whole, key=self._whole.__getitem__)}
        added = {series_of(path): path for path in sorted(changed - self._whole.keys(), key=now.__getitem__)}
        neighbors = sorted({*last.values(), *(changed & self._whole.keys())}, key=self._whole.__getitem__)[
            -_LARGEST_SET:
        ]
        sets = {}
        for path in {*added.values(), *(changed & self._whole.keys())}:
            before = path if path in self._whole else last.get(series_of(path))
            mates, is_partial = set[str](), False
            for other in neighbors if before else ():
                later_by = self._whole[other] - self._whole[before or path]
                if other != before and abs(later_by) < LONGEST_SAVE_PAUSE:
                    mate = other if other in changed else added.get(series_of(other))
                    is_missing = later_by >= 0 and (not mate or now[mate] < now[path] - _PAUSE_BETWEEN_RANKS)
                    is_partial |= is_missing
                    # An older file under another number belongs to an earlier save, which stays whole.
                    mates.update([mate or other] if before == path else [mate] if mate and not is_missing else ())
            sets[path] = mates, is_partial
        return sets

    def changed_at(self, path: str) -> int:
        return self._changed_at[path]

    def note_whole(self, files: Files, paths: Collection[str]) -> None:
        self._whole |= {path: files[path].mtime_ns for path in paths if _is_loose(path) and not files[path].link}


def _is_loose(path: str) -> bool:
    return is_weights(path) and not checkpoint_of(path)


class Completeness:
    """At one moment. Its time is linear in the number of files."""

    def __init__(self, folder: RunFolder, files: Files, attempts: Attempts, *, is_done: bool = False) -> None:
        self._folder, self._files, self._attempts, self._is_done = folder, files, attempts, is_done
        self._checkpoints: dict[str, list[str]] = defaultdict(list)
        for path in files:
            if checkpoint := checkpoint_of(path):
                self._checkpoints[checkpoint].append(path)
        self._beside: dict[str, CheckpointSeries] = {}

    def complete_among(self, paths: set[str], loose: LooseWeights) -> set[str]:
        """A checkpoint folder is complete as a whole or not at all, and so are weights files that lie side by side."""
        checkpoints, pointers, groups = set(), [], defaultdict(list)
        for path in paths:
            parent, name = os.path.split(path)
            if checkpoint := checkpoint_of(path):
                checkpoints.add(checkpoint)
            elif name.startswith(POINTER) and (named := self._series_in(parent).pointers.get(name)):
                pointers.append((path, os.path.join(parent, named)))  # noqa: PTH118
            else:
                crash = self._attempts.crash_at(self._files[path].mtime_ns)
                groups[parent if is_weights(path) else path, crash].append(path)
        complete = {path for each in checkpoints if self._is_complete(each) for path in self._checkpoints[each]}
        complete.update(path for path, named in pointers if named not in self._checkpoints or self._is_complete(named))
        for (_, crash), group in groups.items():
            # A command that has since succeeded has done with its other files, such as a tokenizer.
            if crash is not None and (any(map(is_weights, group)) or not self._is_done):
                complete.update(group if all(map(self._check, group)) else ())
            elif self._is_idle(group, _PAUSE_BETWEEN_FILES):
                complete.update(path for path in group if self._check(path) is not False)
        loose.note_whole(self._files, self._files.keys() - paths)
        for path, (mates, is_partial) in loose.sets_among(self._files, self._attempts.last_began).items():
            is_cut_off = path in paths and path not in complete
            if is_cut_off or (is_partial and self._may_follow(path, loose.changed_at(path))):
                complete -= {path, *mates}
        loose.note_whole(self._files, complete)
        return complete.intersection(paths)

    def half_written_checkpoints(self) -> list[str]:
        """Those of Transformers' Trainer that a crash has cut off. Trainer would try to resume from them, and fail."""
        crashed = self._attempts.crash_at
        found = {each for each, paths in self._checkpoints.items() if crashed(self._newest(paths)) is not None}
        for parent in {os.path.split(each)[0] for each in self._checkpoints}:  # the newest may not have a file yet
            empty = (each for each in (self._folder.path / parent).glob("checkpoint-[0-9]*") if each.is_dir())
            found |= {f"{parent}/{each.name}".lstrip("/") for each in empty if crashed(each.stat().st_mtime_ns)}
        return sorted(each for each in found if self._is_marked(each) is False)

    def _may_follow(self, path: str, changed_at: int) -> bool:
        """Whether the rest of this file's save may yet come, or was cut off. If not, it is a save of its own."""
        began = self._attempts.began
        if self._attempts.crash_at(self._files[path].mtime_ns) is not None:
            return True
        return began is not None and changed_at >= began and self._now - changed_at < LONGEST_SAVE_PAUSE

    def _is_complete(self, checkpoint: str) -> bool:
        paths, is_marked = self._checkpoints[checkpoint], self._is_marked(checkpoint)
        if is_marked is False or (not is_marked and self._attempts.crash_at(self._newest(paths)) is not None):
            return False
        has_successor = self._last_begun[series_of(checkpoint)] > self._newest(paths)
        pause = _PAUSE_BETWEEN_RANKS if is_marked or has_successor else LONGEST_SAVE_PAUSE
        return self._is_idle(paths, pause) and all(self._check(path) is not False for path in paths)

    def _is_marked(self, checkpoint: str) -> bool | None:
        parent, name = os.path.split(checkpoint)
        return self._series_in(parent).is_complete(name)

    def _series_in(self, parent: str) -> CheckpointSeries:
        if parent not in self._beside:
            self._beside[parent] = CheckpointSeries(self._folder.path / parent)
        return self._beside[parent]

    def _is_idle(self, paths: list[str], pause: int) -> bool:
        began, newest = self._attempts.began, self._newest(paths)
        if began is not None and newest >= began and abs(self._now - newest) < pause:
            return False
        return not any(map(self._is_open_for_writing, paths))

    def _is_open_for_writing(self, path: str) -> bool:
        namesakes = self._open_for_writing.get(path.rpartition("/")[2])
        return bool(namesakes and os.path.realpath(self._folder.path / path) in namesakes)

    def _check(self, path: str) -> bool | None:
        if self._files[path].link or path.endswith(NOT_CHECKPOINTS):
            return True
        return is_complete_file(self._folder.path / path)

    def _newest(self, paths: list[str]) -> int:
        return max(self._files[path].mtime_ns for path in paths)

    @cached_property
    def _last_begun(self) -> dict[str, int]:
        """For each series of checkpoints, when its last one was begun."""
        oldest = {each: min(self._files[path].mtime_ns for path in paths) for each, paths in self._checkpoints.items()}
        return {series_of(each): oldest[each] for each in sorted(oldest, key=oldest.__getitem__)}

    @cached_property
    def _now(self) -> int:
        return file_system_time(self._folder)

    @cached_property
    def _open_for_writing(self) -> dict[str, set[str]]:
        """Real paths, by their last part."""
        found = defaultdict(set)
        for process in psutil.process_iter(["open_files"]):
            for file in process.info["open_files"] or ():
                if file.mode != "r":
                    found[file.path.rpartition("/")[2]].add(file.path)
        return found
