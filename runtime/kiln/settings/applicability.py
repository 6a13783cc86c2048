"""Picks the default model for the kind of data, and refuses settings that would have no effect on it."""

from dataclasses import replace

from kiln.errors import InputError
from kiln.settings.declaration import DECLARATIONS, DEFAULT_TEXT_MODELS, IMAGES, TABLES, TEXT, Settings, flag_of


def _in_groups(*groups: str) -> list[str]:
    return [name for name, declared in DECLARATIONS.items() if declared.group in groups]


_SPEED_OPTIONS = ("downscale", "group_by_length", "first_token_only")
"""On by default. Turning one off is harmless for any kind of data."""
_WITHOUT_EFFECT = {
    "images": ("images", ["objective", *_in_groups(TABLES, TEXT)]),
    "text": ("text", _in_groups(IMAGES)),
    "own": (
        "a task of your own",
        [
            "data",
            "val",
            "model",
            "pretrained",
            "objective",
            *_in_groups(TABLES, TEXT, IMAGES),
        ],
    ),
}


def applicable_to(kind: str, settings: Settings) -> Settings:
    what, names = _WITHOUT_EFFECT[kind]
    for name in sorted(names):
        if name not in _SPEED_OPTIONS and getattr(settings, name) != getattr(Settings(), name):
            raise InputError(f"{flag_of(name)} has no effect on {what}.", "drop it.")
    if kind == "text" and not settings.model:
        return replace(settings, model=DEFAULT_TEXT_MODELS[settings.objective])
    return settings
