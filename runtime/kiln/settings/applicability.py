"""Picks the default model for the kind of data, and refuses settings that would have no effect on it."""

from dataclasses import replace

from kiln.errors import InputError
from kiln.settings.declaration import (
    CAUSAL_LM,
    CLASSIFICATION,
    DECLARATIONS,
    DEFAULT_LANGUAGE_MODEL,
    DEFAULT_TEXT_MODEL,
    IMAGES,
    REGRESSION,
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
    REGRESSION: ("regression", _FOR_CLASSES),
    CAUSAL_LM: ("a language model", ["pair_column", *_FOR_CLASSES]),
}


def applicable_to(kind: str, settings: Settings) -> Settings:
    _require_effect(kind, settings)
    if kind == "image table" and settings.objective == CAUSAL_LM:
        raise InputError(f"--objective {CAUSAL_LM} is for text, and the data is images.", "drop it.")
    if settings.objective in _WITHOUT_EFFECT:
        _require_effect(settings.objective, settings)
    return with_text_model(settings) if kind == "text" else settings


def with_text_model(settings: Settings) -> Settings:
    default = DEFAULT_LANGUAGE_MODEL if settings.objective == CAUSAL_LM else DEFAULT_TEXT_MODEL
    return replace(settings, model=settings.model or default)


def _require_effect(kind: str, settings: Settings) -> None:
    what, names = _WITHOUT_EFFECT[kind]
    for name in sorted(names):
        is_stored_default = name == "objective" and settings.objective == CLASSIFICATION  # as in any settings.json
        if (
            name not in _SPEED_OPTIONS
            and getattr(settings, name) != getattr(Settings(), name)
            and not is_stored_default
        ):
            raise InputError(f"{flag_of(name)} has no effect on {what}.", "drop it.")
