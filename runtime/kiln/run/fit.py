"""Trains a task: build, calibrate, plan, loop, save."""

import random
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from kiln.calibrate.saved import conditions_of, reusable_trials, to_document
from kiln.calibrate.trials import calibrate
from kiln.calibrate.workload import size_up
from kiln.engine.course import Course, set_course
from kiln.engine.device import Device
from kiln.engine.failures import explained
from kiln.engine.learner import Learner
from kiln.engine.logbook import Logbook
from kiln.engine.loop import train
from kiln.engine.stopping import Stop, Stopped
from kiln.machine.record import Machine
from kiln.observe.events import Ended, Noted, Planned, Started, Warned
from kiln.observe.json_sinks import EventFile
from kiln.observe.stream import Sink, Stream
from kiln.plan import Measurements, make_plan
from kiln.run.folder import EVENTS, MEASUREMENTS, MODEL, SETTINGS, SUMMARY, WEIGHTS, RunFolder, out_of
from kiln.run.lasting import vanishing_warning
from kiln.run.summary import summarise
from kiln.settings import Settings, flag_of
from kiln.tasks import Task


def fit(
    task: Task, settings: Settings, machine: Machine, *, sinks: Sequence[Sink] = (), stop: Stop | None = None
) -> dict[str, Any]:
    """Returns the summary. A run that stops or fails writes its summary too, and raises."""
    run = _Run(task, settings, machine, stop or Stop())
    # An earlier run is touched only now that the data and the model have been found good.
    with run.folder.claimed():
        known = run.recall_measurements()
        aside = run.folder.set_aside()
        run.folder.write_json(SETTINGS, asdict(_as_run(settings, run.course)))
        with closing(Stream([*sinks, EventFile(run.folder.path / EVENTS)])) as stream:
            if aside:
                stream.emit(Noted(message=f"the earlier run in this folder was moved to {aside}"))
            return run.carry_out(known, stream)


class _Run:
    def __init__(self, task: Task, settings: Settings, machine: Machine, stop: Stop) -> None:
        self.began = time.perf_counter()
        self.task, self.settings, self.machine, self.stop = task, settings, machine, stop
        self.folder = RunFolder(out_of(settings))
        self.course = set_course(task, settings)
        _seed(settings.seed)
        self.model = task.build_model()
        self.workload = size_up(task, self.model, self.course)
        self.conditions = conditions_of(machine, settings, self.workload)
        self.plan = make_plan(machine, settings, Measurements(workload=self.workload))

    def recall_measurements(self) -> Measurements:
        return Measurements(
            workload=self.workload, trials=reusable_trials(self.folder.read(MEASUREMENTS), self.conditions)
        )

    def carry_out(self, known: Measurements, stream: Stream) -> dict[str, Any]:
        log = Logbook(stream)
        try:
            self._announce(stream)
            with explained(self.plan.micro_batch_size.value, self.machine):
                self._settle_plan(known, stream)
                train(self._learner(), self.course, log, self.stop)
                with self.stop.deferred():
                    self._save_model()
                    return self._end(log, stream, None)
        except BaseException as ending:
            with suppress(OSError):  # on a full disk, the first failure is the one to tell
                self._end(log, stream, ending)
            raise

    def _announce(self, stream: Stream) -> None:
        stream.emit(
            Started(
                model=self.settings.model or type(self.model).__name__,
                parameters=self.workload.parameters,
                train_samples=len(self.task.train_set),
                val_samples=len(self.task.val_set or ()),
                epochs=self.course.epochs,
                steps=self.course.steps,
                batch_size=self.course.order.batch_size,
                lr=self.course.peak_lr,
                torch=str(torch.__version__),
            )
        )
        if warning := vanishing_warning(self.folder.path):
            stream.emit(warning)

    def _settle_plan(self, known: Measurements, stream: Stream) -> None:
        measurements = calibrate(self.task, self.model, self.course, self.machine, self.settings, known, stream)
        self.stop.check()
        self.folder.write_json(MEASUREMENTS, to_document(measurements, self.conditions))
        self.plan = make_plan(self.machine, self.settings, measurements)
        stream.emit(Planned(plan=self.plan))
        for name, choice in self.plan.choices().items():
            if choice.warn:
                fix = "--compile off skips the attempt." if name == "compile" else f"leave {flag_of(name)} at auto."
                stream.emit(Warned(cause=f"{flag_of(name)[2:]} is {choice.text}: {choice.reason}.", fix=fix))

    def _learner(self) -> Learner:
        device, lr, decay = Device(self.plan), self.course.peak_lr, self.settings.weight_decay
        return Learner(self.task, self.model, device, self.plan.variant, lr=lr, weight_decay=decay)

    def _save_model(self) -> None:
        self.folder.write_json(MODEL, self.task.describe())
        self.folder.write(WEIGHTS, _serialised(self.model))

    def _end(self, log: Logbook, stream: Stream, ending: BaseException | None) -> dict[str, Any]:
        if isinstance(ending, Stopped):
            log.catch_up()
        seconds = time.perf_counter() - self.began
        summary = summarise(self.task, log, self.plan, out=self.folder.path, seconds=seconds, ending=ending)
        self.folder.write_json(SUMMARY, summary)
        stream.emit(Ended(summary=summary))
        return summary


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _as_run(settings: Settings, course: Course) -> Settings:
    """With the task's defaults filled in. The plan's choices stay open, since the next machine may differ."""
    return replace(
        settings,
        data=settings.data and settings.data.absolute(),
        val=settings.val and settings.val.absolute(),
        out=out_of(settings).absolute(),
        epochs=settings.epochs or (None if settings.max_steps else course.epochs),
        batch_size=course.order.batch_size,
        lr=course.peak_lr,
    )


def _serialised(model: nn.Module) -> bytes:
    # Copies, because safetensors refuses tied weights and the channels-last layout.
    plain = torch.contiguous_format
    tensors = {name: tensor.to("cpu", copy=True, memory_format=plain) for name, tensor in model.state_dict().items()}
    return safetensors.torch.save(tensors, metadata={"format": "pt"})
