"""Whether torch.compile saves more time than it takes."""

from dataclasses import replace

from kiln.plan import cuda_graphs
from kiln.plan.choice import Choice, given, impossible
from kiln.plan.compute import CLEAR_GAIN, eager_variant, gain_of
from kiln.plan.inputs import AMPERE, NO_COMPILING, PlanInputs, capability_of
from kiln.plan.measurements import Variant

# The fraction of a run's time that compiling is assumed to save, until a trial has measured it.
_GPU_SAVING, _CPU_SAVING = 0.25, 0.03
# Assumed compile time (fixed, per layer), until it is measured. The CPU's figures are from benchmarks/compiling.py.
_GPU_SECONDS, _CPU_SECONDS = (10, 0.4), (30, 1.2)
_LONG_RUN_SECONDS = 2 * 3600
# What an H100 needs for a parameter in a sharded step: its 8 bytes over NVLink, and 4 to 6 FLOPs for each token.
_SECONDS_TO_EXCHANGE, _SECONDS_PER_TOKEN = 8 / 400e9, 5 / 500e12


def is_asked_for(inputs: PlanInputs) -> bool | None:
    settings = inputs.settings
    return True if settings.compile is None and settings.compile_mode == "max-autotune" else settings.compile


def compiled_variant(inputs: PlanInputs) -> Variant:
    return replace(eager_variant(inputs), compile=True)


def ruled_out(inputs: PlanInputs) -> Choice[bool] | None:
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
    seconds = inputs.measurements.run_seconds(cuda_graphs.fastest(inputs, eager_variant(inputs)))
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
    if refusal := ruled_out(inputs):
        return refusal
    trial = inputs.measurements.trial_of(compiled_variant(inputs))
    if trial and trial.failure:
        return Choice(False, f"compiling failed, so the model runs in eager mode: {trial.failure}", warn=True)
    if is_asked_for(inputs):
        return given(True)
    if inputs.settings.fsdp:
        return Choice(True, "the run is long enough to gain from compiling its repeated block")
    compiled, eager = (cuda_graphs.fastest(inputs, each(inputs)) for each in (compiled_variant, eager_variant))
    gain = gain_of(inputs, compiled, over=eager)
    if trial is None or gain is None:
        return Choice(False, "it has not been measured")
    took = f", and compiled in {_duration(trial.compile_seconds)}" if trial.compile_seconds else ""
    return Choice(gain > CLEAR_GAIN, f"measured {gain:.2f}× the speed of eager mode{took}")


def compile_mode(inputs: PlanInputs) -> Choice[str]:
    asked = inputs.settings.compile_mode
    if refusal := ruled_out(inputs):
        return Choice("default", NO_COMPILING, warn=asked == "max-autotune" and not refusal.warn)
    if asked:
        return given(asked)
    seconds = inputs.measurements.run_seconds(cuda_graphs.fastest(inputs, compiled_variant(inputs))) or 0
    if inputs.gpu and seconds > _LONG_RUN_SECONDS:
        return Choice("default", f"the run takes about {_duration(seconds)}, so --compile-mode max-autotune may help")
    return Choice("default", "max-autotune takes longer to compile, and suits runs of hours")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
