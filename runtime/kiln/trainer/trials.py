"""Trial steps that show whether a fast path is right and faster, and leave the weights as they were."""

import math
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kiln.data.batch import Batch, random_state_kept
from kiln.data.loader import read_batch
from kiln.data.sampler import BatchIndexes
from kiln.data.vision.augment import MOST_SHRINKING, WORKSPACE_BYTES, longest_crop
from kiln.data.vision.dataset import ImageSource, image_sources
from kiln.errors import CudaGraphsFailed
from kiln.observe.events import Noted, Stream
from kiln.plan import Measurements, Trial, Variant, make_plan, next_trial
from kiln.settings import Settings
from kiln.system.machine import Machine
from kiln.tasks import Task
from kiln.tasks.models.layers import first_line
from kiln.tasks.task import source_of
from kiln.trainer.device import Device, is_from_cuda, is_out_of_memory
from kiln.trainer.engine import Engine
from kiln.trainer.schedule import max_grad_norm_of

_MIN_STEPS, _MAX_STEPS = 2, 6
_ENOUGH_SECONDS = 2
_LR = 1e-6

# Learning rates. Only one step updates, since kernel noise grows over several. It is exact in float32, as in a graph.
_RATES = (0.0, 0.0, 2.0**-13, 0.0)
_VALUES_PER_TENSOR = 4096

_READ_BACK_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READ_BACK_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_MAX_CONSTANTS_COMPARED = 1024
_Recording = list[tuple[str, list[object]]]

_MAX_PIXEL_DIFFERENCE = 1
"""They are equal unless torch changes its filter."""

NOISE_FACTOR = 3
_RECORDED_STEPS = 2


@contextmanager
def preserve_state(model: nn.Module, device: Device) -> Iterator[None]:
    with state_kept(model, device.target):
        try:
            yield
        finally:
            model.zero_grad()


@contextmanager
def state_kept(model: nn.Module, target: torch.device, *, frozen: bool = False) -> Iterator[None]:
    """Trials use the model itself: a copy would double the GPU memory, and would need compiling again."""
    saved = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors(model, frozen).items()}
    try:
        with random_state_kept(), torch.random.fork_rng(devices=[] if target.type == "cpu" else [target]):
            yield
    finally:
        for name, tensor in _tensors(model, frozen).items():
            tensor.data.copy_(saved[name])  # through data, so that a graph which a script still holds stays valid


def _tensors(model: nn.Module, frozen: bool) -> dict[str, Tensor]:
    weights = {name: weight for name, weight in model.named_parameters() if frozen or weight.requires_grad}
    return weights | dict(model.named_buffers())


def step_seconds(engine: Engine, batch: Batch) -> float:
    """The engine must be warmed up."""
    return median_seconds(lambda: timed_step(engine, batch))


def median_seconds(timed: Callable[[], float]) -> float:
    seconds = [timed() for _ in range(_MIN_STEPS)]
    while len(seconds) < _MAX_STEPS and sum(seconds) < _ENOUGH_SECONDS:
        seconds.append(timed())
    return statistics.median(seconds)


def timed_step(engine: Engine, batch: Batch) -> float:
    start = time.perf_counter()
    engine.step(batch, _LR)
    engine.device.synchronize()
    return time.perf_counter() - start


@dataclass(frozen=True)
class Difference:
    """Both are relative: to the largest loss, and to how far the steps moved the weights."""

    loss: float
    weights: float

    def is_within(self, limit: "Difference") -> bool:
        return self.loss <= limit.loss and self.weights <= limit.weights

    def __str__(self) -> str:
        return f"the loss differs by {self.loss:.2g}, and the weights' change by {self.weights:.2g}"


@dataclass(frozen=True)
class StepResults:
    losses: Tensor
    weight_changes: Tensor
    buffer_changes: Tensor

    def against(self, reference: "StepResults") -> Difference:
        changes = [(self.weight_changes, reference.weight_changes), (self.buffer_changes, reference.buffer_changes)]
        return Difference(
            _ratio((self.losses - reference.losses).abs().max(), reference.losses.abs().max()),
            max(relative_error(own, theirs) for own, theirs in changes),
        )


def outcome_of(engine: Engine, batch: Batch) -> StepResults:
    """Leaves the model changed."""
    before = _sampled(engine.model)
    losses = [trial_step(engine, batch, number) for number in range(len(_RATES))]
    weights, buffers = (now - then for now, then in zip(_sampled(engine.model), before, strict=True))
    return StepResults(torch.stack(losses).double().cpu(), weights, buffers)


def trial_step(engine: Engine, batch: Batch, number: int) -> Tensor:
    """Trial steps share the batch's shapes, and differ in sample order, sample weights, divisor and seed."""
    engine.device.seed(number)
    weights = torch.linspace(1, 2 + number, len(batch))
    tensors = {name: tensor.roll(number, 0) for name, tensor in batch.tensors.items()}
    varied = replace(
        batch, tensors=tensors, weights=weights, total_weight=float(weights.sum()), is_real=None, has_weight=None
    )
    return engine.step(varied, _RATES[number])


def _sampled(model: nn.Module) -> tuple[Tensor, ...]:
    trained = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    return tuple(
        torch.cat([torch.zeros(1), *(some_of(tensor).cpu() for tensor in tensors)]).double()
        for tensors in (trained, statistics)
    )


def some_of(tensor: Tensor) -> Tensor:
    """A mask's infinities never change, and would make every difference NaN."""
    return tensor.flatten()[:: 1 + tensor.numel() // _VALUES_PER_TENSOR].nan_to_num(math.nan, 0, 0)


def relative_error(own: Tensor, reference: Tensor) -> float:
    return _ratio((own - reference).norm(), reference.norm())


def _ratio(error: Tensor, size: Tensor) -> float:
    """Infinite for a NaN, which no comparison would catch."""
    ratio = float(error / size) if error else 0.0
    return math.inf if math.isnan(ratio) else ratio


class StepRecorder:
    """Takes the place of a capture: each step that would be replayed is run, and recorded."""

    def __init__(self, device: torch.device) -> None:
        self.graphs: list[list[_Recording]] = []
        """For each graph, a recording of each step that would have replayed it."""
        self.recording: _Recording = []
        self._device = device
        self._faults: list[str] = []
        self._seeds: dict[int, Tensor] = {}

    def warm_up(self, step: Callable[[], None]) -> None:
        step()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        recordings: list[_Recording] = []
        self.graphs.append(recordings)

        def record() -> None:
            self.recording = []
            recordings.append(self.recording)
            before = _host_random_state()
            with _Methods(self._faults.append), _Operators(self._note, self._faults.append, self._device):
                step()
            if _host_random_state() != before:
                self._faults.append("the step draws random numbers in Python or numpy")

        return record

    def obstacle(self) -> str | None:
        """Why a replay would be wrong. It takes two recorded steps, which differ in all that can differ."""
        if self._faults:
            return self._faults[0]
        compared = (zip_longest(first, later) for first, *others in self.graphs for later in others)
        for one, other in chain.from_iterable(compared):
            if not one or not other or one[0] != other[0]:
                return "the step runs different operators from batch to batch"
            if one != other:
                return f"a Python value that is given to {one[0]} changes from step to step"
        return None

    def _note(self, operator: Any, arguments: list[Any], result: Any) -> None:
        name, tensors = str(operator), [each for each in (*arguments, *tree_leaves(result)) if torch.is_tensor(each)]
        is_plain_index = name == "aten.index.Tensor" and all(each.dtype != torch.bool for each in tensors[1:-1])
        if _READ_BACK_TAGS & set(operator.tags) and not is_plain_index:
            self._faults.append(f"the step reads a value back from the device, in {name}")
        # An empty tensor holds nothing that a replay could miss. Up to torch 2.10 at least, checkpoint() makes one.
        on_host = [each for each in tensors if each.device.type != self._device.type and each.numel()]
        if "_attention" in name:  # its dropout seed is on the host, except in a capture
            self._seeds |= {each.data_ptr(): each for each in on_host}
        on_host = [each for each in on_host if each.data_ptr() not in self._seeds]
        is_constant = name == "aten.lift_fresh.default"
        if self._device.type != "cpu" and (
            any(each.ndim for each in on_host) or (is_constant and result.device.type != "cpu")
        ):
            self._faults.append(f"the step uses a CPU tensor, in {name}")
        # A graph keeps the value of a Python number, and of a tensor that is made from one.
        fixed = [each for each in (tensors if is_constant else on_host) if each.numel() <= _MAX_CONSTANTS_COMPARED]
        described = [(each.shape, each.dtype) if torch.is_tensor(each) else repr(each) for each in arguments]
        self.recording.append((name, [*described, *(repr(Tensor.tolist(each)) for each in fixed)]))


class _Operators(TorchDispatchMode):
    def __init__(
        self, note: Callable[[Any, list[Any], Any], None], fault: Callable[[str], None], device: torch.device
    ) -> None:
        super().__init__()
        self._note, self._fault, self._is_cuda = note, fault, device.type == "cuda"
        if self._is_cuda:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # its first use warns that it is a prototype
                torch.cuda.set_sync_debug_mode(torch.cuda.get_sync_debug_mode())

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Some kernels wait for the device within, and only on some GPUs. No tag says so."""
        if not self._is_cuda:
            return func(*args, **kwargs)
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
        finally:
            torch.cuda.set_sync_debug_mode(before)
        self._fault(f"the step waits for the GPU, in {func}")
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        if func.namespace != "profiler":
            with torch._C.DisableTorchFunction():
                self._note(func, tree_leaves((args, kwargs)), result)
        return result


class _Methods(TorchFunctionMode):
    """Catches the read-back methods, which dispatch no operator on a CPU."""

    def __init__(self, fault: Callable[[str], None]) -> None:
        super().__init__()
        self._fault = fault

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_BACK_METHODS:
            self._fault(f"the step reads a value back from the device, in {func.__name__}()")
        return func(*args, **kwargs or {})


def _host_random_state() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(np.asarray(keys)), position


def stored_bytes(source: ImageSource) -> int:
    shapes = source.stored_shapes()
    return 0 if shapes is None else 3 * int(shapes.prod(1).sum())


def image_bytes(task: Task) -> int:
    sources = image_sources(task.train_set, task.val_set)
    if not sources or not all(sizes := list(map(stored_bytes, sources))):
        return 0
    return sum(sizes) + WORKSPACE_BYTES * any(source.view.augment == "crop" for source in sources)


def too_large_to_crop(task: Task) -> str | None:
    for source in image_sources(task.train_set):
        if (shapes := source.stored_shapes()) is not None and longest_crop(shapes) > MOST_SHRINKING * source.view.size:
            return f"some crops are over {MOST_SHRINKING} times the image size, unless you drop --no-downscale"
    return None


def open_stores(task: Task, batch_indexes: BatchIndexes, device: Device) -> str | None:
    """Returns None, or why the images must stay on the host."""
    sources = image_sources(task.train_set, task.val_set)
    try:
        for source in sources:
            source.open_store(device.target)
        # The image at the largest offset in the store.
        levels = max_pixel_difference(
            task.train_set, batch_indexes[np.argmax(batch_indexes.indexes, keepdims=True)], device
        )
        failure = f"device and CPU crops differ by {levels} pixel levels" if levels > _MAX_PIXEL_DIFFERENCE else None
    except (RuntimeError, MemoryError) as error:
        failure = "the decoded images do not fit in memory" if is_out_of_memory(error) else first_line(error)
    if failure:
        close_stores(task)
        device.release_cache()
    return failure


def close_stores(task: Task) -> None:
    for source in image_sources(task.train_set, task.val_set):
        if source.store:
            source.store.free()
        source.store = None


def max_pixel_difference(source: ImageSource, batch_indexes: BatchIndexes, device: Device) -> int:
    batch = device.upload(read_batch(source, batch_indexes))
    pixels = (batch.store.gather(batch.tensors) if batch.store else batch.tensors)["pixels"]
    return int((pixels.cpu().to(torch.int16) - source.load_on_host(batch_indexes).tensors["pixels"]).abs().max())


SAME = Difference(loss=1e-4, weights=1e-3)
ROUNDING = Difference(loss=0.02, weights=0.4)
"""AdamW turns a tiny gradient's sign into a full step, so rounding shows. A wrong gradient gives 1 or more."""
_MAX_NOISE = Difference(loss=0.01, weights=0.2)
"""Beyond it, a wrong step could pass for a noisy one."""


@dataclass(frozen=True)
class TrialSteps:
    """What trial steps are made of."""

    task: Task
    model: nn.Module
    device: Device
    batch: Batch
    max_grad_norm: float = 0
    optimizer: str = "adamw"

    def engine(self, variant: Variant) -> Engine:
        return Engine(
            self.task,
            self.model,
            self.device,
            variant,
            lr=1,
            max_grad_norm=self.max_grad_norm,
            optimizer=self.optimizer,
        )


@dataclass(frozen=True, kw_only=True)
class GraphResult:
    failure: str | None
    difference: Difference | None = None
    step_seconds: float | None = None


def try_graph(steps: TrialSteps, variant: Variant) -> GraphResult:
    if obstacle := replay_obstacle(steps, variant):
        return GraphResult(failure=obstacle)
    reference = _eager(steps, variant)
    with preserve_state(steps.model, steps.device):
        engine = steps.engine(variant)
        difference = outcome_of(engine, steps.batch).against(reference)
        seconds = step_seconds(engine, steps.batch)
    assert engine.graph_step
    failure = engine.graph_step.failure
    del engine  # and its graph's memory
    if not failure and not difference.is_within(SAME):
        # Kernels with atomic adds vary from run to run. The weights show by how much; one loss cannot.
        noise = _eager(steps, variant).against(reference).weights
        allowed = replace(_MAX_NOISE, weights=min(_MAX_NOISE.weights, SAME.weights + NOISE_FACTOR * noise))
        failure = None if noise and difference.is_within(allowed) else f"against the eager step, {difference}"
    return GraphResult(failure=failure, difference=difference, step_seconds=seconds)


def replay_obstacle(steps: TrialSteps, variant: Variant) -> str | None:
    """Finds most causes of a wrong replay or a failed capture, with no capture."""
    with preserve_state(steps.model, steps.device):
        engine = steps.engine(replace(variant, compile=False))
        assert engine.graph_step
        engine.graph_step.capture = recorder = StepRecorder(steps.device.target)
        for number in range(1 + _RECORDED_STEPS):
            trial_step(engine, steps.batch, number)
    obstacle = engine.graph_step.failure or recorder.obstacle()
    if obstacle and not all(group.get("fused") for group in engine.optimizer.param_groups):
        return f"{obstacle}; an optimizer reads its learning rate back unless build_optimizer passes it fused=fused"
    return obstacle


def _eager(steps: TrialSteps, variant: Variant) -> StepResults:
    padded = replace(steps.batch, tensors=steps.task.pad_for_graph(steps.batch.tensors))  # dropout depends on shapes
    with preserve_state(steps.model, steps.device):
        engine = steps.engine(replace(variant, cuda_graphs=False))
        engine.few_shapes = True
        return outcome_of(engine, padded)


def calibrate(
    task: Task,
    model: nn.Module,
    batch_indexes: BatchIndexes,
    machine: Machine,
    settings: Settings,
    known: Measurements,
    stream: Stream,
    before_compiling: Callable[[], None] = lambda: None,
    while_capturing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Measurements:
    """Adds to what is `known`. Does nothing if no trial is worth its time."""
    if next_trial(machine, settings, known) is None:
        return known
    device = Device(make_plan(machine, settings, known))
    batch = _first_batch(task, batch_indexes, device)
    while variant := next_trial(machine, settings, known):
        device = Device(make_plan(machine, settings, known))
        steps = TrialSteps(task, model, device, batch, max_grad_norm_of(task, settings), settings.optimizer)
        if variant.cuda_graphs:
            with while_capturing():
                trial = _graph_trial(steps, variant)
        else:
            if variant.compile:
                before_compiling()
                stream.emit(Noted(message="compiling the model, which may take minutes; --compile off skips it"))
            with preserve_state(model, device):
                trial = _timed_trial(steps, variant)
        device.release_cache()
        known = replace(known, trials=(*known.trials, trial))
    return known


def _first_batch(task: Task, batch_indexes: BatchIndexes, device: Device) -> Batch:
    with closing(device.loader()) as loader:
        (batch,) = loader.batches(source_of(task, task.train_set), [batch_indexes])
    return replace(batch, total_weight=batch.total_weight or 1)  # a step with no weight would be skipped


def _timed_trial(steps: TrialSteps, variant: Variant) -> Trial:
    try:
        engine = steps.engine(variant)
        warm_up = [timed_step(engine, steps.batch) for _ in range(1 + variant.compile)]
        seconds = step_seconds(engine, steps.batch)
    except Exception as error:
        if not variant.compile:
            raise
        # If the fault is not the compiler's, the first eager step will show it.
        return Trial(variant=variant, failure=first_line(getattr(error, "inner_exception", error)))
    compiling = max(0, sum(warm_up) - len(warm_up) * seconds) if variant.compile else None
    return Trial(variant=variant, step_seconds=seconds, compile_seconds=compiling)


def _graph_trial(steps: TrialSteps, variant: Variant) -> Trial:
    try:
        result = try_graph(steps, variant)
    except Exception as error:
        # Restoring the weights may have failed too, and hidden the first error.
        if fatal := next((each for each in _error_chain(error) if isinstance(each, CudaGraphsFailed)), None):
            raise fatal from None
        if is_from_cuda(error):  # most CUDA errors persist until the process exits
            raise CudaGraphsFailed(first_line(error)) from None
        result = GraphResult(failure=first_line(error))
    return Trial(variant=variant, failure=result.failure, step_seconds=None if result.failure else result.step_seconds)


def _error_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
