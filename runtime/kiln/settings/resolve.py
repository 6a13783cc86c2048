"""Merges the sources of settings: a flag beats a variable, which beats the file."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.migrations import current_settings
from kiln.run_files import FORMAT
from kiln.settings.address import sources_in
from kiln.settings.applicability import applicable_to
from kiln.settings.config_file import read_config
from kiln.settings.declaration import DECLARATIONS, Settings, flag_of, names_of, variable_of
from kiln.settings.equivalents import equivalent_of
from kiln.settings.optimizers import OPTIMIZERS
from kiln.settings.spellings import KEYS, NEGATIONS, normalized
from kiln.settings.value_types import BOOLEAN, SOURCES
from kiln.system.machine.allocator import ALLOCATOR_VARIABLES


def resolve_settings(flags: Mapping[str, str], environ: Mapping[str, str], config: Path | None = None) -> Settings:
    values = values_given(flags, environ, config)
    settings = replace(_defaults_for(values), **values)
    for flag in ("--val", "--test", "--images"):
        if getattr(settings, flag[2:]) and not settings.data:
            raise InputError(f"{flag} is given without --data.", f"add --data PATH, or drop {flag}.")
    if settings.out and settings.out.parts[:1] == ("s3:",):
        raise InputError("--out is a folder on this machine, not a bucket.", "give the bucket's address to --sync.")
    if settings.sync and any(f"{settings.sync}/".startswith(f"{each.place}/") for each in sources_in(settings.data)):
        raise InputError("--sync lies within --data, and would become part of it.", "give --sync another address.")
    return applicable_to("own", settings) if settings.task else settings


def values_given(flags: Mapping[str, str], environ: Mapping[str, str], config: Path | None) -> dict[str, Any]:
    values = _from_torch_variables(environ)
    values |= _from_file(config) if config else {}
    values |= _from_variables(environ)
    return values | _parse_all((name, text, flag_of(name)) for name, text in flags.items())


def settings_from_keywords(keywords: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    for key in keywords:
        _require_known(key, repr(key))
    return resolve_settings({key: as_text(value) for key, value in keywords.items() if value is not None}, environ)


def as_text(value: object) -> str:
    """A flag that is repeated has a line for each value."""
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def as_variables(flags: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a child needs no flags."""
    overruled = {variable_of(key) for key, name in KEYS.items() if name in flags}
    kept = {variable: text for variable, text in environ.items() if variable not in overruled}
    return kept | {variable_of(name): text for name, text in flags.items()}


def given_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    defaults = _defaults_for(values)
    return {name: value for name, value in values.items() if name in DECLARATIONS and value != getattr(defaults, name)}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if DECLARATIONS[name].kind is BOOLEAN:
            words.append(flag_of(name if value else f"no_{name}"))
        elif DECLARATIONS[name].kind is SOURCES:
            words += [word for line in str(value).split("\n") for word in (flag_of(name), line)]
        else:
            words += [flag_of(name), ("on" if value else "off") if isinstance(value, bool) else str(value)]
    return words


def _defaults_for(values: Mapping[str, Any]) -> Settings:
    return Settings(
        weight_decay=OPTIMIZERS.get(values.get("optimizer", ""), OPTIMIZERS[Settings.optimizer]).weight_decay
    )


def _require_known(key: str, source: str) -> None:
    if key not in KEYS:
        near = difflib.get_close_matches(key, [each for name in DECLARATIONS for each in names_of(name)], n=1)
        fix = f"did you mean {near[0]}?" if near else f"use these keys: {', '.join(DECLARATIONS)}."
        raise InputError(f"{source} is not a setting.", equivalent_of(key) or fix)


def _from_torch_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """PYTORCH_ALLOC_CONF counts as --allocator."""
    options = next(filter(None, map(environ.get, ALLOCATOR_VARIABLES)), None)
    return {"allocator": options} if options else {}


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    # Other KILN_* names are not errors: Kubernetes makes some for any service that is called kiln.
    return _parse_all((key, text, variable_of(key)) for key in KEYS if (text := environ.get(variable_of(key))))


def _from_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    config = read_config(path)
    for written, text in (current_settings(config) if "format" in config else config).items():
        key = normalized(written)
        if key == "format":  # a run folder's settings.json is a valid --config
            if text != str(FORMAT):
                raise InputError(f"{path} has format {text}, and this version reads {FORMAT}.", "use a newer image.")
            continue
        _require_known(key, f"{written!r} in {path}")
        name, value = _parse(key, text, f"{written} in {path}")
        if name in values:
            raise InputError(f"{path} sets {name} twice.", "keep one of the two keys.")
        values[name] = value
    return values


def _parse_all(given: Iterable[tuple[str, str, str]]) -> dict[str, Any]:
    """Takes (key, text, source). Two spellings of a setting must agree, except that a negation wins."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, text, source in given:
        name, value = _parse(key, text, source)
        if values.get(name, value) != value and key not in NEGATIONS:
            raise InputError(f"{sources[name]} and {source} give one setting two values.", "keep one of the two.")
        values[name], sources[name] = value, source
    return values


def _parse(key: str, text: str, source: str) -> tuple[str, Any]:
    name = KEYS[key]
    kind = DECLARATIONS[name].kind
    try:
        value = kind.parse(text.strip())
    except ValueError:
        shown = "what was given" if kind.is_secret or re.search("://.*[@?]", text) else repr(text)
        raise InputError(f"{source} cannot be {shown}.", f"give {kind.expected}.") from None
    return name, (not value if key in NEGATIONS else value)
