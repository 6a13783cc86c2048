"""Decides what a folder's next save holds."""

import os
from collections.abc import Collection, Mapping

from kiln.jobs.sync.folder.archive import Entries
from kiln.rundir.written_files import File, checkpoint_of, is_weights


def still_needed(saved: Entries, files: Mapping[str, File], new: Collection[str]) -> set[str]:
    """The paths of the last save that stay in the next, which adds `new`.

    A command deletes an old checkpoint before the new one is uploaded. So a deleted checkpoint stays, until another
    takes its place.
    """
    replaced = {_series_of(path) for path in new}
    rewritten, present = set(map(checkpoint_of, new)), set(map(checkpoint_of, files))

    def stays(path: str) -> bool:
        checkpoint, series = checkpoint_of(path), _series_of(path)
        if path in files or (checkpoint and checkpoint in present and checkpoint not in rewritten):
            return True  # a checkpoint that is being deleted does not stay in part
        return series is not None and series not in replaced

    return set(filter(stays, saved))


def without_dangling_links(new: Collection[str], files: Mapping[str, File], saved: Collection[str]) -> set[str]:
    """A link such as last.ckpt waits for what it points to."""
    known = {*new, *saved}

    def has_target(path: str, link: str) -> bool:
        target = os.path.normpath(os.path.join(os.path.split(path)[0], link))  # noqa: PTH118
        return target in known or any(each.startswith(f"{target}/") for each in known)

    return {path for path in new if not (link := files[path].link) or has_target(path, link)}


def _series_of(path: str) -> tuple[str, bool] | None:
    if checkpoint := checkpoint_of(path):
        return os.path.split(checkpoint)[0], True
    return (os.path.split(path)[0], False) if is_weights(path) else None
