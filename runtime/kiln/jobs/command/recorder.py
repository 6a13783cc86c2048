"""Records a command's attempts in its run folder: the events, the warnings and the summary."""

import signal
import time
from contextlib import ExitStack, closing, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from kiln.jobs.command.attempt import Exit
from kiln.jobs.command.failures import Failure
from kiln.jobs.command.processes import Processes
from kiln.jobs.command.progress import Progress
from kiln.jobs.command.records import Records
from kiln.jobs.command.resources import ResourceMonitor
from kiln.jobs.command.sinks import EventAppender, Messages
from kiln.launch.rank import started_at
from kiln.observe.cost.cost_model import CostModel
from kiln.observe.event_log import is_own, last_records, read_records
from kiln.observe.events import Ended, Faulted, Noted, Signalled, Started, Warned
from kiln.observe.serving import serve_metrics
from kiln.observe.stream import Stream
from kiln.run_files import EVENTS, FORMAT, MEMORY_SUMMARY
from kiln.rundir.completeness import half_written_checkpoints
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.system.machine import Gpu
from kiln.system.machine.gpu_monitor import GpuMonitor


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        record: dict[str, Any],
        settings: Settings,
        gpus: tuple[Gpu, ...],
        processes: Processes,
        held: ExitStack,
        *,
        nodes: int,
    ) -> None:
        """`record` is what kiln-command.json holds."""
        self.folder, self._record, self._gpus, self._nodes = folder, record, gpus, nodes
        self._cost_model = CostModel.of(settings.price, settings.prices)
        self._records, self._starts = Records(folder, record, settings.sync, held), 0
        earlier = self._close_history()
        self._stream = held.enter_context(closing(Stream([EventAppender(folder.path / EVENTS), Messages()])))
        gpu_monitor = held.enter_context(closing(GpuMonitor(gpus)))
        if settings.metrics_port:
            serve_metrics(self._stream, gpu_monitor, folder.path, settings.metrics_address, settings.metrics_port)
        self.progress = Progress(folder.path, self._stream.emit)
        self.progress.step = self.progress.saved_step = next(
            (each["step"] for each in earlier[::-1] if "step" in each), 0
        )
        if earlier and earlier[-1]["event"] != Ended.name:
            self._stream.emit(Faulted(cause="it was killed.", step=self.progress.step, lost_steps=0))
        self._resources = ResourceMonitor(self._stream.emit, gpu_monitor.latest, processes.members)

    def begin(self) -> None:
        if cut_off := half_written_checkpoints(self.folder, self._records.attempts):
            aside = self.folder.move_aside(cut_off)
            self.note(f"{', '.join(cut_off)} was half-written, and was moved to {aside}")
        self._records.started()
        self.progress.reset()
        self._resources.reset(time.monotonic())
        self._started = Started(
            model=self._record["name"],
            **dict.fromkeys(("parameters", "train_samples", "val_samples", "epochs", "steps", "batch_size"), 0),
            lr=0,
            torch=_torch_version(),
            ranks=max(1, len(self._gpus)) * self._nodes,
            card=self._gpus[0].name if self._gpus else None,
            began=None if self._starts else started_at(),
        )
        self._stream.emit(self._started)
        self._starts += 1

    def poll(self) -> None:
        self._restore_records(is_running=True)
        was_training = self.progress.is_training
        self.progress.read()
        if self.progress.is_training and not was_training:
            self._resources.training_began(time.monotonic())
        self._resources.poll(time.monotonic(), self.progress.step)

    def note(self, message: str) -> None:
        self._stream.emit(Noted(message=message))

    def exited(self, exit: Exit, failure: Failure | None, output: str, *, is_script: bool) -> None:
        self._restore_records(is_running=False)
        self.progress.read()
        steps = {"step": self.progress.step, "lost_steps": max(0, self.progress.step - self.progress.saved_step)}
        if failure:
            self._stream.emit(Faulted(cause=f"{failure.cause} {failure.fix and 'Fix: '}{failure.fix}".strip(), **steps))
        elif exit.is_stopped:
            cause = "time limit" if exit.is_at_time_limit else signal.Signals(exit.signal_number).name
            self._stream.emit(Signalled(cause=cause, **steps))
        with suppress(OSError):  # the disk may be full
            if failure and failure.is_out_of_memory:
                self.folder.write(MEMORY_SUMMARY, f"{failure.cause}\n\nIts last output:\n{output}".encode())
            self._records.exited(exit, is_script=is_script)

    def end(self, exit: Exit, failure: Failure | None, seconds: float) -> dict[str, Any]:
        history = [*read_records(self.folder.path / EVENTS, every_step=False), {"event": "", "time": time.time()}]
        validations = [each["metrics"] for each in history if each["event"] == "validation"]
        summary = {
            "format": FORMAT,
            **_outcome(exit, failure),
            "exit_status": exit.status,
            "restarts": self._starts - 1,
            "steps": self.progress.step,
            **{f"val_{name}": value for metrics in validations for name, value in metrics.items()},
            "peak_memory_bytes": self._resources.peak_bytes or None,
            "seconds": round(seconds, 3),
            "out": str(self.folder.path),
        }
        if self._cost_model:
            summary["cost"] = self._cost_model.bill(history, self._resources.peak_bytes)
        self._stream.emit(Ended(summary=summary))
        self.progress.reset()
        return summary

    def _restore_records(self, *, is_running: bool) -> None:
        if self._records.restore(is_running=is_running):
            self._stream.emit(self._started)
            cause = f"the command has cleared {self.folder.path}, with the run's log, history and checkpoints."
            self._stream.emit(Warned(cause=cause, fix="if it is to resume after a crash, let it keep its files."))

    def _close_history(self) -> list[dict[str, Any]]:
        """A kill, or an upload in the middle of a write, may have cut the last line."""
        with (path := self.folder.path / EVENTS).open("a+b") as file:
            if file.tell() and file.seek(-1, 2) is not None and file.read(1) != b"\n":
                file.write(b"\n")
        return [
            each | {"step": each["summary"]["steps"]} if each["event"] == Ended.name else each
            for each in filter(is_own, last_records(path))
        ]


def _outcome(exit: Exit, failure: Failure | None) -> dict[str, Any]:
    if failure:
        return {"status": "failed", "error": failure.cause}
    if exit.is_at_time_limit:
        return {"status": "stopped", "time_limit": True}
    return {"status": "stopped", "signal": exit.signal_number} if exit.signal_number else {"status": "done"}


def _torch_version() -> str:
    with suppress(PackageNotFoundError):
        return version("torch")
    return ""
