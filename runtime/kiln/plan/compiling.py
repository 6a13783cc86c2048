"""Whether torch.compile pays."""

from dataclasses import replace

from kiln.plan.choice import Choice, given, impossible
from kiln.plan.maths import CLEAR_GAIN, eager_variant, gain_of
from kiln.plan.measurements import Variant
from kiln.plan.situation import AMPERE, Situation, capability_of

# Compiling takes about a minute. These assume that it saves a quarter of the time on a card, and little on a CPU.
_GPU_BREAK_EVEN_SECONDS = 240
_CPU_BREAK_EVEN_SECONDS = 1800


def compiled_variant(situation: Situation) -> Variant:
    return replace(eager_variant(situation), compile=True)


def ruled_out(situation: Situation) -> Choice[bool] | None:
    """The choice not to compile, where that is clear without trying."""
    gpu, asked = situation.gpu, situation.settings.compile
    if asked is False:
        return given(False)
    if gpu and gpu.capability < AMPERE:
        return impossible(asked, f"Triton does not support {capability_of(gpu)}")
    if not situation.machine.has_compiler:
        return impossible(asked, "it needs a C++ compiler and Python's headers")
    if asked:
        return None
    if situation.settings.shard:
        return Choice(False, "a sharded model takes no trial steps")
    if situation.settings.deterministic:
        return Choice(False, "only a clock can tell whether it pays, which --deterministic forbids")
    seconds = situation.measurements.run_seconds(eager_variant(situation))
    if seconds is None:
        return Choice(False, "the run has too few steps for compiling to pay")
    if seconds < (_GPU_BREAK_EVEN_SECONDS if gpu else _CPU_BREAK_EVEN_SECONDS):
        about = f"{max(seconds, 1):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        return Choice(False, f"the run ends in about {about}, before compiling would pay")
    return None


def compile_choice(situation: Situation) -> Choice[bool]:
    if refusal := ruled_out(situation):
        return refusal
    trial = situation.measurements.trial_of(compiled_variant(situation))
    if trial and trial.failure:
        return Choice(False, f"compiling failed, so the model runs eagerly: {trial.failure}", warn=True)
    if situation.settings.compile:
        return given(True)
    gain = gain_of(situation, compiled_variant(situation), over=eager_variant(situation))
    if gain is None:
        return Choice(False, "it has not been measured")
    return Choice(gain > CLEAR_GAIN, f"measured {gain:.2f}× the speed of eager")
