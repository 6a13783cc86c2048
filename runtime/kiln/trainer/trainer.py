"""One start of a run, from its first event to its summary."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from kiln.checkpoints.serialization import unpack
from kiln.checkpoints.state import load_weights, require_same_weights
from kiln.checkpoints.store import Snapshot, Store
from kiln.checkpoints.train_state import Progress
from kiln.checkpoints.writer import Writer
from kiln.data.loading.seeds import seed_globals
from kiln.data.quality_checks import find_mistakes
from kiln.errors import CudaGraphsFailed, MemoryRanOut
from kiln.launch.rank import restart_cause, started_at
from kiln.observe.cost.cost_model import Tariff
from kiln.observe.event_log import read_records
from kiln.observe.events import DataDescribed, Ended, Event, Faulted, Noted, Signalled, Skipped, Started, Warned
from kiln.observe.stream import Stream
from kiln.run_files import CHECKPOINTS, EVENTS, MEMORY_SUMMARY, SETTINGS, SUMMARY
from kiln.rundir.disk_checks import crowding_warning, vanishing_warning
from kiln.rundir.folder import RunFolder
from kiln.rundir.upload_rate import UploadTime
from kiln.settings import Settings
from kiln.system.machine.info import Gpu, Machine
from kiln.tasks import Task
from kiln.trainer import dry_run
from kiln.trainer.calibration.image_store import close_stores
from kiln.trainer.checkpoint_manager import Keeper
from kiln.trainer.coordinator import Huddle
from kiln.trainer.device import Device
from kiln.trainer.engine import Learner
from kiln.trainer.failures import explained, first_line, is_from_cuda, is_out_of_memory
from kiln.trainer.loop import train
from kiln.trainer.metrics_logger import Logbook
from kiln.trainer.plan_changes import PlanChanges
from kiln.trainer.results.final_model import better_checkpoint, metrics_of, save_result
from kiln.trainer.results.summary import scores, summarise
from kiln.trainer.schedule import Course
from kiln.trainer.setup.monitoring import leave_memory_summary
from kiln.trainer.setup.pixel_cache import pixels_cached
from kiln.trainer.setup.planner import Planner
from kiln.trainer.stop_signals import Stop, Stopped
from kiln.trainer.strategy import Team


class Attempt:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        course: Course,
        folder: RunFolder,
        settings: Settings,
        machine: Machine,
        team: Team,
        stop: Stop,
    ) -> None:
        self._began = time.perf_counter()
        self._task, self._model, self._course, self._folder = task, model, course, folder
        self._settings, self._machine, self._team, self._stop = settings, machine, team, stop
        self._val_samples = 0 if task.val_set is None else len(task.val_set)
        self._planner = Planner(folder, machine, settings, team)
        self._learner: Learner | None = None
        self._changes: PlanChanges | None = None
        self._gpu_utilization: Callable[[], float | None] = lambda: None
        self._tariff = Tariff.of(settings.price, settings.prices) if team.leads and not settings.dry_run else None

    def carry_out(
        self,
        read: Callable[[], Snapshot | None],
        news: list[Event],
        stream: Stream,
        gpu_utilization: Callable[[], float | None],
    ) -> dict[str, Any]:
        self._gpu_utilization = gpu_utilization
        snapshot, settings = read(), self._settings
        log = Logbook(stream, Progress(**unpack(snapshot.state["progress"], {})) if snapshot else None)
        store, step = Store(self._folder.path / CHECKPOINTS), log.progress.steps
        writer = Writer(
            store, every=settings.checkpoint_every, keep=settings.keep_checkpoints, step=step, tell=stream.emit
        )
        try:
            for event in self._first_events(news, resumed=bool(snapshot)):
                stream.emit(event)
            with (
                explained(self._samples_at_once, self._machine),
                self._blaming_graphs(),
                self._team.watching(),
                closing(writer),
            ):
                learner, keeper, changes = self._prepare(snapshot, log, writer)
                del snapshot  # it is as large as the model and its optimiser
                cached = pixels_cached(
                    self._task, self._planner.plan, settings, self._machine, checkpoint_bytes=keeper.size
                )
                with cached, self._stop.deferred():
                    huddle = self._huddle(learner, log, keeper)
                    follow = partial(train, learner, log=log, keeper=keeper, huddle=huddle, changes=changes)
                    summary = (self._rehearse if settings.dry_run else self._train)(follow, log, keeper)
                    return self._team.by_leader(lambda: self._end(summary, stream))
        except BaseException as ending:
            with suppress(OSError):  # on a full disk, the first failure is the one to tell
                self._end_early(ending, log, writer)
            raise
        finally:
            close_stores(self._task)  # a notebook keeps the task

    @contextmanager
    def _blaming_graphs(self) -> Iterator[None]:
        """A replay's fault shows in any later call. If the graphs were innocent, the eager run will tell."""
        try:
            yield
        except RuntimeError as error:
            if self._learner and self._learner.static_step and is_from_cuda(error):
                raise CudaGraphsFailed(first_line(error)) from None
            raise

    def _huddle(self, learner: Learner, log: Logbook, keeper: Keeper) -> Huddle:
        upload = UploadTime.of(self._folder, self._settings, log.stream.emit) if self._team.leads else None
        seconds, most = upload.seconds if upload else None, self._settings.max_skipped
        return Huddle(learner, log, keeper, self._stop, max_skipped=most, seconds_to_upload=seconds)

    def _first_events(self, news: list[Event], *, resumed: bool) -> Iterator[Event]:
        task, course = self._task, self._course
        yield from (event for event in news if isinstance(event, Faulted))  # it befell the start before this one
        yield Started(
            model=self._settings.model or type(task).__name__,
            parameters=sum(parameter.numel() for parameter in self._model.parameters()),
            train_samples=len(task.train_set),
            val_samples=self._val_samples,
            epochs=course.epochs,
            steps=course.steps,
            batch_size=course.order.batch_size,
            lr=course.peak_lr,
            torch=str(torch.__version__),
            ranks=self._team.size,
            card=gpu.name if (gpu := self._card()) else None,
            began=started_at() if not restart_cause() else None,
        )
        yield DataDescribed(rows=task.describe_data() | {"trainable parameters": _trainable(self._model)})
        yield from (event for event in news if not isinstance(event, Faulted))
        if task.selection and not resumed:
            yield from (Skipped(sample=sample.name, cause=sample.cause) for sample in task.selection.unreadable)
            yield from (Warned(cause=found.cause, fix=found.fix) for found in find_mistakes(task.selection))
        if cause := restart_cause():
            yield Noted(message=f"the ranks have started again: {cause}")
        if self._settings.patience and not self._val_samples:
            yield Warned(cause="--patience has no effect without validation.", fix="give the task a val_set.")
        is_kept_here = not self._settings.dry_steps and not self._settings.sync  # the first is a timing
        if is_kept_here and (warning := vanishing_warning(self._folder.path)):
            yield warning

    def require_fitting(self, snapshot: Snapshot) -> None:
        require_same_weights(self._model, snapshot.tensors["model"], frozen=not self._task.rebuilds_frozen)

    def _prepare(self, snapshot: Snapshot | None, log: Logbook, writer: Writer) -> tuple[Learner, Keeper, PlanChanges]:
        task, model, course = self._task, self._model, self._course
        if snapshot:
            self.require_fitting(snapshot)
        self._planner.settle(task, model, course, snapshot, log.stream)
        plan, decay = self._planner.plan, self._settings.weight_decay
        self._learner = Learner(
            task,
            model,
            Device(plan),
            plan.variant,
            lr=course.peak_lr,
            weight_decay=decay,
            clip=course.clip,
            team=self._team,
        )
        self._learner.on_shortage = lambda error: self._describe_shortage(error, log)
        self._changes = PlanChanges(self._learner, log.stream)
        keeper = Keeper(self._learner, log, writer, self._notes)
        if self._team.leads and (
            warning := crowding_warning(self._folder.path, keeper.size, self._settings.keep_checkpoints)
        ):
            log.stream.emit(warning)
        if snapshot:
            keeper.restore(snapshot, with_new_settings=self._settings.allow_changes)
        self._team.gather(None, patient=True)  # from here on, a peer that is silent for long is lost
        return self._learner, keeper, self._changes

    def _train(self, follow: Callable[[Course], None], log: Logbook, keeper: Keeper) -> dict[str, Any]:
        follow(self._course)
        return self._finish(self._course, log, keeper)

    def _finish(self, course: Course, log: Logbook, keeper: Keeper) -> dict[str, Any]:
        self._team.by_leader(keeper.writer.wait)
        progress, model = log.progress, self._model
        gathered = keeper.weights() if self._team.sharded else None
        if not self._team.leads:
            return {}
        if stopped_early := progress.steps < course.steps:
            log.stream.emit(Noted(message=f"stopping early: {course.patience} validations were no better"))
        if gathered is not None:
            seed_globals(self._settings.seed)
            load_weights(model := self._task.build_model(), gathered)
        best = better_checkpoint(keeper.writer.store, log) if self._settings.keep == "best" else None
        if not self._folder.read(SETTINGS):
            cause = f"{self._folder.path} has been deleted or emptied during the run."
            log.stream.emit(Warned(cause=cause, fix="the result is saved there anew, without the run's history."))
        save_result(self._folder, self._task, model, best)
        kept = {"kept_step": best.step, **scores(metrics_of(best))} if best else {"kept_step": progress.steps}
        return self._summary(log, None) | kept | {"stopped_early": stopped_early}

    def _rehearse(self, follow: Callable[[Course], None], log: Logbook, keeper: Keeper) -> dict[str, Any]:
        set_up = time.perf_counter() - self._began
        follow(short := dry_run.shortened(self._course, self._val_samples, self._settings.dry_steps))
        keeper.save_to_stop()
        estimates = dry_run.estimates(self._course, short, log, self._val_samples, self._planner.plan, set_up=set_up)
        return self._finish(short, log, keeper) | {"dry_run": True} | estimates

    def _end_early(self, ending: BaseException, log: Logbook, writer: Writer) -> None:
        if isinstance(ending, MemoryRanOut) and self._learner:
            self._planner.leave_load(self._learner.load, has_freed_images=self._learner.has_freed_images)
        elif isinstance(ending, CudaGraphsFailed):
            self._planner.leave_graphs_off(ending.reason)
        elif isinstance(error := ending.__context__, Exception) and is_out_of_memory(error):
            self._describe_shortage(error, log)
            log.stream.emit(Noted(message=f"what held the memory is in {self._folder.path / MEMORY_SUMMARY}"))
        if self._team.leads:
            summary, step = self._summary(log, ending), log.progress.steps
            if isinstance(ending, Stopped):
                cause = signal.Signals(ending.signal_number).name if ending.signal_number else "time limit"
                log.stream.emit(Signalled(cause=cause, step=step, lost_steps=step - writer.saved_step))
            elif "error" in summary:
                log.stream.emit(Faulted(cause=summary["error"], step=step, lost_steps=step - writer.saved_step))
            self._end(summary, log.stream)

    def _describe_shortage(self, error: Exception, log: Logbook) -> None:
        where = f"in step {log.progress.steps + 1:,} on rank {self._team.rank}"
        leave_memory_summary(
            self._folder, f"Memory ran out {where}, with {self._samples_at_once()} samples at once.\n{error}"
        )

    def billed(self, summary: dict[str, Any], *, until_now: bool) -> dict[str, Any]:
        if not self._tariff:
            return summary
        history = list(read_records(self._folder.path / EVENTS, every_step=False))
        history += [{"event": "now", "time": time.time()}] if until_now else []
        return summary | {"cost": self._tariff.bill(history, summary.get("peak_memory_bytes"))}

    def _end(self, summary: dict[str, Any], stream: Stream) -> dict[str, Any]:
        summary = self.billed(summary, until_now=True)
        self._folder.write_json(SUMMARY, summary)
        stream.emit(Ended(summary=summary))
        return summary

    def _summary(self, log: Logbook, ending: BaseException | None) -> dict[str, Any]:
        if self._changes:
            self._changes.catch_up(log.progress.steps)
        return summarise(
            self._task,
            log.progress,
            (self._changes or self._planner).plan,
            out=self._folder.path,
            seconds=time.perf_counter() - self._began,
            ending=ending,
            gpu_utilization=self._gpu_utilization(),
        )

    def _card(self) -> Gpu | None:
        machine, device = self._machine, self._settings.device
        return machine.gpus[machine.index_of(device)] if machine.gpus and device != "cpu" else None

    def _samples_at_once(self) -> int:
        return (self._learner.load if self._learner else self._planner.plan.load).samples

    def _notes(self) -> dict[str, Any]:
        events = self._folder.path / EVENTS
        return {"room": self._planner.room, "events_bytes": events.stat().st_size if events.exists() else 0}


def _trainable(model: nn.Module) -> str:
    total = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return f"all {total:,}" if trained == total else f"{trained:,} of {total:,} ({trained / total:.2%})"
