"""Which trial is worth its time next. Calibration asks until there is none."""

from collections.abc import Iterator

from kiln.plan import compute, cuda_graphs, torch_compile
from kiln.plan.inputs import PlanInputs
from kiln.plan.measurements import Measurements, Variant
from kiln.settings import Settings
from kiln.system.machine.info import Machine

_MIN_STEPS = 200
"""A trial takes up to seven steps, so even three of them cost a run of this length a tenth at most."""
_MIN_SECONDS = 30


def next_trial(machine: Machine, settings: Settings, measurements: Measurements) -> Variant | None:
    wanted = _wanted(PlanInputs(machine, settings, measurements))
    return next((variant for variant in wanted if variant and not measurements.trial_of(variant)), None)


def _wanted(inputs: PlanInputs) -> Iterator[Variant | None]:
    settings = inputs.settings
    if settings.fsdp:  # such a model may not fit on one GPU
        return
    if not settings.deterministic and inputs.workload.steps >= _MIN_STEPS:
        baseline = compute.variant_by_rule(inputs)
        rivals = [compute.precision_rival(inputs), compute.layout_rival(inputs)]
        may_capture = inputs.gpu and settings.cuda_graphs is None and inputs.workload.is_capturable
        if any(rivals) or settings.compile is None or may_capture:
            yield baseline
        if (inputs.measurements.run_seconds(baseline) or 0) >= _MIN_SECONDS:
            yield from rivals
    # Graphs come first, since they may leave a run too short to compile. A failure must show before the first step.
    eager, compiled = compute.eager_variant(inputs), torch_compile.compiled_variant(inputs)
    if not torch_compile.is_asked_for(inputs):
        yield cuda_graphs.graphed(inputs, eager)
    if torch_compile.ruled_out(inputs) is None:
        yield compiled
    yield cuda_graphs.graphed(inputs, compiled if inputs.measurements.step_seconds(compiled) else eager)
