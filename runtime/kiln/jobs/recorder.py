"""Records a command's attempts, progress and resource usage in its run folder."""

import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from kiln.errors import KilnError, print_stderr
from kiln.jobs.child import Exit, Failure
from kiln.launch.rank import Outcome, started_at
from kiln.observe.cost import CostModel
from kiln.observe.events import (
    FINISHED,
    PROGRESS,
    Checkpointed,
    Ended,
    Event,
    Faulted,
    Logged,
    Measured,
    Noted,
    Record,
    Resumed,
    Signalled,
    Started,
    Stepped,
    Stream,
    Tail,
    TrainingBegan,
    Validated,
    Warned,
    is_own,
    last_records,
    parsed,
    read_records,
    rewind_to_step,
    to_json_text,
)
from kiln.observe.monitor import (
    COMMAND_MEMORY,
    GPU,
    GpuWindow,
    Trend,
    bottleneck,
    growth_warning,
    memory_pressure_warning,
    serve_metrics,
    unused_gpu_warning,
)
from kiln.run_files import COMMAND, EVENTS, FORMAT, JOB, MEMORY_SUMMARY, REPORTED
from kiln.rundir.completeness import Completeness, is_aside, is_log
from kiln.rundir.folder import SECOND, Attempts, file_system_time, marked_alive, write_command
from kiln.rundir.provenance import changes_since_last_start, describe_environment
from kiln.rundir.records import CommandRecord, validation_scores
from kiln.settings import Settings
from kiln.signals import PAUSED
from kiln.system.machine import Gpu, memory_used
from kiln.system.usage import GpuMonitor, GpuUsage, Usage, own_memory_bytes, read_usage
from kiln.trainer.session import forward

_EVENTS: dict[str, type[Event]] = {
    each.name: each for each in (TrainingBegan, Stepped, Logged, Validated, Checkpointed)
}

_SECONDS_BETWEEN_READINGS = 3
_MOST_SECONDS_BETWEEN_RECORDS = 9
_LESS_MEMORY = "use fewer data loader workers or a smaller batch size, or give the container more memory."

_SECONDS_TO_DIE = 0.2
_SECONDS_TO_CLEAR = 1


class Progress:
    """Turns what a callback or the watcher in a script reports into the run's events."""

    def __init__(self, folder: Path, emit: Callable[[Event], None]) -> None:
        self.path, self._events, self._emit = folder.absolute() / REPORTED, folder / EVENTS, emit
        self._tail = Tail(self.path)
        self.step = self.saved_step = 0
        self.is_training = self._has_begun = False
        self.has_resumed = False
        self.step_seconds = self.save_seconds = 0.0
        """The longest so far."""
        self.is_watched = False
        self.memory: dict[str, int] = {}
        """As the script's own process has measured it."""
        self._samples, self._waited, self._seconds = 0, 0.0, 0.0
        self._stepped_at: float | None = None

    @property
    def lost_steps(self) -> int:
        return 0 if self.is_watched else max(0, self.step - self.saved_step)

    def speed(self) -> dict[str, Any]:
        """The summary's keys. The time includes the validations and saves between steps."""
        if self._seconds <= 0:
            return {}
        speed = round(self._samples / self._seconds, 2) or None
        return {"samples_per_second": speed, "data_wait_seconds": round(self._waited, 3)}

    @property
    def waiting(self) -> float:
        return min(1, self._waited / self._seconds)

    def reset(self) -> None:
        self.path.unlink(missing_ok=True)
        self._tail, self.is_training, self._has_begun, self.has_resumed = Tail(self.path), False, False, False

    def read(self) -> None:
        for record in parsed(self._tail.lines()):
            with suppress(TypeError, KeyError):  # from another version of the callback
                self._handle(record.pop("event"), record)

    def _handle(self, name: str, record: Record) -> None:
        if name == TrainingBegan.name:
            self.is_watched, self._stepped_at = record.get("is_watched", False), None
            self._begin(record["step"], record["time"])
        elif name == Stepped.name:
            if self._stepped_at is not None:  # the first step warms up
                self._samples += record["samples"]
                self._waited += record["data_wait_seconds"]
                self._seconds += record["time"] - self._stepped_at
            self._stepped_at = record["time"]
        self.memory = record.pop("memory", self.memory)
        if name == PROGRESS and not self.is_watched:  # only a callback finishes its step after a signal
            self.step_seconds = max(self.step_seconds, record["seconds"])
        elif name == Checkpointed.name:
            self.saved_step, self.save_seconds = record["step"], max(self.save_seconds, record["seconds"])
        self.step, self.is_training = (
            record["step"],
            name == TrainingBegan.name or (self.is_training and name != FINISHED),
        )
        if name in _EVENTS:
            self._emit(_EVENTS[name](**record))

    def _begin(self, step: int, time: float) -> None:
        if not self._has_begun:  # a script may run several training loops
            last = max(self.step, rewind_to_step(self._events, step))
            if step:
                self.has_resumed = not self.is_watched  # an optimizer's state may also come from another run
                self._emit(Resumed(time=time, step=step, lost_steps=max(0, last - step)))
        self._has_begun, self.saved_step = True, step


class ResourceMonitor:
    def __init__(
        self,
        emit: Callable[[Event], None],
        gpus: Callable[[], tuple[GpuUsage, ...]],
        processes: Callable[[], list[psutil.Process]],
    ) -> None:
        self._emit, self._gpus, self._processes = emit, gpus, processes
        self._warned: set[str] = set()
        self.peak_bytes = 0
        """On the fullest GPU, or without one, of the command's processes."""
        self.utilizations: list[float] = []
        """Of the busiest GPU, since training began."""
        self.reset(0)

    def reset(self, now: float) -> None:
        self._trends: dict[tuple[str, str], Trend] = defaultdict(Trend)
        self._began, self._window = now, GpuWindow(now)
        self._next_reading = self._next_record = now + 1

    def training_began(self, now: float) -> None:
        """What came before was loading, so a warning about it may be given again."""
        self._warned -= {"idle", COMMAND_MEMORY, GPU}
        self._trends.clear()
        self.utilizations.clear()
        self._window = GpuWindow(now)

    def poll(self, now: float, step: int, memory_peaks: dict[str, int] | None = None) -> None:
        if now < self._next_reading:
            return
        # Often at first, so that a short run has a curve too.
        self._next_reading = now + min(now - self._began, _SECONDS_BETWEEN_READINGS)
        gpus, memory, cpu_seconds = self._gpus(), 0, 0.0
        for process in self._processes():
            with suppress(psutil.Error):  # it has just exited
                memory += own_memory_bytes(process.pid)
                cpu_seconds += sum(process.cpu_times()[:4])  # with its children that have exited
        usage = read_usage(gpus)
        if memory_used() is None:
            usage = replace(usage, memory_bytes=memory, cpu_seconds=round(cpu_seconds, 3))
        self.peak_bytes = max(self.peak_bytes, max((gpu.used_bytes or 0 for gpu in gpus), default=memory))
        if now >= self._next_record:
            self._next_record = now + min(now - self._began, _MOST_SECONDS_BETWEEN_RECORDS) - 0.5
            allocated, reserved = map((memory_peaks or {}).get, ("allocated_bytes", "reserved_bytes"))
            self._emit(Measured(step=step, usage=usage, allocated_bytes=allocated, reserved_bytes=reserved))
        if busy := [gpu.utilization for gpu in gpus if gpu.utilization is not None]:
            self.utilizations.append(max(busy))
        self._diagnose(now, usage, memory)

    def _diagnose(self, now: float, usage: Usage, memory: int) -> None:
        self._warn_once("crowded", memory_pressure_warning(usage, _LESS_MEMORY))
        self._follow(now, (COMMAND_MEMORY, ""), memory, usage.memory_limit_bytes - usage.memory_bytes)
        for gpu in usage.cards:
            if gpu.used_bytes and gpu.total_bytes:
                self._follow(now, (GPU, gpu.uuid), gpu.used_bytes, gpu.total_bytes - gpu.used_bytes)
        self._window.add(now, usage.cards)
        if self._window.is_long_enough:
            self._warn_once("idle", unused_gpu_warning(self._window))
            self._window = GpuWindow(now)

    def _follow(self, now: float, place: tuple[str, str], used_bytes: int, free_bytes: int) -> None:
        if growth := self._trends[place].add(round(now), used_bytes):
            self._warn_once(place[0], growth_warning(place[0], growth, free_bytes=free_bytes))

    def _warn_once(self, what: str, warning: Warned | None) -> None:
        if warning and what not in self._warned:
            self._warned.add(what)
            self._emit(warning)


class Recorder:
    def __init__(
        self,
        record: CommandRecord,
        command: dict[str, Any],
        settings: Settings,
        gpus: tuple[Gpu, ...],
        processes: Callable[[], list[psutil.Process]],
        held: ExitStack,
    ) -> None:
        """`command` is what kiln-command.json holds."""
        self._record, self._folder, self._command, self._gpus, self._held = record, record.folder, command, gpus, held
        self._cost_model = CostModel.of(settings.price, settings.prices)
        self._attempts, self._starts, self._began = Attempts.of(record.folder), 0, time.monotonic()
        self._exit, earlier = Exit(), self._close_history()
        self.stream = held.enter_context(closing(Stream([_EventSink(record.path / EVENTS)])))
        gpu_monitor = held.enter_context(closing(GpuMonitor(gpus)))
        if settings.metrics_port:
            serve_metrics(self.stream, gpu_monitor, record.path, settings.metrics_address, settings.metrics_port)
        self.progress = Progress(record.path, self._emit_reported)
        self._settings, self._is_forwarding = settings, False
        self.progress.step = self.progress.saved_step = next((it["step"] for it in earlier[::-1] if "step" in it), 0)
        if earlier and earlier[-1]["event"] != Ended.name:
            self.stream.emit(Faulted(cause="it was killed.", step=self.progress.step, lost_steps=0))
        self._resources = ResourceMonitor(self.stream.emit, gpu_monitor.latest, processes)

    def _emit_reported(self, event: Event) -> None:
        if isinstance(event, TrainingBegan) and not self._is_forwarding:  # only now is it known where the curve goes on
            self._is_forwarding = True
            forward(self.stream, self._folder, self._settings, step=event.step)
        self.stream.emit(event)

    def _speed(self) -> dict[str, Any]:
        if not (speed := self.progress.speed()):
            return {}
        on_gpu, readings = "allocated_bytes" in self.progress.memory, self._resources.utilizations
        busy = round(fmean(readings), 2) if on_gpu and readings else None
        advice = _advice(on_gpu=on_gpu, is_optimized=self._settings.optimize)
        return speed | {"limit": bottleneck(self.progress.waiting, busy, advice, on_gpu=on_gpu)}

    def drop_half_written(self) -> None:
        files = {path: file for path, file in self._record.files().items() if not is_aside(path)}
        if cut_off := Completeness(self._folder, files, self._attempts).half_written_checkpoints():
            self.note(f"{', '.join(cut_off)} was half-written, and was moved to {self._folder.move_aside(cut_off)}")

    def begin(self, *, driver: str | None, nodes: int, continues: bool, is_resuming: bool) -> None:
        self._attempts = self._attempts.started(self._folder, continues=continues, is_resuming=is_resuming)
        self._attempts.write(self._folder)
        write_command(self._folder, self._command)
        self._intact_at = time.monotonic()
        self.progress.reset()
        self._resources.reset(time.monotonic())
        environment = describe_environment(self._gpus, driver)
        changes = changes_since_last_start(self._record.path / EVENTS, environment)
        self._started = Started(
            model=self._command["name"],
            **dict.fromkeys(("parameters", "train_samples", "val_samples", "epochs", "steps", "batch_size"), 0),
            lr=0,
            torch=_torch_version(),
            ranks=max(1, len(self._gpus)) * nodes,
            card=self._gpus[0].name if self._gpus else None,
            began=None if self._starts else started_at(),
            environment=environment,
        )
        self.stream.emit(self._started)
        for change in changes:
            self.note(change.message)
        self._starts += 1

    def poll(self, *, is_running: bool = True) -> None:
        self._restore_records(is_running=is_running)
        was_training = self.progress.is_training
        self.progress.read()
        if self.progress.has_resumed and not self._attempts.is_resuming:
            with suppress(OSError):
                self._attempts = replace(self._attempts, is_resuming=True).write(self._folder)
        if self.progress.is_training and not was_training:
            self._resources.training_began(time.monotonic())
        if is_running:
            self._resources.poll(time.monotonic(), self.progress.step, self.progress.memory)

    def note(self, message: str) -> None:
        self.stream.emit(Noted(message=message))

    def exited(self, exit: Exit, outcome: Outcome, failure: Failure | None, *, is_script: bool) -> None:
        self.poll(is_running=False)
        self._exit = exit
        steps = {"step": self.progress.step, "lost_steps": self.progress.lost_steps}
        if outcome.state == "failed":
            fix = f" Fix: {outcome.fix}" if outcome.fix else ""
            self.stream.emit(Faulted(cause=outcome.cause + fix, **steps))
        elif exit.stop:
            cause = "time limit" if exit.is_at_time_limit else signal.Signals(exit.signal_number).name
            self.stream.emit(Signalled(cause=cause, **steps))
        is_orderly = exit.status in (0, PAUSED) or self._has_handled_stop(exit, is_script)
        with suppress(OSError):  # the disk may be full
            (self._record.path / EVENTS).touch()  # it dates the crash
        with suppress(OSError):
            self._attempts = self._attempts.succeeded() if is_orderly else self._attempts.crashed(self._folder)
            self._attempts.write(self._folder)
            if failure and failure.is_out_of_memory:
                self._folder.write(MEMORY_SUMMARY, f"{failure.cause}\n\nIts last output:\n{exit.output}".encode())

    def end(self, outcome: Outcome) -> dict[str, Any] | None:
        """The summary, if the command has run."""
        if not self._starts:
            return None
        history = [*read_records(self._record.path / EVENTS, every_step=False), {"event": "", "time": time.time()}]
        exit = self._exit
        summary: dict[str, Any] = {"format": FORMAT, "status": outcome.state}
        if outcome.state == "failed":
            summary["error"] = outcome.cause
        elif outcome.state == "stopped":
            is_paused = outcome.status == PAUSED
            summary |= {"time_limit": True} if is_paused else {"signal": exit.signal_number or outcome.status - 128}
        summary |= {
            "exit_status": 128 + signal.SIGKILL if exit.status is None else exit.status,
            "restarts": self._starts - 1,
            "steps": self.progress.step,
            **validation_scores(history),
            **self._speed(),
            "peak_memory_bytes": max([self._resources.peak_bytes, *self.progress.memory.values()]) or None,
            "seconds": round(time.monotonic() - self._began, 3),
            "out": str(self._record.path),
        }
        if self._cost_model:
            summary["cost"] = self._cost_model.bill(history, self._resources.peak_bytes)
        self.stream.emit(Ended(summary=summary))
        self.progress.reset()
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_command(self._folder, self._command, summary)

    def _restore_records(self, *, is_running: bool) -> None:
        """Many scripts begin by clearing their output folder."""
        path = self._record.path
        # Not at once: the command may still be deleting the folder, or about to create it.
        if (path / COMMAND).exists() or (is_running and not path.exists()):
            self._intact_at = time.monotonic()
        elif not is_running or time.monotonic() - self._intact_at > _SECONDS_TO_CLEAR:
            with suppress(OSError, KilnError):
                if not (path / JOB).exists():
                    self._held.enter_context(marked_alive(path))
                self._attempts.write(self._folder)
                write_command(self._folder, self._command)
                self.stream.emit(self._started)
                cause = f"the command has cleared {path}, with the run's log, history and checkpoints."
                self.stream.emit(Warned(cause=cause, fix="if it is to resume after a crash, let it keep its files."))

    def _has_handled_stop(self, exit: Exit, is_script: bool) -> bool:
        if not exit.stop or exit.status != 128 + (exit.signal_number or signal.SIGTERM):
            return False
        if is_script:
            return not exit.died_of_signal
        if exit.stopped_at is None:
            return False
        # A shell or a launcher has that status either way. Only a child that survived the signal wrote after it.
        after = file_system_time(self._folder) - (time.time() - exit.stopped_at - _SECONDS_TO_DIE) * SECOND
        return any(file.mtime_ns > after and not is_log(path) for path, file in self._record.files().items())

    def _close_history(self) -> list[dict[str, Any]]:
        """A kill, or an upload in the middle of a write, may have cut the last line."""
        with (path := self._record.path / EVENTS).open("a+b") as file:
            if file.tell() and file.seek(-1, 2) is not None and file.read(1) != b"\n":
                file.write(b"\n")
        return [
            each | {"step": each["summary"]["steps"]} if each["event"] == Ended.name else each
            for each in filter(is_own, last_records(path))
        ]


def _advice(*, on_gpu: bool, is_optimized: bool) -> dict[str, str]:
    """For each bottleneck."""
    of_gpu = "try a larger batch size; otherwise use more GPUs, or a faster one" if on_gpu else "use a GPU"
    of_host = "raise the batch size, or keep `.item()` and `.cpu()` out of the step"
    return {
        "data": f"add --workers N{'' if is_optimized else ' or --optimize'}, or raise the script's own num_workers",
        "host": of_host if is_optimized else f"add --optimize, {of_host}",
        "compute": of_gpu if is_optimized else "add --optimize" + ("" if on_gpu else ", or use a GPU"),
    }


class _EventSink:
    """Messages go to standard error, since standard output is the command's."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def handle(self, event: Event) -> None:
        # Opened for each event, since the command may have deleted it, or filled the disk.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(to_json_text(event.to_json()) + "\n")
        if isinstance(event, Warned):
            print_stderr(f"warning: {event.cause}\nfix:     {event.fix}")
        elif isinstance(event, Noted):
            print_stderr(event.message)

    def close(self) -> None:
        """It holds nothing."""


def _torch_version() -> str:
    with suppress(PackageNotFoundError):
        return version("torch")
    return ""
