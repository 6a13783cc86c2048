"""Decoded pictures in a file that a machine's ranks share, so that only the first epoch decodes. Imports no torch."""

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
_END, _GIVEN_UP, _FIRST_PICTURE = 0, 1, 2
"""Places in the table that begins the file. After them comes each picture's offset."""
_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass(frozen=True, kw_only=True)
class Room:
    folder: Path
    most_bytes: int
    free_bytes: int
    """What must stay free on that disk. Below half of it, the cache gives all its space back."""


class PixelCache:
    """It lasts while a process has it open, and after a kill until the next run. It takes what fits, and no more."""

    def __init__(self, room: Room, paths: list[str], recipe: object) -> None:
        self._room, self._lock = room, threading.Lock()
        self._free, self._looked_at = 0, -_SECONDS_BETWEEN_LOOKS
        # Nothing is flushed, so it holds only on this machine, and until it is switched off.
        path = room.folder / f"pixels-{key_of(paths, recipe, boot_id())}"
        room.folder.mkdir(parents=True, exist_ok=True)
        self._pixels, self._table_bytes = (
            os.open(path, os.O_RDWR | os.O_CREAT, 0o666),
            8 * (_FIRST_PICTURE + len(paths)),
        )
        lock_file(self._pixels, shared=True, wait=True)
        if not os.fstat(self._pixels).st_nlink:
            raise FileNotFoundError(f"{path} was being removed")
        # A file of its own, since on NFS the two kinds of lock would meet.
        self._turn = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        os.posix_fallocate(self._pixels, 0, self._table_bytes)  # or a full disk would be SIGBUS
        self._table = memoryview(mmap.mmap(self._pixels, self._table_bytes)).cast("q")

    def get(self, index: int) -> np.ndarray | None:
        self._look_at_disk()
        if not (offset := self._table[_FIRST_PICTURE + index]):
            return None
        # Read, not mapped: the file may be emptied at any moment.
        head = os.pread(self._pixels, _SHAPE.size, offset)
        if len(head) < _SHAPE.size or self._table[_GIVEN_UP]:
            return None
        pixels = np.empty((*_SHAPE.unpack(head), 3), np.uint8)
        count = os.preadv(self._pixels, [pixels.data], offset + _SHAPE.size)
        return pixels if count == pixels.nbytes and not self._table[_GIVEN_UP] else None

    def put(self, index: int, pixels: np.ndarray) -> None:
        size = _SHAPE.size + pixels.nbytes
        with suppress(OSError):
            offset = self._reserve(size)
            parts: list[bytes | memoryview] = [_SHAPE.pack(*pixels.shape[:2]), np.ascontiguousarray(pixels).data]
            if offset is not None and os.pwritev(self._pixels, parts, offset) == size:
                self._table[_FIRST_PICTURE + index] = offset

    def close(self) -> None:
        os.close(self._turn)
        unlock_file(self._pixels)
        os.close(self._pixels)
        drop_unused(self._room.folder)

    def _reserve(self, size: int) -> int | None:
        with self._lock, locked_across_forks(self._turn):
            offset = self._table[_END]
            fits = offset + size <= self._room.most_bytes and self._free - size >= self._room.free_bytes
            if taken := fits and not self._table[_GIVEN_UP]:
                self._table[_END], self._free = offset + size, self._free - size
        return self._table_bytes + offset if taken else None

    def _look_at_disk(self) -> None:
        if time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._looked_at, disk = time.monotonic(), os.fstatvfs(self._pixels)
            self._free = disk.f_bavail * disk.f_frsize
            if self._free < self._room.free_bytes / 2:
                self._table[_GIVEN_UP] = 1
                os.ftruncate(self._pixels, self._table_bytes)


def drop_unused(folder: Path) -> None:
    for path in folder.glob("pixels-" + "[0-9a-f]" * 32):
        with suppress(OSError), path.open("r+b") as file:
            if lock_file(file):
                path.with_suffix(".lock").unlink(missing_ok=True)
                path.unlink()
