"""Which trial is worth its time next. Calibration asks until there is none."""

from collections.abc import Iterator

from kiln.machine.record import Machine
from kiln.plan import compiling, cuda_graphs, maths
from kiln.plan.measurements import Measurements, Variant
from kiln.plan.situation import Situation
from kiln.settings import Settings

_FEWEST_STEPS = 200
"""A trial takes up to seven steps, so even three of them cost a run of this length a tenth at most."""
_FEWEST_SECONDS = 30


def next_trial(machine: Machine, settings: Settings, measurements: Measurements) -> Variant | None:
    wanted = _wanted(Situation(machine, settings, measurements))
    return next((variant for variant in wanted if variant and not measurements.trial_of(variant)), None)


def _wanted(situation: Situation) -> Iterator[Variant | None]:
    settings = situation.settings
    if settings.shard:  # such a model may not fit on one card
        return
    if not settings.deterministic and situation.workload.steps >= _FEWEST_STEPS:
        baseline = maths.variant_by_rule(situation)
        rivals = [maths.precision_rival(situation), maths.layout_rival(situation)]
        may_capture = situation.gpu and settings.cuda_graphs is None and situation.workload.is_capturable
        if any(rivals) or settings.compile is None or may_capture:
            yield baseline
        if (situation.measurements.run_seconds(baseline) or 0) >= _FEWEST_SECONDS:
            yield from rivals
    # Graphs come first, since they may leave a run too short to compile. A failure must show before the first step.
    eager, compiled = maths.eager_variant(situation), compiling.compiled_variant(situation)
    if not compiling.is_asked_for(situation):
        yield cuda_graphs.graphed(situation, eager)
    if compiling.ruled_out(situation) is None:
        yield compiled
    yield cuda_graphs.graphed(situation, compiled if situation.measurements.step_seconds(compiled) else eager)
