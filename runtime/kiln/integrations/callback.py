"""What the callbacks share: reporting to `train --out`, and finishing a step after a stop signal."""

import functools
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from kiln.observe.events import (
    FINISHED,
    PROGRESS,
    REPORT_TO,
    Checkpointed,
    Event,
    Logged,
    Stepped,
    TrainingBegan,
    Validated,
    to_json_text,
)
from kiln.signals import STOP_SIGNALS, StopSignal, handling

_SECONDS_BETWEEN_REPORTS = 1


class Reporter:
    """Does nothing on other ranks than 0, or without `train --out`."""

    def __init__(self, began: TrainingBegan, *, is_global_zero: bool) -> None:
        self._path = os.environ.get(REPORT_TO) if is_global_zero else None
        self._batch_size, self._logged_step = began.batch_size, began.step
        self._stepped_at, self._reported_at = time.monotonic(), -math.inf
        self._emit(began)

    def stepped(self, step: int) -> None:
        now = time.monotonic()
        if now - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            self._write({"event": PROGRESS, "step": step, "seconds": now - self._stepped_at})
        self._stepped_at = now

    def logged(self, step: int, epoch: int, loss: float, lr: float, others: Mapping[str, Any]) -> None:
        samples, self._logged_step = (step - self._logged_step) * self._batch_size, step
        self._emit(Stepped(step=step, epoch=epoch, loss=loss, lr=lr, samples=samples, data_wait_seconds=0))
        if metrics := _numbers(others):
            self._emit(Logged(step=step, metrics=metrics))

    def validated(self, step: int, epoch: int, metrics: Mapping[str, Any], samples: int = 0) -> None:
        self._emit(Validated(step=step, epoch=epoch, samples=samples, metrics=_numbers(metrics)))
        self._stepped_at = time.monotonic()

    def saved(self, step: int, name: str) -> None:
        self._emit(Checkpointed(step=step, folder=name, seconds=round(time.monotonic() - self._stepped_at, 3)))
        self._stepped_at = time.monotonic()

    def finished(self, step: int) -> None:
        self._write({"event": FINISHED, "step": step})

    def _emit(self, event: Event) -> None:
        self._write(event.to_json())

    def _write(self, record: dict[str, Any]) -> None:
        if self._path:
            with suppress(OSError), Path(self._path).open("a", encoding="utf-8") as file:
                file.write(to_json_text(record) + "\n")


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError):  # text, or a tensor of several values
            numbers[name] = float(value)
    return numbers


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
