"""The signals that ask a run to save and stop, and the exit status of a process that one killed."""

import os
import select
import signal
from contextlib import suppress
from pathlib import Path

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means that the run continues
    STOP_SIGNALS += (signal.SIGHUP,)


def drop_lost_output() -> None:
    """A terminal that has hung up fails every write, and so does a pipe whose reader went with it."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    with suppress(OSError):
        for descriptor, _ in poll.poll(0):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def is_ignored(number: int, pid: int) -> bool:
    with suppress(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigIgn:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def shell_status(returncode: int) -> int:
    """Python gives -n for a death by signal n, and a shell 128 + n."""
    return 128 - returncode if returncode < 0 else returncode
