"""Picks the default model for the kind of data, and refuses settings that would have no effect on it."""

from dataclasses import replace

from kiln.errors import InputError
from kiln.settings.declaration import (
    CAUSAL_LM,
    CHAT,
    CLASSIFICATION,
    DECLARATIONS,
    DEFAULT_CHAT_MODEL,
    DEFAULT_LANGUAGE_MODEL,
    DEFAULT_TEXT_MODEL,
    DPO,
    IMAGES,
    LANGUAGE_MODELING,
    MULTI_LABEL,
    REGRESSION,
    SFT,
    TABLES,
    TEXT,
    Settings,
    flag_of,
)


def _in_groups(*groups: str) -> list[str]:
    return [name for name, declared in DECLARATIONS.items() if declared.group in groups]


_SPEED_OPTIONS = ("downscale", "group_by_length", "first_token_only")
"""On by default. Turning one off is harmless for any kind of data."""
_FOR_CLASSES = ["label_smoothing", "class_weights"]
_FOR_LANGUAGE_MODELS = ["quantize", "chat_template", "dpo_beta", "merge"]
_WITHOUT_EFFECT = {
    "images": ("images in class folders", ["objective", *_in_groups(TABLES, TEXT)]),
    "image table": ("images", ["text_column", "pair_column", *_in_groups(TEXT)]),
    "text": ("text", ["images", "image_column", *_in_groups(IMAGES)]),
    "own": (
        "a task of your own",
        [
            *("data", "val", "test", "images", "model", "pretrained", "objective"),
            *_FOR_CLASSES,
            *_in_groups(TABLES, TEXT, IMAGES),
        ],
    ),
    CLASSIFICATION: ("classification", _FOR_LANGUAGE_MODELS),
    MULTI_LABEL: ("multi-label", _FOR_LANGUAGE_MODELS),
    REGRESSION: ("regression", [*_FOR_CLASSES, *_FOR_LANGUAGE_MODELS]),
    CAUSAL_LM: ("a language model", ["pair_column", "chat_template", "dpo_beta", *_FOR_CLASSES]),
    SFT: ("supervised fine-tuning", ["pair_column", "dpo_beta", *_FOR_CLASSES]),
    DPO: ("DPO", ["pair_column", "label_column", *_FOR_CLASSES]),
    "no LoRA": ("a run without --lora", ["lora_alpha", "lora_dropout", "lora_targets", "merge"]),
}


def applicable_to(kind: str, settings: Settings) -> Settings:
    _require_effect(kind, settings)
    if kind == "image table" and settings.objective in LANGUAGE_MODELING:
        raise InputError(f"--objective {settings.objective} is for text, and the data is images.", "drop it.")
    if settings.objective in _WITHOUT_EFFECT:
        _require_effect(settings.objective, settings)
    if settings.quantize or settings.objective == DPO:  # whose reference is the model with its adapter off
        settings = replace(settings, lora=True)
    if not settings.lora:
        _require_effect("no LoRA", settings)
    return with_text_model(settings) if kind == "text" else settings


def with_text_model(settings: Settings) -> Settings:
    defaults = {CAUSAL_LM: DEFAULT_LANGUAGE_MODEL} | dict.fromkeys(CHAT, DEFAULT_CHAT_MODEL)
    return replace(settings, model=settings.model or defaults.get(settings.objective or "", DEFAULT_TEXT_MODEL))


def _require_effect(kind: str, settings: Settings) -> None:
    what, names = _WITHOUT_EFFECT[kind]
    for name in sorted(names):
        is_stored_default = name == "objective" and settings.objective == CLASSIFICATION  # as in any settings.json
        if (
            name not in _SPEED_OPTIONS
            and getattr(settings, name) != getattr(Settings(), name)
            and not is_stored_default
        ):
            flag = "--no-merge" if name == "merge" else flag_of(name)
            raise InputError(f"{flag} has no effect on {what}.", "add --lora." if kind == "no LoRA" else "drop it.")
