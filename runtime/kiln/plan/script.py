"""The plan for a user's own script: the same rules, each held against the model as the script has left it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from kiln.plan import compute, data_loading
from kiln.plan.compute import CLEAR_GAIN
from kiln.plan.inputs import Choice, PlanInputs, Variant
from kiln.settings import Settings

TUNED = ("precision", "channels_last", "compile", "fused_optimizer", "workers", "pin_memory")
"""The settings that `--optimize` chooses. Each can be given alone too."""

UNTOUCHED = Variant("fp32", channels_last=False)

_FEW_SHAPES = 8
_STARVED = 0.1


def is_wanted(settings: Settings, name: str) -> bool:
    return settings.optimize or getattr(settings, name) is not None


def shapes_vary(shapes: int, batches: int) -> bool:
    """A few sizes, or sizes that keep coming back, repay cuDNN's search."""
    return shapes > _FEW_SHAPES and 4 * shapes > batches


@dataclass(frozen=True)
class ModelPlan:
    """For one of a script's models. `inputs` has the trials so far, and as its steps those taken so far."""

    inputs: PlanInputs
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """By setting, why it must be left alone."""

    def next_trial(self) -> Variant | None:
        return next((each for each in self._wanted() if not self.inputs.measurements.trial_of(each)), None)

    @property
    def variant(self) -> Variant:
        eager = self._eager()
        return self._best([eager, replace(eager, compile=True)]) if self._rule("compile").value else eager

    def choices(self) -> dict[str, Choice[object]]:
        return {name: self._choice(name) for name in TUNED[:3] if is_wanted(self.inputs.settings, name)}

    def _wanted(self) -> Iterator[Variant]:
        candidates = self._candidates()
        if len(candidates) > 1 or (is_wanted(self.inputs.settings, "compile") and "compile" not in self.obstacles):
            yield from candidates
        if self._rule("compile").value:
            yield replace(self._eager(), compile=True)

    def _candidates(self) -> list[Variant]:
        """A layout may pay only in half precision, so each pair is tried."""
        precisions = dict.fromkeys(["fp32", str(self._rule("precision").value)])
        layouts = dict.fromkeys([False, bool(self._rule("channels_last").value)])
        return [Variant(precision, layout) for precision in precisions for layout in layouts]

    def _eager(self) -> Variant:
        return self._best(self._candidates())

    def _best(self, variants: list[Variant]) -> Variant:
        """The first, unless another has agreed with it, and was asked for or is clearly faster."""
        best, settings = variants[0], self.inputs.settings
        for variant in variants[1:]:
            if self.inputs.measurements.step_seconds(variant) is None:
                continue
            more = self._granted(variant) - self._granted(best)
            gain = compute.gain_of(self.inputs, variant, over=best) or 0
            if more > 0 or (more == 0 and (settings.deterministic or gain > CLEAR_GAIN)):
                best = variant
        return best

    def _granted(self, variant: Variant) -> int:
        return sum(getattr(variant, name) == getattr(self.inputs.settings, name) for name in TUNED[:3])

    def _rule(self, name: str) -> Choice[object]:
        inputs, off = self.inputs, getattr(UNTOUCHED, name)
        if not is_wanted(inputs.settings, name):
            return Choice(off, "it was not asked for")
        if name in self.obstacles:
            return Choice(off, f"left alone: {self.obstacles[name]}")
        if name == "precision":
            choice = compute.precision_by_rule(inputs)
            if choice.value == "fp16":
                return Choice(off, "left alone: fp16 needs a gradient scaler in the script's own loop")
            return choice
        if name == "channels_last":
            return compute.channels_last_by_rule(inputs)
        eager = self._eager()
        settled = replace(inputs.settings, precision=eager.precision, channels_last=eager.channels_last)
        refusal = compute.why_no_compile(replace(inputs, settings=replace(settled, cuda_graphs=False)))
        return refusal or Choice(True, "as you asked" if inputs.settings.compile else "the run has been long enough")

    def _choice(self, name: str) -> Choice[object]:
        rule, kept, off = self._rule(name), self.variant, getattr(UNTOUCHED, name)
        if rule.value == off:
            # A script's length is not known, so it is taken to last as long again as it has.
            waits = name == "compile" and rule.reason.startswith("compiling ")
            return Choice(off, "not yet: it is tried once the run has been long enough to repay it") if waits else rule
        base = kept if name == "compile" else replace(kept, compile=False)
        with_it, without = replace(base, **{name: rule.value}), replace(base, **{name: off})  # type: ignore[arg-type]
        if (trial := self.inputs.measurements.trial_of(with_it)) and trial.failure:
            return Choice(off, f"left alone: {trial.failure}")
        gain = compute.gain_of(self.inputs, with_it, over=without)
        measured = f"measured {gain:.2f}× the speed without it" if gain else "it agrees with the untouched model"
        if getattr(kept, name) == off:
            return Choice(off, measured)
        return Choice(rule.value, f"{rule.reason}; {measured}")


def script_workers(inputs: PlanInputs, *, waiting: float, is_random: bool) -> Choice[int]:
    """For a loader that has none. `waiting` is the fraction of the time that the script spends in it."""
    if inputs.settings.workers is None:
        if is_random:
            return Choice(0, "left alone: workers would draw other random transforms; --workers N accepts that")
        if waiting < _STARVED:
            return Choice(0, f"loading takes only {waiting:.0%} of the time")
        if inputs.machine.cpus < 2:
            return Choice(0, "there is no CPU to spare")
    return data_loading.workers(inputs)
