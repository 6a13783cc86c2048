"""Which of the files that a command has written are complete, and which may be half-written."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from kiln.rundir.command_folder import LONGEST_SAVE_PAUSE, SECOND, Attempts, file_system_time
from kiln.rundir.file_formats import POINTER, is_complete_file, is_complete_folder, is_named_by
from kiln.rundir.folder import RunFolder
from kiln.rundir.written_files import File, checkpoint_of, command_files, is_weights

_PAUSE_BETWEEN_FILES = 2 * SECOND
_PAUSE_BETWEEN_RANKS = SECOND // 2
_NOT_CHECKPOINTS = (".json", ".yaml", ".yml", ".toml", ".md", ".jinja", ".py", ".html", ".png", ".jpg", ".svg", ".pdf")


class Completeness:
    def __init__(self, folder: RunFolder, files: Mapping[str, File], attempts: Attempts) -> None:
        self._folder, self._files, self._attempts = folder, files, attempts
        self._checkpoints: dict[str, list[str]] = defaultdict(list)
        for path in files:
            if checkpoint := checkpoint_of(path):
                self._checkpoints[checkpoint].append(path)

    def complete_among(self, paths: Collection[str]) -> set[str]:
        """A checkpoint folder is complete as a whole or not at all, and so are weights files that lie side by side."""
        checkpoints, pointers, groups = set(), {}, defaultdict(list)
        for path in paths:
            if checkpoint := checkpoint_of(path):
                checkpoints.add(checkpoint)
            elif named := self._checkpoint_named_by(path):
                pointers[path] = named
            else:
                crash = self._attempts.crash_at(self._files[path].mtime_ns)
                groups[os.path.split(path)[0] if is_weights(path) else path, crash].append(path)
        complete = {path for each in checkpoints if self._is_complete(each) for path in self._checkpoints[each]}
        complete.update(path for path, named in pointers.items() if self._is_complete(named))
        for (_, crash), group in groups.items():
            # A command that has since succeeded has done with its other files, such as a tokenizer.
            if crash is not None and (any(map(is_weights, group)) or not self._is_done):
                complete.update(group if all(map(self._check, group)) else ())
            elif self._is_idle(group, _PAUSE_BETWEEN_FILES):
                complete.update(path for path in group if self._check(path) is not False)
        return complete.intersection(paths)

    def _is_complete(self, checkpoint: str) -> bool:
        paths = self._checkpoints[checkpoint]
        is_marked = is_complete_folder(self._folder.path / checkpoint)
        if is_marked is False or (not is_marked and self._attempts.crash_at(self._newest(paths)) is not None):
            return False
        pause = _PAUSE_BETWEEN_RANKS if is_marked or self._has_successor(checkpoint) else LONGEST_SAVE_PAUSE
        return self._is_idle(paths, pause) and all(self._check(path) is not False for path in paths)

    def _checkpoint_named_by(self, path: str) -> str | None:
        parent, name = os.path.split(path)
        beside = (each for each in self._checkpoints if name.startswith(POINTER) and os.path.split(each)[0] == parent)
        return next((each for each in beside if is_named_by(self._folder.path / path, os.path.split(each)[1])), None)

    def _has_successor(self, checkpoint: str) -> bool:
        series, newest = re.sub(r"\d+$", "", checkpoint), self._newest(self._checkpoints[checkpoint])
        return any(
            re.sub(r"\d+$", "", other) == series and min(self._files[path].mtime_ns for path in paths) > newest
            for other, paths in self._checkpoints.items()
        )

    def _is_idle(self, paths: list[str], pause: int) -> bool:
        began, newest = self._attempts.began, self._newest(paths)
        if began is not None and newest >= began and abs(self._now - newest) < pause:
            return False
        return self._open_for_writing.isdisjoint(paths)

    def _check(self, path: str) -> bool | None:
        if self._files[path].link or path.endswith(_NOT_CHECKPOINTS):
            return True
        return is_complete_file(self._folder.path / path)

    def _newest(self, paths: list[str]) -> int:
        return max(self._files[path].mtime_ns for path in paths)

    @cached_property
    def _is_done(self) -> bool:
        return self._attempts.began is None and self._folder.summary().get("status") == "done"

    @cached_property
    def _now(self) -> int:
        return file_system_time(self._folder)

    @cached_property
    def _open_for_writing(self) -> set[str]:
        found, start = set(), f"{self._folder.path.resolve()}/"
        for process in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
            with suppress(OSError), os.scandir(f"/proc/{process}/fd") as descriptors:
                for each in descriptors:
                    with suppress(OSError):
                        target = os.readlink(each)  # noqa: PTH115
                        if target.startswith(start) and each.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                            found.add(target.removeprefix(start))
        return found


def half_written_checkpoints(folder: RunFolder, attempts: Attempts) -> list[str]:
    """Those of Transformers' Trainer that a crash has cut off. Trainer would try to resume from them, and fail."""
    files = command_files(folder.path, attempts.since)
    found = {checkpoint_of(path) for path, file in files.items() if attempts.crash_at(file.mtime_ns) is not None}
    # The newest may not have a file yet.
    for parent in {Path(each).parent for each in map(checkpoint_of, files) if each}:
        empty = (each for each in (folder.path / parent).glob("checkpoint-[0-9]*") if each.is_dir())
        found |= {str(parent / each.name) for each in empty if attempts.crash_at(each.stat().st_mtime_ns) is not None}
    return sorted(each for each in found if each and is_complete_folder(folder.path / each) is False)
