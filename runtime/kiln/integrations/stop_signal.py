"""Lets another library's training loop finish its step after a stop signal, so that a callback can save."""

import functools
import os
import signal
import threading
import time
import traceback
from typing import Any

from kiln.utils.signals import STOP_SIGNALS

_ECHO_SECONDS = 1


class StopSignal:
    """Puts a stop signal off until the step has ended. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.number, self._received_at, self._pid = 0, 0.0, os.getpid()
        is_main = threading.current_thread() is threading.main_thread()
        heard = [number for number in STOP_SIGNALS if is_main and signal.getsignal(number) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._note) for number in heard}

    def on_any_rank(self, device: Any) -> int:
        """Every rank calls it after the same step, since all must save together."""
        import torch
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized()):
            return self.number
        number = torch.tensor(self.number, device=device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._before = {}

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid and number == signal.SIGTERM:  # a forked process, which its pool terminates
            os._exit(0)
        if not self.number:
            self.number, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


@functools.cache
def protect_loader_workers() -> None:
    """Slurm signals every process of a job, and without its data loader workers the step could not finish."""
    os.register_at_fork(after_in_child=_obey_only_the_parent)


def _obey_only_the_parent() -> None:
    if not any(
        frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in traceback.walk_stack(None)
    ):
        return
    parent = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=wait, name="kiln-signals", daemon=True).start()
