"""Measures what the plan asks for (the workload, peak memory and trial steps), reusing what earlier starts measured."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kiln.checkpoints.store import Checkpoint
from kiln.data.batch import Batch, DatasetSource
from kiln.data.files import cache_folder
from kiln.data.loader import read_batch
from kiln.data.sampler import BatchIndexes, lengths_of, shard_for_rank
from kiln.data.vision.dataset import ImageSource, Room, drop_unused, image_sources
from kiln.launch.rank import CUDA_GRAPHS_FAILURE, local_ranks
from kiln.observe.events import Planned, Stream, Warned
from kiln.plan import Measurements, MicroBatchConfig, Plan, Probe, Trial, Variant, Workload, make_plan, next_probe
from kiln.plan.inputs import merge_plans
from kiln.run_files import CHECKPOINTS, COMPILED, MEASUREMENTS
from kiln.rundir.folder import RunFolder, is_in_memory
from kiln.settings import Settings, flag_of
from kiln.system.machine import Machine
from kiln.tasks import Task
from kiln.tasks.models.layers import size_of_model
from kiln.tasks.task import overrides, source_of
from kiln.trainer.device import Device, is_out_of_memory, needs_plain_layout, needs_two_samples
from kiln.trainer.distributed import Strategy
from kiln.trainer.engine import Engine
from kiln.trainer.progress import IMAGES_FREED
from kiln.trainer.schedule import TrainSchedule
from kiln.trainer.torch_compile import CompileTime, keep_compiled_code_in, layers_to_compile
from kiln.trainer.trials import calibrate, image_bytes, open_stores, preserve_state, stored_bytes, too_large_to_crop

Value = TypeVar("Value")

_AFFECTING_SPEED = (
    "tf32",
    "cudnn_autotune",
    "fused_optimizer",
    "micro_batch_size",
    "threads",
    "keep_memory",
    "deterministic",
)

_COPIES_OF_A_TRAINED_WEIGHT = 7
"""Itself, its gradient and Adam's two moments; and a checkpoint's copy of three of those."""
_TEMPORARIES = 2
"""Beside what it keeps for the backward pass, a step needs about as much again for temporaries."""

_FREE_FOR_OTHERS = 4 * 2**30

_FIXES = {
    "compile": "--compile off skips the attempt.",
    "compile_mode": "drop --compile-mode, or --compile off.",
    "cuda_graphs": "training is not affected; --cuda-graphs off silences this.",
    "data_on_device": "training is not affected; --data-on-device auto silences this.",
}


def measure_workload(
    task: Task, model: nn.Module, batch_indexes: BatchIndexes, steps: int, epochs: float = 1
) -> Workload:
    """`batch_indexes` is this rank's part of a batch."""
    source = source_of(task, task.train_set)
    fields = read_batch(source, batch_indexes[:1]).tensors
    sample_bytes = sum(leaf.nbytes for leaf in tree_leaves(fields) if isinstance(leaf, Tensor))
    if isinstance(source, ImageSource):  # on their way to the store, images are whole
        sample_bytes = max(sample_bytes, stored_bytes(source) // len(source))
    return replace(
        size_of_model(model),
        steps=steps,
        epochs=epochs,
        decodes_pictures=isinstance(source, ImageSource) and source.reads_files,
        batch_size=len(batch_indexes),
        batch_bytes=len(batch_indexes) * sample_bytes,
        read_in_processes=isinstance(source, DatasetSource),
        image_bytes=image_bytes(task),
        resident_bytes=sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in model.parameters()),
        is_capturable=task.capturable,
        warms_up_once=task.warms_up_once,
        graph_obstacle=_graph_obstacle(task, fields),
        packing=task.packing_facts(),
        compiled_layers=layers_to_compile(model),
    )


def _graph_obstacle(task: Task, fields: dict[str, Any]) -> str | None:
    if overrides(task, "build_scheduler"):
        return "the task's scheduler may change more than the learning rate, which a replay would miss"
    odd = next((name for name, value in fields.items() if not isinstance(value, Tensor)), None)
    return odd and f"they need batches of tensors alone, and {odd!r} is a {type(fields[odd]).__name__}"


def conditions_of(machine: Machine, settings: Settings, workload: Workload) -> dict[str, Any]:
    plan = make_plan(machine, settings, Measurements(workload=workload))
    sizes = asdict(replace(workload, steps=0, epochs=0, batch_bytes=0, image_bytes=0))
    for name in ("has_narrow_strided_conv", "graph_obstacle", "packing", "warms_up_once"):
        del sizes[name]  # stored measurements lack it
    conditions: dict[str, Any] = {
        "torch": str(torch.__version__),
        "cpu": machine.cpu_name,
        "cpus": machine.cpus,
        "gpus": [gpu.name for gpu in machine.gpus],
        "driver": machine.driver,
        "device": plan.device.value,
        "model": settings.model,
        "sizes": [settings.image_size, settings.max_length],
        "workload": sizes,
        "compile_mode": settings.compile_mode or "default",
        "plan": {name: plan.choices()[name].value for name in _AFFECTING_SPEED},
    }
    conditions |= {} if settings.optimizer == "adamw" else {"optimizer": settings.optimizer}
    conditions |= {"freeze": settings.freeze} if settings.freeze else {}
    if workload.packing:
        conditions |= {"packing": asdict(workload.packing), "quantize": settings.quantize}
        del conditions["packing"]["mean_sample"]
    return json.loads(json.dumps(conditions))


def to_document(measurements: Measurements, conditions: dict[str, Any]) -> dict[str, Any]:
    measured = [trial.compile_seconds for trial in measurements.trials if trial.compile_seconds]
    return {
        "conditions": conditions,
        "trials": [asdict(trial) for trial in measurements.trials],
        "compile_seconds": measured[0] if measured else measurements.compile_seconds,
        "cuda_graphs_failure": measurements.cuda_graphs_failure,
    }


def saved_value(document: dict[str, Any], conditions: dict[str, Any], key: str, kind: type[Value]) -> Value | None:
    value = document.get(key)
    return value if document.get("conditions") == conditions and isinstance(value, kind) else None


def reusable_trials(document: dict[str, Any], conditions: dict[str, Any]) -> tuple[Trial, ...]:
    """Eager trials only: compiling and graphs must be tried again, to find a failure before the first real step."""
    if document.get("conditions") != conditions:
        return ()
    try:
        trials = [
            Trial(variant=Variant(**saved["variant"]), step_seconds=float(saved["step_seconds"]))
            for saved in document["trials"]
            if not saved["variant"]["compile"] and not saved["variant"].get("cuda_graphs")
        ]
    except (KeyError, TypeError, ValueError):  # it is only a cache
        return ()
    return tuple(trials)


def fails_in_channels_last(task: Task, model: nn.Module, batch_indexes: BatchIndexes, plan: Plan) -> bool:
    if task.takes_any_layout or not (plan.channels_last.value and plan.channels_last.is_auto):
        return False
    device, batch = (
        Device(plan),
        replace(read_batch(source_of(task, task.train_set), batch_indexes[:2]), total_weight=1),
    )
    try:
        with preserve_state(model, device):
            Engine(
                task, model, device, replace(plan.variant, compile=False), lr=1, micro_batch=MicroBatchConfig(2)
            ).forward_backward(batch)
    except (RuntimeError, ValueError, MemoryError) as error:  # any other error recurs later, and is handled there
        return needs_plain_layout(error)
    return False


def peak_bytes(engine: Engine, batch: Batch) -> int:
    """Leaves the model changed. Running out of memory raises."""
    return (_measured if engine.device.target.type == "cuda" else _counted)(engine, batch)


def _measured(engine: Engine, batch: Batch) -> int:
    target = engine.device.target
    engine.device.release_cache()
    # The optimizer allocates its state in its first step, and a micro-batch runs beside the previous one's gradients.
    engine.forward_backward(batch)
    engine.optimizer.zero_grad(set_to_none=False)  # they are scaled, and may be infinite
    engine.optimizer.step()
    # cuDNN's search takes whatever is free, and only once.
    torch.cuda.reset_peak_memory_stats(target)
    engine.forward_backward(batch)
    engine.optimizer.step()
    return torch.cuda.max_memory_allocated(target)


def _counted(engine: Engine, batch: Batch) -> int:
    """An estimate from the saved activations, since torch does not track CPU memory."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # it has no storage
            return tensor
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    # torch.func refuses to run under any hooks, though these only look. On torch 2.4, Transformers' masks use it.
    allowed = mock.patch.object(torch.autograd.graph, "disable_saved_tensors_hooks", nullcontext)
    with allowed, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.forward_backward(batch)
    weights = 0
    for weight in engine.model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
        weights += weight.nbytes * (_COPIES_OF_A_TRAINED_WEIGHT if weight.requires_grad else 1)
    return weights + _TEMPORARIES * sum(kept.values())


def probe_memory(
    task: Task, model: nn.Module, batch_indexes: BatchIndexes, machine: Machine, settings: Settings, known: Measurements
) -> Measurements:
    """Adds to what is `known`. Samples come from `batch_indexes`, where their lengths are alike or unknown."""
    if settings.fsdp:
        return _estimated(task, machine, settings, known)
    splits_for_mean = overrides(task, "loss_weights")
    while micro_batch := next_probe(machine, settings, known):
        device = Device(make_plan(machine, settings, known))
        with preserve_state(model, device):
            peak = _peak_of(
                task, model, device, micro_batch, _longest(task, batch_indexes, micro_batch.samples), settings
            )
        device.release_cache()
        if peak is not None:
            peak += _unprobed_bytes(
                model, machine, settings, accumulates=micro_batch.samples < len(batch_indexes) or splits_for_mean
            )
        known = replace(known, probes=(*known.probes, Probe(micro_batch=micro_batch, peak_bytes=peak)))
    return known


def _estimated(task: Task, machine: Machine, settings: Settings, known: Measurements) -> Measurements:
    """A model that needs sharding cannot be tried on one GPU, and a rank that ran out of memory would stop all."""
    while micro_batch := next_probe(machine, settings, known):
        if (peak := task.estimate_peak_memory(micro_batch.samples, checkpointing=micro_batch.checkpointing)) is None:
            break
        known = replace(known, probes=(*known.probes, Probe(micro_batch=micro_batch, peak_bytes=peak)))
    return known


def _unprobed_bytes(model: nn.Module, machine: Machine, settings: Settings, *, accumulates: bool) -> int:
    """A probe has no moving average, and no DDP, whose buckets lie beside the gradients until the last micro-batch."""
    copies = bool(settings.ema) + (machine.ranks > 1 and accumulates)
    return copies * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def _longest(task: Task, batch_indexes: BatchIndexes, count: int) -> Batch:
    source = source_of(task, task.train_set)
    if (lengths := lengths_of(source)) is not None:
        batch_indexes = replace(batch_indexes[np.zeros(count, int)], indexes=np.full(count, np.argmax(lengths)))
    batch = read_batch(source, batch_indexes[:count])
    return replace(batch, total_weight=batch.total_weight or 1)  # a step with no weight would be skipped


def _peak_of(
    task: Task, model: nn.Module, device: Device, micro_batch: MicroBatchConfig, batch: Batch, settings: Settings
) -> int | None:
    try:
        eager = replace(device.plan.variant, compile=False)
        engine = Engine(task, model, device, eager, lr=1e-9, optimizer=settings.optimizer, micro_batch=micro_batch)
        return peak_bytes(engine, batch)
    except (RuntimeError, MemoryError, ValueError) as error:
        if is_out_of_memory(error) or needs_two_samples(error):
            return None
        raise


@contextmanager
def pixels_cached(
    task: Task, plan: Plan, settings: Settings, machine: Machine, *, checkpoint_bytes: int
) -> Iterator[None]:
    folder = cache_folder(settings.cache)
    sources = image_sources(task.train_set, task.val_set) if plan.pixel_cache.value else []
    # The recent checkpoints, the best, one in progress and the result; doubled, as the cache yields at half of this.
    free = 2 * (settings.keep_checkpoints + 3) * checkpoint_bytes + _FREE_FOR_OTHERS
    # What is not in the page cache is slower to read than its JPEG is to decode. A tmpfs gives nothing back.
    fraction = 0.1 if sources and is_in_memory(folder) else 0.5
    bytes_per_image = fraction * machine.memory_bytes * local_ranks() / max(1, sum(map(len, sources)))
    with ExitStack() as stack:
        for source in sources:
            room = Room(folder=folder, most_bytes=int(bytes_per_image * len(source)), free_bytes=free)
            # Each rank reads other images in each epoch, so its own store fills slowly.
            stack.enter_context(source.caching(room, beside_store=machine.ranks > 1 or not plan.pixel_cache.is_auto))
        drop_unused(folder)  # what killed runs have left
        yield


class Planner:
    def __init__(self, folder: RunFolder, machine: Machine, settings: Settings, strategy: Strategy) -> None:
        self._folder, self._machine, self._settings, self._strategy = folder, machine, settings, strategy
        self.plan: Plan = make_plan(machine, settings, Measurements())
        self._measured = folder.read(MEASUREMENTS)  # now, since --fresh moves it aside
        self._known = Measurements()
        self._conditions: dict[str, Any] = {}

    @property
    def memory_config_key(self) -> list[Any]:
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
        batch_indexes = shard_for_rank(
            schedule.sampler.batch_indexes(step), self._strategy.rank, self._strategy.world_size
        )
        workload = measure_workload(
            task,
            model,
            batch_indexes,
            schedule.steps - step,
            (schedule.steps - step) / schedule.sampler.steps_per_epoch,
        )
        if fails_in_channels_last(
            task, model, batch_indexes, make_plan(machine, settings, Measurements(workload=workload))
        ):
            workload = replace(workload, needs_plain_layout=True)
        self._conditions = conditions_of(machine, settings, workload)
        compile_time = CompileTime(cache_folder(settings.cache), self._conditions)
        known = self._recalled(task, workload, snapshot, compile_time)
        self.plan = make_plan(machine, settings, known)
        known = probe_memory(task, model, batch_indexes, machine, settings, known)
        if (plan := make_plan(machine, settings, known)).data_on_device.value:
            known = replace(known, data_on_device_failure=open_stores(task, batch_indexes, Device(plan)))
        self._known = known
        self._known = calibrate(
            task,
            model,
            batch_indexes,
            machine,
            settings,
            known,
            stream,
            self._keep_compiled_code,
            self._recording_a_crash,
        )
        plans = self._strategy.all_gather(make_plan(machine, settings, self._known), long_timeout=True)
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

    def save_micro_batch(self, micro_batch: MicroBatchConfig, *, has_freed_images: bool) -> None:
        """For the next start. Any rank may call it, on its own."""
        notes = RunFolder(self._folder.path / CHECKPOINTS)
        notes.path.mkdir(parents=True, exist_ok=True)
        freed = has_freed_images or self._known.data_on_device_failure == IMAGES_FREED
        note = {"load": asdict(micro_batch), "room": self.memory_config_key, "has_freed_images": freed}
        notes.write_json(f"load-{self._strategy.rank}.json", note)

    def save_graphs_failure(self, failure: str) -> None:
        """For the next starts on this hardware."""
        self._save(replace(self._known, cuda_graphs_failure=failure))

    def _recalled(
        self, task: Task, workload: Workload, snapshot: Checkpoint | None, compile_time: CompileTime
    ) -> Measurements:
        saved, notes = partial(saved_value, self._measured, self._conditions), self._notes(snapshot)
        micro_batches = [MicroBatchConfig(**note["load"]) for note in notes]
        was_freed = any(note.get("has_freed_images") for note in notes)
        return Measurements(
            workload=workload,
            trials=reusable_trials(self._measured, self._conditions),
            earlier_micro_batch=min(
                micro_batches,
                key=lambda micro_batch: (micro_batch.samples, not micro_batch.checkpointing),
                default=None,
            ),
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
        return [note for note in notes if note["room"] == self.memory_config_key]
