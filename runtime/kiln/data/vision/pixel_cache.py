"""Disk cache of decoded images, shared by a node's ranks, so that only the first epoch decodes. Imports no torch."""

import mmap
import os
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kiln.data.cache import key_of
from kiln.system.machine.host import boot_id
from kiln.utils.locks import lock_file, locked_across_forks, unlock_file

_SHAPE = struct.Struct("<II")
_END, _DISABLED, _FIRST_IMAGE = 0, 1, 2
"""Slots in the table at the start of the file. The slots from _FIRST_IMAGE on hold each image's offset."""
_DISK_CHECK_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Room:
    folder: Path
    most_bytes: int
    free_bytes: int
    """Disk space that must stay free. Below half of it, the cache releases all its space."""


class PixelCache:
    """Holds the images that fit. The last process to close it deletes it; after a kill, the next run does."""

    def __init__(self, room: Room, paths: list[str], params: object) -> None:
        self._room, self._lock = room, threading.Lock()
        self._free, self._checked_at = 0, -_DISK_CHECK_SECONDS
        # Nothing is flushed, so it is valid only on this machine, until the next reboot.
        path = room.folder / f"pixels-{key_of(paths, params, boot_id())}"
        room.folder.mkdir(parents=True, exist_ok=True)
        self._pixels, self._table_bytes = (
            os.open(path, os.O_RDWR | os.O_CREAT, 0o666),
            8 * (_FIRST_IMAGE + len(paths)),
        )
        lock_file(self._pixels, shared=True, wait=True)
        if not os.fstat(self._pixels).st_nlink:
            raise FileNotFoundError(f"{path} was being removed")
        # A separate file, since flock and POSIX locks conflict on NFS.
        self._write_lock = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        os.posix_fallocate(self._pixels, 0, self._table_bytes)  # or a full disk would be SIGBUS
        self._table = memoryview(mmap.mmap(self._pixels, self._table_bytes)).cast("q")

    def get(self, index: int) -> np.ndarray | None:
        self._check_disk()
        if not (offset := self._table[_FIRST_IMAGE + index]):
            return None
        # Read, not mapped: the file may be emptied at any moment.
        head = os.pread(self._pixels, _SHAPE.size, offset)
        if len(head) < _SHAPE.size or self._table[_DISABLED]:
            return None
        pixels = np.empty((*_SHAPE.unpack(head), 3), np.uint8)
        count = os.preadv(self._pixels, [pixels.data], offset + _SHAPE.size)
        return pixels if count == pixels.nbytes and not self._table[_DISABLED] else None

    def put(self, index: int, pixels: np.ndarray) -> None:
        size = _SHAPE.size + pixels.nbytes
        with suppress(OSError):
            offset = self._reserve(size)
            parts: list[bytes | memoryview] = [_SHAPE.pack(*pixels.shape[:2]), np.ascontiguousarray(pixels).data]
            if offset is not None and os.pwritev(self._pixels, parts, offset) == size:
                self._table[_FIRST_IMAGE + index] = offset

    def close(self) -> None:
        os.close(self._write_lock)
        unlock_file(self._pixels)
        os.close(self._pixels)
        drop_unused(self._room.folder)

    def _reserve(self, size: int) -> int | None:
        with self._lock, locked_across_forks(self._write_lock):
            offset = self._table[_END]
            fits = offset + size <= self._room.most_bytes and self._free - size >= self._room.free_bytes
            if taken := fits and not self._table[_DISABLED]:
                self._table[_END], self._free = offset + size, self._free - size
        return self._table_bytes + offset if taken else None

    def _check_disk(self) -> None:
        if time.monotonic() - self._checked_at >= _DISK_CHECK_SECONDS:
            self._checked_at, disk = time.monotonic(), os.fstatvfs(self._pixels)
            self._free = disk.f_bavail * disk.f_frsize
            if self._free < self._room.free_bytes / 2:
                self._table[_DISABLED] = 1
                os.ftruncate(self._pixels, self._table_bytes)


def drop_unused(folder: Path) -> None:
    for path in folder.glob("pixels-" + "[0-9a-f]" * 32):
        with suppress(OSError), path.open("r+b") as file:
            if lock_file(file):
                path.with_suffix(".lock").unlink(missing_ok=True)
                path.unlink()
