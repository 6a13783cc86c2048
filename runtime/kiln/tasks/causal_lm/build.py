"""Builds the task for a causal language model."""

from dataclasses import replace
from functools import partial
from typing import Any

from kiln.data.indexing import IndexedData
from kiln.data.splits import require_trainable
from kiln.errors import InputError
from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.settings.objectives import DPO, SFT
from kiln.system.machine.info import Machine
from kiln.tasks.causal_lm.datasets import sequences, tokenize, with_answers
from kiln.tasks.causal_lm.memory_estimate import Room, peak_bytes, require_room
from kiln.tasks.causal_lm.model import Placement
from kiln.tasks.causal_lm.overview import length_facts, length_rows
from kiln.tasks.causal_lm.task import LanguageModelTask
from kiln.tasks.objectives import OBJECTIVES
from kiln.tasks.objectives.base import for_training
from kiln.tasks.task import Defaults, Task
from kiln.tasks.text.build import require_known_words

_LARGE_DATA = 10_000
_LORA_LR = {SFT: 2e-4, DPO: 2e-5}


def language_model_task(settings: Settings, data: IndexedData[Any], machine: Machine | None) -> tuple[Task, Settings]:
    """`data` has its tables open. With a `machine`, the model loads straight to its device, if it fits there."""
    on_cpu = Placement(precision=settings.precision or "fp32")
    model = tokenize(data, settings, placement_on(machine, settings) if machine else on_cpu)
    settings, model.checks_base = replace(model.settings, max_length=model.max_length), data.spec.checks_base_model
    require_trainable(splits := data.splits(settings), settings.max_skipped)
    splits = with_answers(data, splits, model.max_length)
    sources = {
        name: sequences(data.index_of(name), part, model, settings, separate=data.spec.separates_documents)
        for name, part in splits.parts().items()
    }
    if not (samples := len(sources["train"])):
        raise InputError(f"--data {data.found.train} has too little text to train on.", "add more text.")
    require_known_words(sources["train"], model)
    objective = for_training(OBJECTIVES[splits.objective], (), splits.train.labels, settings)
    task = LanguageModelTask(model, objective, sources, data.tables, settings)
    if machine:
        room = _room_on(machine, settings)
        size = require_room(model, settings, room, sources["train"].packing.longest_sample)
        task.estimate_peak = partial(peak_bytes, size, settings, room) if size and room.is_gpu else None
    task.use_data(data, splits, settings)
    if model.chat:
        task.length_rows = length_rows(length_facts(list(data.indexes.values()), model.max_length))
    lr = _LORA_LR.get(splits.objective, model.usual_lr) if settings.lora else model.usual_lr
    batch_size = 32 if model.chat and samples >= _LARGE_DATA else 8
    task.defaults = Defaults(epochs=3, batch_size=batch_size, lr=lr, max_grad_norm=1.0)
    return task, settings


def placement_on(machine: Machine, settings: Settings) -> Placement:
    plan = make_plan(machine, settings, Measurements())
    return Placement(plan.device.value, plan.precision.value, is_sharded=settings.fsdp and machine.ranks > 1)


def _room_on(machine: Machine, settings: Settings) -> Room:
    placement = placement_on(machine, settings)
    gpu = machine.gpus[machine.index_of(placement.device)] if placement.device != "cpu" else None
    return Room(gpu.total_bytes if gpu else machine.memory_bytes, machine.ranks, bool(gpu), placement.precision)
