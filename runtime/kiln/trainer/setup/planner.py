"""Measures what the plan asks for, reusing what earlier starts measured, and settles one plan for all ranks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn

from kiln.checkpoints.store import Checkpoint
from kiln.data.cache import cache_folder
from kiln.data.loading.sampler import shard_for_rank
from kiln.launch.rank import CUDA_GRAPHS_FAILURE
from kiln.observe.events import Planned, Warned
from kiln.observe.stream import Stream
from kiln.plan import Measurements, MicroBatchConfig, Plan, Workload, make_plan
from kiln.plan.across_ranks import merge_plans
from kiln.run_files import CHECKPOINTS, COMPILED, MEASUREMENTS
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings, flag_of
from kiln.system.machine.info import Machine
from kiln.tasks import Task
from kiln.trainer.calibration.channels_last import fails_in_channels_last
from kiln.trainer.calibration.image_store import open_stores, too_large_to_crop
from kiln.trainer.calibration.memory import probe_memory
from kiln.trainer.calibration.saved_measurements import conditions_of, reusable_trials, saved_value, to_document
from kiln.trainer.calibration.trials import calibrate
from kiln.trainer.calibration.workload import measure_workload
from kiln.trainer.device import Device
from kiln.trainer.plan_changes import IMAGES_FREED
from kiln.trainer.schedule import TrainSchedule
from kiln.trainer.setup.compile_cache import CompileTime, keep_compiled_code_in
from kiln.trainer.strategy import Strategy

_FIXES = {
    "compile": "--compile off skips the attempt.",
    "compile_mode": "drop --compile-mode, or --compile off.",
    "cuda_graphs": "training is not affected; --cuda-graphs off silences this.",
    "data_on_device": "training is not affected; --data-on-device auto silences this.",
}


class Planner:
    def __init__(self, folder: RunFolder, machine: Machine, settings: Settings, strategy: Strategy) -> None:
        self._folder, self._machine, self._settings, self._strategy = folder, machine, settings, strategy
        self.plan: Plan = make_plan(machine, settings, Measurements())
        self._measured = folder.read(MEASUREMENTS)  # now, since --fresh moves it aside
        self._known = Measurements()
        self._conditions: dict[str, Any] = {}

    @property
    def room(self) -> list[Any]:
        """The hardware and settings that a micro-batch size holds for. With others, it is searched for again."""
        settings, gpu_bytes = self._settings, [gpu.total_bytes for gpu in self._machine.gpus[:1]]
        memory = [settings.memory, settings.memory_fraction, settings.micro_batch_size, settings.gradient_checkpointing]
        return [
            gpu_bytes or self._machine.memory_bytes,
            self._strategy.world_size,
            settings.fsdp,
            settings.precision,
            *memory,
        ]

    def settle(
        self, task: Task, model: nn.Module, schedule: TrainSchedule, snapshot: Checkpoint | None, stream: Stream
    ) -> None:
        machine, settings, step = self._machine, self._settings, snapshot.step if snapshot else 0
        # The next batch, so that a resume reads nothing that it skips.
        draws = shard_for_rank(schedule.sampler.batch_indexes(step), self._strategy.rank, self._strategy.world_size)
        workload = measure_workload(
            task, model, draws, schedule.steps - step, (schedule.steps - step) / schedule.sampler.steps_per_epoch
        )
        if fails_in_channels_last(task, model, draws, make_plan(machine, settings, Measurements(workload=workload))):
            workload = replace(workload, needs_plain_layout=True)
        self._conditions = conditions_of(machine, settings, workload)
        compile_time = CompileTime(cache_folder(settings.cache), self._conditions)
        known = self._recalled(task, workload, snapshot, compile_time)
        self.plan = make_plan(machine, settings, known)
        known = probe_memory(task, model, draws, machine, settings, known)
        if (plan := make_plan(machine, settings, known)).data_on_device.value:
            known = replace(known, data_on_device_failure=open_stores(task, draws, Device(plan)))
        self._known = known
        self._known = calibrate(
            task, model, draws, machine, settings, known, stream, self._keep_compiled_code, self._recording_a_crash
        )
        plans = self._strategy.all_gather(make_plan(machine, settings, self._known), patient=True)
        self.plan = merge_plans(plans, self._strategy.rank)
        if self.plan.compile.value:
            self._keep_compiled_code()
        self._save(self._known)
        compile_time.record(next(filter(None, (trial.compile_seconds for trial in self._known.trials)), None))
        stream.emit(Planned(plan=self.plan))
        for name, choice in self.plan.choices().items():
            if choice.warn:
                flag = flag_of(name)
                fix = _FIXES.get(name, f"leave {flag} at auto.")
                stream.emit(Warned(cause=f"{flag[2:]} is {choice.text}: {choice.reason}.", fix=fix))

    def save_micro_batch(self, load: MicroBatchConfig, *, has_freed_images: bool) -> None:
        """For the next start. Any rank may call it, on its own."""
        notes = RunFolder(self._folder.path / CHECKPOINTS)
        notes.path.mkdir(parents=True, exist_ok=True)
        freed = has_freed_images or self._known.data_on_device_failure == IMAGES_FREED
        note = {"load": asdict(load), "room": self.room, "has_freed_images": freed}
        notes.write_json(f"load-{self._strategy.rank}.json", note)

    def save_graphs_failure(self, failure: str) -> None:
        """For the next starts on this hardware."""
        self._save(replace(self._known, cuda_graphs_failure=failure))

    def _recalled(
        self, task: Task, workload: Workload, snapshot: Checkpoint | None, compile_time: CompileTime
    ) -> Measurements:
        saved, notes = partial(saved_value, self._measured, self._conditions), self._notes(snapshot)
        loads = [MicroBatchConfig(**note["load"]) for note in notes]
        was_freed = any(note.get("has_freed_images") for note in notes)
        return Measurements(
            workload=workload,
            trials=reusable_trials(self._measured, self._conditions),
            earlier_load=min(loads, key=lambda load: (load.samples, not load.checkpointing), default=None),
            compile_seconds=saved("compile_seconds", float) or compile_time.read(),
            data_on_device_failure=IMAGES_FREED if was_freed else too_large_to_crop(task),
            # --cuda-graphs on tries again, but not in the start that a failure has just led to.
            cuda_graphs_failure=os.environ.get(CUDA_GRAPHS_FAILURE)
            or (None if self._settings.cuda_graphs else saved("cuda_graphs_failure", str)),
        )

    @contextmanager
    def _recording_a_crash(self) -> Iterator[None]:
        self.save_graphs_failure("the process died during their trial")
        try:
            yield
        finally:
            self._save(self._known)

    def _save(self, known: Measurements) -> None:
        if self._strategy.is_global_zero:
            self._folder.write_json(MEASUREMENTS, to_document(known, self._conditions))

    def _keep_compiled_code(self) -> None:
        keep_compiled_code_in(self._folder.path / COMPILED)

    def _notes(self, snapshot: Checkpoint | None) -> list[dict[str, Any]]:
        """The micro-batch sizes that earlier starts recorded for the same hardware and settings."""
        notes = [snapshot.state] if snapshot else []
        for path in (self._folder.path / CHECKPOINTS).glob("load-*.json"):
            with suppress(OSError, ValueError):
                notes.append(json.loads(path.read_bytes()))
        return [note for note in notes if note["room"] == self.room]
