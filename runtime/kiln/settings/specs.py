"""What the settings and the data need to know of each --objective and --optimizer, without torch."""

from dataclasses import dataclass
from enum import Enum, auto

DEFAULT_TEXT_MODEL, DEFAULT_LANGUAGE_MODEL = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFICATION, REGRESSION, MULTI_LABEL = "classification", "regression", "multi-label"
CAUSAL_LM, SFT, DPO = "causal-lm", "sft", "dpo"


class Target(Enum):
    """What a sample gives the loss. It decides how the data is read, split and predicted for."""

    CLASS = auto()
    NUMBER = auto()
    LABEL_SET = auto()
    TEXT = auto()
    ANSWERS = auto()
    PREFERENCE = auto()


LABELED = (Target.CLASS, Target.NUMBER, Target.LABEL_SET)
CONVERSATIONS = (Target.ANSWERS, Target.PREFERENCE)
TOKENS = (Target.TEXT, *CONVERSATIONS)


@dataclass(frozen=True)
class ObjectiveSpec:
    title: str
    """As in "has no effect on …"."""
    target: Target
    text_model: str = DEFAULT_TEXT_MODEL
    """The default --model for text."""
    needs_lora: bool = False


OBJECTIVE_SPECS = {
    CLASSIFICATION: ObjectiveSpec("classification", Target.CLASS),
    REGRESSION: ObjectiveSpec("regression", Target.NUMBER),
    MULTI_LABEL: ObjectiveSpec("multi-label", Target.LABEL_SET),
    CAUSAL_LM: ObjectiveSpec("a language model", Target.TEXT, DEFAULT_LANGUAGE_MODEL),
    SFT: ObjectiveSpec("supervised fine-tuning", Target.ANSWERS, DEFAULT_CHAT_MODEL),
    # Its reference is the model with its adapter off.
    DPO: ObjectiveSpec("DPO", Target.PREFERENCE, DEFAULT_CHAT_MODEL, needs_lora=True),
}


def target_of(objective: str | None) -> Target | None:
    """None for a name that is no objective's."""
    return OBJECTIVE_SPECS[objective].target if objective in OBJECTIVE_SPECS else None


WITH_LABELS = tuple(name for name in OBJECTIVE_SPECS if target_of(name) in LABELED)
CHAT = tuple(name for name in OBJECTIVE_SPECS if target_of(name) in CONVERSATIONS)
LANGUAGE_MODELING = tuple(name for name in OBJECTIVE_SPECS if target_of(name) in TOKENS)


@dataclass(frozen=True)
class OptimizerDefaults:
    lr_factor: float
    """Its default learning rate, as a multiple of AdamW's."""
    weight_decay: float
    """Far lower where it is an L2 penalty, and not decoupled."""
    has_fused_kernel: bool = False
    takes_sharded_weights: bool = True


OPTIMIZERS = {
    "adamw": OptimizerDefaults(1, 0.05, has_fused_kernel=True),
    "adamw-8bit": OptimizerDefaults(1, 0.05, takes_sharded_weights=False),
    "adam": OptimizerDefaults(1, 0, has_fused_kernel=True),
    "sgd": OptimizerDefaults(10, 1e-4, has_fused_kernel=True),
    "rmsprop": OptimizerDefaults(0.5, 0),
    "adafactor": OptimizerDefaults(1, 0.05, takes_sharded_weights=False),
    "lamb": OptimizerDefaults(5, 0.05),
    "lion": OptimizerDefaults(0.2, 0.25),
}
