"""What the callbacks and a script's watcher share: reporting to `train --out`, and finishing a step after a signal."""

import functools
import math
import os
import re
import resource
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, TypeVar

from kiln.errors import print_stderr
from kiln.launch.rank import ScriptHooks, script_hooks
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

Callback = TypeVar("Callback", bound=type)

OF_VALIDATION = re.compile(r"(?i)^(val|valid|validation|eval)[_/ ]|[_/](val|valid|validation|eval)$")

_SECONDS_BETWEEN_REPORTS = 1


def never_failing(function: Callable[..., Any]) -> Callable[..., Any]:
    """For our code in a script that has not asked for it. A failure turns all of that off, and the script goes on."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options) if script_hooks.are_on else None
        except Exception as error:
            ScriptHooks.has_failed = True
            print_stderr(f"warning: the script goes on unwatched and untuned, after {type(error).__name__}: {error}")
            return None

    return guarded


def guarded_if_metrics_only(callback: Callback) -> Callback:
    def guard(method: Callable[..., Any]) -> Callable[..., Any]:
        guarded = never_failing(method)

        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            return (guarded if self.metrics_only else method)(self, *arguments, **options)

        return call

    for name, method in list(vars(callback).items()):
        if name.startswith("on_"):
            setattr(callback, name, guard(method))
    return callback


class Reporter:
    """Does nothing on other ranks than 0, or without `train --out`. It never waits for the GPU before the end."""

    current: ClassVar["Reporter | None"] = None
    """That of the training loop which is running."""

    def __init__(self, began: TrainingBegan, *, is_global_zero: bool) -> None:
        Reporter.current = self
        self.waited = 0.0
        """Seconds that the loop has waited for data since the last logged step."""
        self._path = os.environ.get(REPORT_TO) if is_global_zero else None
        self._batch_size, self._logged_step = began.batch_size, began.step
        self._step, self._epoch = began.step, 1
        self._stepped_at, self._reported_at = time.monotonic(), -math.inf
        self._queue: deque[tuple[dict[str, Any], list[tuple[dict[str, Any], str, Any]]]] = deque()
        """Each record, with the values in it that are still on their way from the GPU."""
        self._emit(began)

    def stepped(self, step: int) -> None:
        now, self._step = time.monotonic(), step
        if now - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            self._write({"event": PROGRESS, "step": step, "seconds": now - self._stepped_at, "memory": _memory()})
        self._stepped_at = now

    def logged(
        self,
        step: int,
        epoch: int,
        loss: Any,
        lr: Any,
        others: Mapping[str, Any],
        *,
        samples: int | None = None,
        at: float | None = None,
    ) -> None:
        samples = (step - self._logged_step) * self._batch_size if samples is None else samples
        waited, self.waited = round(self.waited, 6), 0.0
        self._step = self._logged_step = step
        self._epoch = epoch
        event = Stepped(
            time=at or time.time(),
            step=step,
            epoch=epoch,
            loss=math.nan,
            lr=0,
            samples=samples,
            data_wait_seconds=waited,
        )
        self._write({"event": event.name, **vars(event), **_numbers({"loss": loss, "lr": lr})})
        self.add(others, {})

    def add(self, metrics: Mapping[str, Any], scores: Mapping[str, Any]) -> None:
        """To the latest step."""
        if numbers := _numbers(metrics):
            self._emit(Logged(step=self._step, metrics=numbers))
        if scores:
            self.validated(self._step, self._epoch, scores)

    def validated(self, step: int, epoch: int, metrics: Mapping[str, Any], samples: int = 0) -> None:
        self._emit(Validated(step=step, epoch=epoch, samples=samples, metrics=_numbers(metrics)))
        self._stepped_at = time.monotonic()

    def saved(self, step: int, name: str) -> None:
        self._emit(Checkpointed(step=step, folder=name, seconds=round(time.monotonic() - self._stepped_at, 3)))
        self.flush()  # the process may exit next
        self._stepped_at = time.monotonic()

    def finished(self, step: int) -> None:
        self._write({"event": FINISHED, "step": step, "memory": _memory()})
        self.flush()
        Reporter.current = None

    def flush(self, *, wait: bool = True) -> None:
        lines = []
        while self._queue and (wait or all(value.is_ready() for *_, value in self._queue[0][1])):
            record, pending = self._queue.popleft()
            for holder, name, value in pending:
                holder[name] = value.wait()
            lines.append(to_json_text(record) + "\n")
        if self._path and lines:
            with suppress(OSError), Path(self._path).open("a", encoding="utf-8") as file:
                file.writelines(lines)

    def _emit(self, event: Event) -> None:
        self._write({"event": event.name, **vars(event)})  # to_json would copy the tensors

    def _write(self, record: dict[str, Any]) -> None:
        if self._path:
            record.pop("confusion", None)
            holders = (record, record.get("metrics", {}))
            on_gpu = [(each, name) for each in holders for name in each if _is_on_gpu(each[name])]
            self._queue.append((record, [(each, name, _download(each[name])) for each, name in on_gpu]))
            self.flush(wait=False)


def _is_on_gpu(value: Any) -> bool:
    """The callbacks also run on a torch that is too old for `kiln.trainer`, and there wait for the value."""
    return getattr(value, "is_cuda", False) and value.numel() == 1 and sys.modules["torch"].__version__ >= "2.4"


def _download(scalar: Any) -> Any:
    from kiln.trainer.device import download

    return download(scalar.detach())


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Floats, and scalars that are on a GPU."""
    numbers: dict[str, Any] = {}
    for name, value in metrics.items():
        if _is_on_gpu(value):
            numbers[name] = value
            continue
        with suppress(TypeError, ValueError, RuntimeError):  # text, or a tensor of several values
            numbers[name] = float(value.detach() if hasattr(value, "detach") else value)
    return numbers


def _memory() -> dict[str, int]:
    """The peaks so far."""
    import torch

    stats = torch.cuda.memory_stats_as_nested_dict() if torch.cuda.is_initialized() else {}
    if stats and stats["reserved_bytes"]["all"]["peak"]:
        return {name: stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes")}
    return {"resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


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
