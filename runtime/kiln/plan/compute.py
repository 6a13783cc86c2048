"""Rules for the device, the precision and the fast paths, and for which trial is worth its time next."""

from collections.abc import Iterator
from dataclasses import replace

from kiln.plan.inputs import (
    AMPERE,
    NO_GPU,
    Choice,
    Measurements,
    PlanInputs,
    Variant,
    capability_of,
    given,
    impossible,
    not_applicable,
)
from kiln.plan.memory import data_on_device, gradient_checkpointing, spare_bytes, step_bytes
from kiln.settings import Settings
from kiln.settings.specs import OPTIMIZERS
from kiln.system.machine import Machine

CLEAR_GAIN = 1.05
"""A smaller difference between two trials is noise."""

_POOL_SIZE = 1.3
"""Relative to what an eager step takes: graphs of many shapes leave gaps in the pool that they share."""

# The fraction of a run's time that compiling is assumed to save, until a trial has measured it.
_GPU_SAVING, _CPU_SAVING = 0.25, 0.03
# Assumed compile time (fixed, per layer), until it is measured. The CPU's figures are from benchmarks/compiling.py.
_GPU_SECONDS, _CPU_SECONDS = (10, 0.4), (30, 1.2)
_LONG_RUN_SECONDS = 2 * 3600
# What an H100 needs for a parameter in a sharded step: its 8 bytes over NVLink, and 4 to 6 FLOPs for each token.
_SECONDS_TO_EXCHANGE, _SECONDS_PER_TOKEN = 8 / 400e9, 5 / 500e12

_MIN_STEPS = 200
"""A trial takes up to seven steps, so even three of them cost a run of this length a tenth at most."""
_MIN_SECONDS = 30


def device(inputs: PlanInputs) -> Choice[str]:
    gpu, count = inputs.gpu, len(inputs.machine.gpus)
    if gpu is None:
        if inputs.settings.device == "cpu":
            return given("cpu")
        expected = inputs.machine.gpu_signs and inputs.machine.faults
        return Choice("cpu", "no GPU can be opened" if expected else "no GPU is visible")
    among = f", one of {count} GPUs" if count > 1 else ""
    return Choice(f"cuda:{inputs.gpu_index}", f"{gpu.name}, {gpu.total_bytes / 2**30:.0f} GiB{among}")


def precision_by_rule(inputs: PlanInputs) -> Choice[str]:
    gpu, asked = inputs.gpu, inputs.settings.precision
    has_bf16 = gpu.capability >= AMPERE if gpu else inputs.machine.cpu_has_bf16
    if asked == "bf16" and not has_bf16:
        return Choice(asked, "as you asked, but this hardware emulates bf16, which is slow", warn=True, is_auto=False)
    if asked:
        return given(asked)
    if gpu is None:
        return Choice("bf16", "the CPU has native bf16") if has_bf16 else Choice("fp32", "the CPU has no native bf16")
    if has_bf16:
        return Choice("bf16", f"{capability_of(gpu)} has native bf16")
    if gpu.capability >= (7, 0):
        return Choice("fp16", f"{capability_of(gpu)} has no native bf16; fp16 uses a gradient scaler")
    return Choice("fp32", f"{capability_of(gpu)} has no tensor cores")


def channels_last_by_rule(inputs: PlanInputs) -> Choice[bool]:
    gpu, asked = inputs.gpu, inputs.settings.channels_last
    if not inputs.workload.convolutional:
        return impossible(asked, "the model has no 2-D convolutions")
    if inputs.settings.fsdp:
        return impossible(asked, "--fsdp needs the contiguous memory format")
    if gpu is None and inputs.workload.has_narrow_strided_conv:
        return impossible(asked, "oneDNN corrupts memory on this model's strided 1×1 convolution")
    if asked is not None:
        return given(asked)
    if inputs.workload.needs_plain_layout:
        return Choice(False, "the model calls view(), which fails in channels-last; reshape() would work")
    if gpu is None:
        return Choice(True, "the native format of oneDNN's CPU convolutions")
    if precision_by_rule(inputs).value == "fp32" and not tf32(inputs).value:
        return Choice(False, "it helps only on tensor cores")
    return Choice(True, "the native format of tensor-core convolutions")


def variant_by_rule(inputs: PlanInputs) -> Variant:
    return Variant(precision_by_rule(inputs).value, channels_last_by_rule(inputs).value)


def precision_rival(inputs: PlanInputs) -> Variant | None:
    """The precision to time against the rule's. Only on a CPU, where bf16 can be slower than fp32."""
    ruled = variant_by_rule(inputs)
    if inputs.gpu or inputs.settings.precision or ruled.precision == "fp32":
        return None
    return replace(ruled, precision="fp32")


def precision(inputs: PlanInputs) -> Choice[str]:
    gain = gain_of(inputs, precision_rival(inputs), over=variant_by_rule(inputs))
    if gain is None:
        return precision_by_rule(inputs)
    if gain > CLEAR_GAIN:
        return Choice("fp32", f"measured {gain:.2f}× the speed of bf16")
    return Choice("bf16", f"measured {1 / gain:.2f}× the speed of fp32")


def layout_rival(inputs: PlanInputs) -> Variant | None:
    if inputs.settings.channels_last is not None or not channels_last_by_rule(inputs).value:
        return None
    return Variant(precision(inputs).value, channels_last=False)


def channels_last(inputs: PlanInputs) -> Choice[bool]:
    gain = gain_of(inputs, layout_rival(inputs), over=Variant(precision(inputs).value, channels_last=True))
    if gain is None:
        return channels_last_by_rule(inputs)
    if gain > CLEAR_GAIN:
        return Choice(False, f"the contiguous format measured {gain:.2f}× its speed")
    return Choice(True, f"measured {1 / gain:.2f}× the speed of the contiguous format")


def eager_variant(inputs: PlanInputs) -> Variant:
    return Variant(precision(inputs).value, channels_last(inputs).value)


def gain_of(inputs: PlanInputs, alternative: Variant | None, *, over: Variant) -> float | None:
    """How many times faster `alternative` measured, or None if it was not timed or timings must be ignored."""
    if alternative is None or inputs.settings.deterministic:
        return None
    theirs, ours = inputs.measurements.step_seconds(alternative), inputs.measurements.step_seconds(over)
    return ours / theirs if theirs and ours else None


def tf32(inputs: PlanInputs) -> Choice[bool]:
    gpu, asked = inputs.gpu, inputs.settings.tf32
    if gpu is None:
        return not_applicable(asked, NO_GPU)
    if gpu.capability < AMPERE:
        return impossible(asked, f"{capability_of(gpu)} has no TF32")
    return Choice(True, "fp32 matmuls and convolutions run on tensor cores") if asked is None else given(asked)


def cudnn_autotune(inputs: PlanInputs) -> Choice[bool]:
    asked = inputs.settings.cudnn_autotune
    if inputs.gpu is None:
        return not_applicable(asked, NO_GPU)
    if inputs.settings.deterministic:
        return impossible(asked, "it picks kernels by timing them, which --deterministic rules out")
    if asked is not None:
        return given(asked)
    if inputs.workload.convolutional:
        return Choice(True, "input shapes are fixed, so cuDNN can pick its fastest kernels")
    return Choice(False, "the model has no 2-D convolutions")


def fused_optimizer(inputs: PlanInputs) -> Choice[bool]:
    asked, name = inputs.settings.fused_optimizer, inputs.settings.optimizer
    if not OPTIMIZERS[name].has_fused_kernel:
        return impossible(asked, f"{name} has no fused kernel")
    if name == "sgd" and inputs.settings.fsdp:
        return impossible(asked, "SGD's fused kernel does not take sharded weights")
    return Choice(True, "one kernel updates all weights") if asked is None else given(asked)


def deterministic(inputs: PlanInputs) -> Choice[bool]:
    return (
        given(True) if inputs.settings.deterministic else Choice(False, "faster, nondeterministic kernels are allowed")
    )


def why_no_graphs(inputs: PlanInputs) -> Choice[bool] | None:
    """The choice not to capture, where that is clear without trying."""
    asked = inputs.settings.cuda_graphs
    if asked is False:
        return given(False)
    if not asked and inputs.gpu is None:
        return not_applicable(asked, NO_GPU)
    if failure := inputs.measurements.cuda_graphs_failure:
        return Choice(False, f"they failed before, so the step runs in eager mode: {failure}", warn=True)
    if obstacle := _obstacle(inputs):
        return impossible(asked, obstacle)
    if asked:
        return None
    if not inputs.workload.is_capturable:
        return Choice(False, "a replay skips the task's Python code; set capturable = True on the task to allow it")
    if inputs.settings.deterministic:
        return Choice(False, "choosing them needs timings, which --deterministic rules out")
    if inputs.measurements.step_seconds(eager_variant(inputs)) is None:
        return Choice(False, "the run has too few steps to be worth a trial")
    step, spare = step_bytes(inputs), spare_bytes(inputs)
    images = data_on_device(inputs).value * inputs.workload.image_bytes
    # The graphs' pool takes the place of the step's memory, unless a warm-up needs that beside it.
    copies = _POOL_SIZE - 1 if inputs.workload.warms_up_once else _POOL_SIZE
    if step is None or spare is None or copies * (step - inputs.workload.resident_bytes) > spare - images:
        return Choice(False, "the graphs keep memory of their own for activations and gradients, which does not fit")
    return None


def _obstacle(inputs: PlanInputs) -> str | None:
    optimizer = inputs.settings.optimizer
    obstacles = {
        "not supported yet with several ranks or --fsdp": inputs.machine.ranks > 1 or inputs.settings.fsdp,
        "not supported yet with fp16's gradient scaler": precision(inputs).value == "fp16",
        "not supported yet with gradient checkpointing": gradient_checkpointing(inputs).value,
        f"they need a fused optimizer, and {optimizer} has none": not OPTIMIZERS[optimizer].has_fused_kernel,
        "they need the fused optimizer": not fused_optimizer(inputs).value,
    }
    return next((reason for reason, applies in obstacles.items() if applies), inputs.workload.graph_obstacle)


def graphed(inputs: PlanInputs, variant: Variant) -> Variant | None:
    """The variant to try against `variant`, if there is one."""
    return None if why_no_graphs(inputs) else replace(variant, cuda_graphs=True)


def fastest(inputs: PlanInputs, variant: Variant) -> Variant:
    return replace(variant, cuda_graphs=cuda_graphs(inputs, variant).value)


def cuda_graphs(inputs: PlanInputs, variant: Variant) -> Choice[bool]:
    """`variant` has the other choices."""
    if refusal := why_no_graphs(inputs):
        return refusal
    asked, trial = inputs.settings.cuda_graphs, inputs.measurements.trial_of(replace(variant, cuda_graphs=True))
    if trial is None:
        return Choice(False, "they have not been tried")
    if trial.failure:
        return impossible(asked, f"the trial failed, so the step runs in eager mode: {trial.failure}")
    if asked and inputs.gpu is None:
        return Choice(True, "there is no GPU, so the step runs on static buffers and nothing is captured", warn=True)
    if asked:
        return given(True)
    gain = gain_of(inputs, trial.variant, over=variant) or 0
    # A draw is enough. The trial has no shorter batches, and no loader threads that compete with the launches.
    return Choice(gain > 1 / CLEAR_GAIN, f"measured {gain:.2f}× the speed without them, with the same loss and weights")


def is_asked_for(inputs: PlanInputs) -> bool | None:
    settings = inputs.settings
    return True if settings.compile is None and settings.compile_mode == "max-autotune" else settings.compile


def compiled_variant(inputs: PlanInputs) -> Variant:
    return replace(eager_variant(inputs), compile=True)


def why_no_compile(inputs: PlanInputs) -> Choice[bool] | None:
    """The choice not to compile, where that is clear without trying."""
    gpu, asked = inputs.gpu, is_asked_for(inputs)
    if asked is False:
        return given(False)
    if gpu and gpu.capability < AMPERE:
        return impossible(asked, f"Triton does not support {capability_of(gpu)}")
    if not inputs.machine.has_compiler:
        return impossible(asked, "it needs a C++ compiler and Python's headers")
    if asked:
        return None
    if inputs.settings.fsdp and not (gpu and inputs.workload.packing):
        return Choice(False, "no trial steps are run with --fsdp")
    if inputs.settings.deterministic:
        return Choice(False, "choosing it needs timings, which --deterministic rules out")
    seconds = inputs.measurements.run_seconds(fastest(inputs, eager_variant(inputs)))
    if inputs.settings.fsdp and (facts := (work := inputs.workload).packing):
        computing = work.batch_size * facts.mean_sample * _SECONDS_PER_TOKEN
        seconds = work.steps * work.parameters * max(_SECONDS_TO_EXCHANGE, computing)
    if seconds is None:
        return Choice(False, "the run has too few steps to be worth compiling")
    measured = inputs.measurements.compile_seconds
    to_start, per_layer = _GPU_SECONDS if gpu else _CPU_SECONDS
    cost = measured or to_start + per_layer * inputs.workload.compiled_layers
    if (saving := seconds * (_GPU_SAVING if gpu else _CPU_SAVING)) < cost:
        takes = f"took {_duration(cost)} here" if measured else f"would take about {_duration(cost)}"
        return Choice(False, f"compiling {takes}, to save about {_duration(saving)} of the run's {_duration(seconds)}")
    return None


def compile_choice(inputs: PlanInputs) -> Choice[bool]:
    if refusal := why_no_compile(inputs):
        return refusal
    trial = inputs.measurements.trial_of(compiled_variant(inputs))
    if trial and trial.failure:
        return Choice(False, f"compiling failed, so the model runs in eager mode: {trial.failure}", warn=True)
    if is_asked_for(inputs):
        return given(True)
    if inputs.settings.fsdp:
        return Choice(True, "the run is long enough to gain from compiling its repeated block")
    compiled, eager = (fastest(inputs, each(inputs)) for each in (compiled_variant, eager_variant))
    gain = gain_of(inputs, compiled, over=eager)
    if trial is None or gain is None:
        return Choice(False, "it has not been measured")
    took = f", and compiled in {_duration(trial.compile_seconds)}" if trial.compile_seconds else ""
    return Choice(gain > CLEAR_GAIN, f"measured {gain:.2f}× the speed of eager mode{took}")


def compile_mode(inputs: PlanInputs) -> Choice[str]:
    asked = inputs.settings.compile_mode
    if refusal := why_no_compile(inputs):
        warn = asked == "max-autotune" and not refusal.warn
        return Choice("default", "only torch.compile uses it", warn=warn, applies=False)
    if asked:
        return given(asked)
    seconds = inputs.measurements.run_seconds(fastest(inputs, compiled_variant(inputs))) or 0
    if inputs.gpu and seconds > _LONG_RUN_SECONDS:
        return Choice("default", f"the run takes about {_duration(seconds)}, so --compile-mode max-autotune may help")
    return Choice("default", "max-autotune takes longer to compile, and suits runs of hours")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def next_trial(machine: Machine, settings: Settings, measurements: Measurements) -> Variant | None:
    wanted = _wanted(PlanInputs(machine, settings, measurements))
    return next((variant for variant in wanted if variant and not measurements.trial_of(variant)), None)


def _wanted(inputs: PlanInputs) -> Iterator[Variant | None]:
    settings = inputs.settings
    if settings.fsdp:  # such a model may not fit on one GPU
        return
    if not settings.deterministic and inputs.workload.steps >= _MIN_STEPS:
        baseline = variant_by_rule(inputs)
        rivals = [precision_rival(inputs), layout_rival(inputs)]
        may_capture = inputs.gpu and settings.cuda_graphs is None and inputs.workload.is_capturable
        if any(rivals) or settings.compile is None or may_capture:
            yield baseline
        if (inputs.measurements.run_seconds(baseline) or 0) >= _MIN_SECONDS:
            yield from rivals
    # Graphs come first, since they may leave a run too short to compile. A failure must show before the first step.
    eager, compiled = eager_variant(inputs), compiled_variant(inputs)
    if not is_asked_for(inputs):
        yield graphed(inputs, eager)
    if why_no_compile(inputs) is None:
        yield compiled
    yield graphed(inputs, compiled if inputs.measurements.step_seconds(compiled) else eager)
