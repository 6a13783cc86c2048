"""Lets another library's training loop finish its step after a stop signal, so that a callback can save."""

import functools
import os
import signal
import threading
import traceback
from contextlib import ExitStack
from types import FrameType
from typing import Any

from kiln.signals import STOP_SIGNALS, StopSignal, handling


class DeferredStop(StopSignal):
    """Puts a stop signal off until `close`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        super().__init__()
        self._pid, self._held = os.getpid(), ExitStack()
        heard = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        for context in (self.deferred(), handling(heard, self._on_signal)):
            self._held.enter_context(context)

    def on_any_rank(self, device: Any) -> int:
        """Every rank calls it after the same step, since all must save together."""
        import torch
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized()):
            return self.signal_number
        number = torch.tensor(self.signal_number, device=device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    def check(self) -> None:
        raise KeyboardInterrupt  # which the other library knows

    def close(self) -> None:
        self._held.close()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid and number == signal.SIGTERM:  # a forked process, which its pool terminates
            os._exit(0)
        super()._on_signal(number, frame)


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
