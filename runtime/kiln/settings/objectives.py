"""What the settings and the data need to know of each --objective. Its loss is in `kiln.tasks.objectives`."""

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
    return OBJECTIVE_SPECS[objective].target if objective else None


CHAT = tuple(name for name in OBJECTIVE_SPECS if target_of(name) in CONVERSATIONS)
LANGUAGE_MODELING = tuple(name for name in OBJECTIVE_SPECS if target_of(name) in TOKENS)
