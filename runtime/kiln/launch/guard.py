"""`guard.py MARK SIGNAL…`, beside a supervisor's child. It uses only the standard library.

It writes the number of each signal that it gets, which shows that the signal went to the whole process group. When its
standard input closes, `train` has been killed, and it kills every process with that mark, which may hold a GPU.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def _tell(number: int, frame: object = None) -> None:
    with suppress(OSError):
        os.write(1, bytes([number]))


def _kill_marked(mark: bytes) -> bool:
    has_killed = False
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark in path.read_bytes():
                os.kill(int(path.parent.name), signal.SIGKILL)
                has_killed = True
    return has_killed


if __name__ == "__main__":
    for each in sys.argv[2:]:
        signal.signal(int(each), _tell)
    _tell(0)
    sys.stdin.buffer.read()
    for _ in range(100):  # one may have started another meanwhile
        if not _kill_marked(sys.argv[1].encode()):
            break
