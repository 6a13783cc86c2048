"""Measures what the plan asks for, with what earlier starts have learnt, and settles one plan for all ranks."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from kiln.calibrate.layout import fails_in_channels_last
from kiln.calibrate.memory import probe_memory
from kiln.calibrate.saved import conditions_of, reusable_trials, to_document
from kiln.calibrate.trials import calibrate
from kiln.calibrate.workload import size_up
from kiln.checkpoints.store import Snapshot
from kiln.data.order import share_of
from kiln.engine.course import Course
from kiln.engine.team import Team
from kiln.machine.record import Machine
from kiln.observe.events import Planned, Warned
from kiln.observe.stream import Stream
from kiln.plan import Load, Measurements, Plan, make_plan
from kiln.plan.agreement import agreed
from kiln.run.compile_cache import keep_compiled_code_in
from kiln.run.folder import CHECKPOINTS, COMPILED, MEASUREMENTS, RunFolder
from kiln.settings import Settings, flag_of
from kiln.tasks import Task


class Planner:
    def __init__(self, folder: RunFolder, machine: Machine, settings: Settings, team: Team) -> None:
        self._folder, self._machine, self._settings, self._team = folder, machine, settings, team
        self.plan: Plan = make_plan(machine, settings, Measurements())
        self._measured = folder.read(MEASUREMENTS)  # now, since --fresh moves it aside

    @property
    def room(self) -> list[Any]:
        """What a micro-batch was found for. With other cards or settings it is sought again."""
        settings, cards = self._settings, [gpu.total_bytes for gpu in self._machine.gpus[:1]]
        memory = [settings.memory, settings.memory_fraction, settings.micro_batch_size, settings.gradient_checkpointing]
        return [cards or self._machine.memory_bytes, self._team.size, settings.shard, settings.precision, *memory]

    def settle(self, task: Task, model: nn.Module, course: Course, snapshot: Snapshot | None, stream: Stream) -> None:
        machine, settings, step = self._machine, self._settings, snapshot.step if snapshot else 0
        # The next batch, so that a resume reads nothing that it skips.
        draws = share_of(course.order.draws(step), self._team.rank, self._team.size)
        workload = size_up(
            task, model, draws, course.steps - step, (course.steps - step) / course.order.steps_per_epoch
        )
        if fails_in_channels_last(task, model, draws, make_plan(machine, settings, Measurements(workload=workload))):
            workload = replace(workload, needs_plain_layout=True)
        conditions = conditions_of(machine, settings, workload)
        trials = reusable_trials(self._measured, conditions)
        known = Measurements(workload=workload, trials=trials, earlier_load=self._earlier_load(snapshot))
        self.plan = make_plan(machine, settings, known)
        known = probe_memory(task, model, draws, machine, settings, known)
        known = calibrate(task, model, draws, machine, settings, known, stream, self._keep_compiled_code)
        if settings.compile:
            self._keep_compiled_code()
        if self._team.leads:
            self._folder.write_json(MEASUREMENTS, to_document(known, conditions))
        plans = self._team.gather(make_plan(machine, settings, known), patient=True)
        self.plan = agreed(plans, self._team.rank)
        stream.emit(Planned(plan=self.plan))
        for name, choice in self.plan.choices().items():
            if choice.warn:
                fix = "--compile off skips the attempt." if name == "compile" else f"leave {flag_of(name)} at auto."
                stream.emit(Warned(cause=f"{flag_of(name)[2:]} is {choice.text}: {choice.reason}.", fix=fix))

    def note_load(self, load: Load) -> None:
        if load != self.plan.load:
            reason = "memory ran out with more"
            micro_batch_size = replace(self.plan.micro_batch_size, value=load.samples, reason=reason)
            self.plan = replace(self.plan, micro_batch_size=micro_batch_size)
        if load != self.plan.load:
            checkpointing = replace(self.plan.gradient_checkpointing, value=True, reason="memory ran out without it")
            self.plan = replace(self.plan, gradient_checkpointing=checkpointing)

    def leave_load(self, load: Load) -> None:
        """For the next start. Any rank may call it, on its own."""
        notes = RunFolder(self._folder.path / CHECKPOINTS)
        notes.path.mkdir(parents=True, exist_ok=True)
        notes.write_json(f"load-{self._team.rank}.json", {"load": asdict(load), "room": self.room})

    def _keep_compiled_code(self) -> None:
        keep_compiled_code_in(self._folder.path / COMPILED)

    def _earlier_load(self, snapshot: Snapshot | None) -> Load | None:
        notes = [snapshot.state] if snapshot else []
        for path in (self._folder.path / CHECKPOINTS).glob("load-*.json"):
            with suppress(OSError, ValueError):
                notes.append(json.loads(path.read_bytes()))
        loads = [Load(**note["load"]) for note in notes if note["room"] == self.room]
        return min(loads, key=lambda load: (load.samples, not load.checkpointing), default=None)
