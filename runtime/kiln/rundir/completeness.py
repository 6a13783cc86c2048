"""Which of the files that a command has written are complete, and which may be half-written."""

import os
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

import psutil

from kiln.rundir.command_folder import LONGEST_SAVE_PAUSE, SECOND, Attempts, file_system_time
from kiln.rundir.file_formats import POINTER, CheckpointSeries, is_complete_file
from kiln.rundir.folder import RunFolder
from kiln.rundir.written_files import NOT_CHECKPOINTS, Files, checkpoint_of, is_weights, series_of

_PAUSE_BETWEEN_FILES = 2 * SECOND
_PAUSE_BETWEEN_RANKS = SECOND // 2
_LARGEST_SET = 128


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
