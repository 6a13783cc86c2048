"""Picks the default model for the kind of data, and refuses settings that would have no effect on it."""

from collections.abc import Callable
from dataclasses import replace

from kiln.errors import InputError
from kiln.settings.declaration import DECLARATIONS, Declaration, Job, Settings, flag_of
from kiln.settings.objectives import CLASSIFICATION, OBJECTIVE_SPECS, TOKENS

_JOBS = {
    "images": (Job.IMAGE_FOLDERS, "images in class folders"),
    "image table": (Job.IMAGE_TABLE, "images"),
    "text": (Job.TEXT, "text"),
    "own": (Job.OWN_TASK, "a task of your own"),
}


def applicable_to(kind: str, settings: Settings) -> Settings:
    job, what = _JOBS[kind]
    # Every settings.json has this objective, whatever was run.
    given = replace(settings, objective=None) if settings.objective == CLASSIFICATION else settings
    _require_effect(given, lambda declared: job in declared.applies_to, what)
    if spec := OBJECTIVE_SPECS.get(settings.objective or ""):
        if kind == "image table" and spec.target in TOKENS:
            raise InputError(f"--objective {settings.objective} is for text, and the data is images.", "drop it.")
        _require_effect(settings, lambda declared: spec.target in declared.targets, spec.title)
    if settings.quantize or (spec and spec.needs_lora):
        settings = replace(settings, lora=True)
    if not settings.lora:
        _require_effect(settings, lambda declared: not declared.needs_lora, "a run without --lora", "add --lora.")
    return with_text_model(settings) if kind == "text" else settings


def with_text_model(settings: Settings) -> Settings:
    return replace(settings, model=settings.model or OBJECTIVE_SPECS[settings.objective or CLASSIFICATION].text_model)


def _require_effect(
    settings: Settings, applies: Callable[[Declaration], bool], what: str, fix: str = "drop it."
) -> None:
    for name, declared in sorted(DECLARATIONS.items()):
        if not applies(declared) and getattr(settings, name) != (default := getattr(Settings, name)):
            raise InputError(f"{flag_of(f'no_{name}' if default is True else name)} has no effect on {what}.", fix)
