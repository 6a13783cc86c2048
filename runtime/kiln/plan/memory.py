"""Rules for memory: the allocators, the micro-batch size, packing, and images that stay on the device."""

from dataclasses import dataclass

from kiln.plan.inputs import (
    NO_GPU,
    Choice,
    Measurements,
    MicroBatchConfig,
    PlanInputs,
    given,
    impossible,
    not_applicable,
)
from kiln.settings import Settings
from kiln.system.machine import EXPANDABLE_SEGMENTS, Machine

_MAX_FRACTION = 0.95
_MIN_FRACTION = 0.05
_CONTEXT_BYTES = 768 * 2**20
"""Room for CUDA's context and libraries, which allocate outside torch."""

_TOKENS_ON_A_CPU = 512
_FEWEST_TOKENS_ON_A_GPU = 4096
_WORK_ON_A_GPU = 6e12
"""Tokens × parameters that keep a GPU busy. Hopper and Blackwell in data centers take twice that."""

_BUDGETS = {"conservative": (0.5, 0.8), "aggressive": (0.7, 0.9)}
_AIM_BELOW = 0.03
_FIRST_SIZE = 2
"""Batch norm may refuse one sample."""
_WORTH_A_PROBE = 1.1
_MAX_PROBES = 12


def memory_fraction(inputs: PlanInputs) -> Choice[float | None]:
    gpu, asked = inputs.gpu, inputs.settings.memory_fraction
    if gpu is None:
        return Choice(None, NO_GPU, warn=asked is not None, applies=False)
    if asked:
        return given(asked)
    if not inputs.settings.deterministic and gpu.free_bytes < 0.9 * gpu.total_bytes:
        free = (gpu.free_bytes - _CONTEXT_BYTES) / gpu.total_bytes
        return Choice(
            max(_MIN_FRACTION, round(free, 2)), f"only {gpu.free_bytes / 2**30:.1f} GiB of GPU memory is free"
        )
    return Choice(_MAX_FRACTION, "leaves room for the CUDA context and libraries")


def allocator(inputs: PlanInputs) -> Choice[str]:
    if inputs.gpu is None:
        return Choice("default", NO_GPU, applies=False)
    if inputs.settings.allocator:
        return given(inputs.settings.allocator)
    if failure := inputs.machine.expandable_segments_failure:
        return Choice("default", f"expandable segments fail on this GPU ({failure})")
    return Choice(EXPANDABLE_SEGMENTS, "reduces memory fragmentation")


def keep_memory(inputs: PlanInputs) -> Choice[bool]:
    asked = inputs.settings.keep_memory
    if inputs.gpu:
        return not_applicable(asked, "only a run on the CPU uses it")
    if asked is None and inputs.settings.gradient_checkpointing:
        return Choice(False, "it would hold on to much of the memory that gradient checkpointing saves")
    return Choice(True, "each step reuses freed memory, which avoids page faults") if asked is None else given(asked)


def packing(inputs: PlanInputs) -> Choice[bool]:
    if not (facts := inputs.workload.packing):
        return Choice(False, "only a language model uses it", applies=False)
    logits = "; its logits cannot be computed in chunks" if facts.has_full_logits else ""
    if not inputs.settings.packing:
        return given(False)
    if facts.is_packed:
        how = "by FlashAttention" if facts.has_varlen else "by a mask" if inputs.gpu else "one at a time"
        return Choice(True, f"no padding, and attention within each sequence, {how}")
    if facts.joins_documents:
        return Choice(
            True, f"a text can attend to the one before it: {facts.obstacle or 'as when the run began'}{logits}"
        )
    return Choice(False, f"batches are padded: {facts.obstacle}{logits}")


def useful_micro_batch(inputs: PlanInputs) -> Choice[int] | None:
    """The size beyond which a packed micro-batch is no faster, if there is one."""
    facts = inputs.workload.packing
    if not facts or not facts.is_packed or inputs.settings.micro_batch_size:
        return None
    tokens = _TOKENS_ON_A_CPU
    if gpu := inputs.gpu:
        if inputs.machine.ranks > 1:  # with no CUDA graphs, each micro-batch costs its launches and collectives
            return None
        tokens = max(_FEWEST_TOKENS_ON_A_GPU, int(_WORK_ON_A_GPU / max(1, inputs.workload.parameters)))
        tokens *= 2 if gpu.capability[0] in (9, 10) else 1
    size, where = max(1, tokens // facts.longest_sample), "this GPU" if gpu else "a CPU"
    return Choice(size, f"up to {size * facts.longest_sample:,} tokens; on {where}, more would only take more memory")


@dataclass(frozen=True)
class _Search:
    size: int
    """The most samples that are known to fit; 0 if none is."""
    peak_bytes: float = 0
    next_size: int | None = None


def next_probe(machine: Machine, settings: Settings, measurements: Measurements) -> MicroBatchConfig | None:
    inputs = PlanInputs(machine, settings, measurements)
    if _is_settled(inputs) and not _wants_spare_memory(inputs):
        return None
    checkpointing = gradient_checkpointing(inputs).value
    size = _search(inputs, checkpointing).next_size
    return MicroBatchConfig(size, checkpointing) if size else None


def step_bytes(inputs: PlanInputs) -> float | None:
    """The peak of a step with the planned micro-batch, if it has been measured and is within the budget."""
    found = _search(inputs, gradient_checkpointing(inputs).value)
    return found.peak_bytes if found.size == micro_batch_size(inputs).value else None


def spare_bytes(inputs: PlanInputs) -> float | None:
    step = step_bytes(inputs)
    return None if step is None else _ceiling(inputs) - step


def _ceiling(inputs: PlanInputs) -> float:
    """The budget for the step and what is kept beside it. Lower on a CPU, where running out kills the process."""
    low, high = _BUDGETS[inputs.settings.memory]
    return (high if inputs.gpu else low) * _capacity(inputs)


def _is_settled(inputs: PlanInputs) -> bool:
    return bool(inputs.settings.micro_batch_size or inputs.measurements.earlier_micro_batch)


def _wants_spare_memory(inputs: PlanInputs) -> bool:
    may_capture = inputs.gpu and inputs.settings.cuda_graphs is None and inputs.workload.is_capturable
    return bool(may_capture or _images_to_keep(inputs))


def _images_to_keep(inputs: PlanInputs) -> int:
    is_open = inputs.settings.data_on_device is None and not inputs.measurements.data_on_device_failure
    return inputs.workload.image_bytes if is_open and inputs.workload.epochs > 1 else 0


def gradient_checkpointing(inputs: PlanInputs) -> Choice[bool]:
    asked, earlier = inputs.settings.gradient_checkpointing, inputs.measurements.earlier_micro_batch
    if asked is not None:
        return given(asked)
    if earlier:
        return Choice(earlier.checkpointing, "as before the run was resumed")
    plain = _search(inputs, checkpointing=False)
    if not plain.size and not plain.next_size and not _is_settled(inputs):
        return Choice(True, "without it, one sample does not fit in the memory budget")
    return Choice(False, "recomputing activations would slow each step")


def micro_batch_size(inputs: PlanInputs) -> Choice[int]:
    asked, batch, known = inputs.settings.micro_batch_size, inputs.workload.batch_size, inputs.measurements
    if known.earlier_micro_batch and known.earlier_micro_batch.samples < min(batch, asked or batch):
        return Choice(known.earlier_micro_batch.samples, "as before the run was resumed")
    if asked and asked <= batch:
        return given(asked)
    found = _search(inputs, gradient_checkpointing(inputs).value)
    is_unmeasured, useful = not known.probes or _is_settled(inputs), useful_micro_batch(inputs)
    if useful and useful.value < batch and (is_unmeasured or found.size == useful.value):
        return useful
    if is_unmeasured:
        return Choice(batch, "the whole batch, with no gradient accumulation")
    if not found.size:
        return Choice(1, "even one sample is over the memory budget")
    if found.size == batch:
        return Choice(batch, "the whole batch fits in the memory budget, so no gradient accumulation")
    low, high = _BUDGETS[inputs.settings.memory]
    used = f"{found.peak_bytes / _capacity(inputs):.0%} of {'GPU memory' if inputs.gpu else 'RAM'}"
    budget = f"{low * 100:.0f}–{high:.0%}"
    facts = inputs.workload.packing
    what = f"{found.size * facts.longest_sample:,} tokens" if facts and facts.is_packed else "the longest samples"
    return Choice(found.size, f"{what} take {used} (budget {budget}); gradients are accumulated")


def _capacity(inputs: PlanInputs) -> float:
    """All of the GPU's memory, unless other processes or the user have set a lower limit."""
    gpu, fraction = inputs.gpu, memory_fraction(inputs).value or 1
    return gpu.total_bytes * (1 if fraction >= 0.95 else fraction) if gpu else inputs.machine.memory_bytes


def _search(inputs: PlanInputs, checkpointing: bool) -> _Search:
    earlier, capacity = inputs.measurements.earlier_micro_batch, _capacity(inputs)
    limits = (inputs.workload.batch_size, inputs.settings.micro_batch_size, earlier.samples if earlier else None)
    useful = useful_micro_batch(inputs)
    batch = min(filter(None, (*limits, useful.value if useful else None)))
    low, high = (fraction * capacity for fraction in _BUDGETS[inputs.settings.memory])
    probes = [probe for probe in inputs.measurements.probes if probe.micro_batch.checkpointing == checkpointing]
    peaks = {probe.micro_batch.samples: probe.peak_bytes for probe in probes if probe.peak_bytes is not None}
    fitting = sorted(size for size, peak in peaks.items() if peak <= high)
    too_many = min(
        (probe.micro_batch.samples for probe in probes if probe.micro_batch.samples not in fitting), default=batch + 1
    )
    if not fitting:
        return _Search(0, next_size=min(_FIRST_SIZE, too_many - 1) or None)
    size, peak = fitting[-1], peaks[fitting[-1]]
    # With one point, the line goes through zero and overstates.
    other = too_many if too_many in peaks else fitting[-2] if len(fitting) > 1 else 0
    each = max(1.0, (peak - peaks.get(other, 0)) / (size - other))
    whole = peak + each * (batch - size)
    if not inputs.gpu:
        # On a CPU, too large a probe would kill the process, and the estimate is exactly linear: extrapolate.
        images = _images_to_keep(inputs)
        if other or size == batch or (whole + images <= _ceiling(inputs) if images else whole <= high):
            most = min(too_many - 1, size + max(0, int((high - peak) / each)))
            if too_many > batch or too_many in peaks:
                return _Search(most, peak + each * (most - size))
        else:
            return _Search(size, peak, size + 1 if size + 1 < too_many else None)
    guess = min(batch, size + int((high - _AIM_BELOW * capacity - peak) / each))
    if guess >= too_many:
        guess = (size + too_many) // 2
    if peak < low or not other:
        guess = max(guess, size + 1)
    worth_it = size < guess < too_many and (peak < low or not other or guess == batch or guess > size * _WORTH_A_PROBE)
    return _Search(size, peak, guess if worth_it and len(probes) < _MAX_PROBES else None)


def data_on_device(inputs: PlanInputs) -> Choice[bool]:
    asked, needed = inputs.settings.data_on_device, inputs.workload.image_bytes
    if not needed:
        return not_applicable(asked, "only the built-in image task uses it")
    if asked is False:
        return given(False)
    if failure := inputs.measurements.data_on_device_failure:
        return impossible(asked, failure)
    taken = f"the decoded images need {_size(needed)} with their workspace"
    if asked:
        # Running out of RAM kills the process, whereas a GPU only raises an error.
        is_fatal = not inputs.gpu and needed > inputs.machine.memory_bytes / 2
        return impossible(asked, f"{taken}, which is over half of RAM") if is_fatal else given(True)
    if inputs.workload.epochs <= 1:
        return Choice(False, "each image is read only once")
    if (spare := spare_bytes(inputs)) is None:
        return Choice(False, "the step's peak memory has not been measured")
    if needed > spare:
        return Choice(False, f"{taken}, and the step leaves only {_size(max(0, spare))} of the memory budget")
    return Choice(True, f"{taken}, and fit in the memory budget")


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{-(-count // 2**20):.0f} MiB"
