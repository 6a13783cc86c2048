"""Merges the sources of settings: a flag beats a variable, which beats the file."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.run_files import FORMAT
from kiln.settings.address import Address
from kiln.settings.applicability import applicable_to
from kiln.settings.config_file import read_config
from kiln.settings.declaration import DECLARATIONS, Settings, flag_of, variable_of
from kiln.settings.value_types import BOOLEAN
from kiln.system.machine.allocator import ALLOCATOR_VARIABLES

"""The version of the run folder. Its settings.json carries it, and is a valid --config."""

# `--no-pretrained` is also the key `no_pretrained` and the variable KILN_NO_PRETRAINED.
_NEGATIONS = {f"no_{name}": name for name, declared in DECLARATIONS.items() if declared.kind is BOOLEAN}
_KEYS = [*DECLARATIONS, *_NEGATIONS]


def resolve_settings(flags: Mapping[str, str], environ: Mapping[str, str], config: Path | None = None) -> Settings:
    settings = Settings(**values_given(flags, environ, config))
    if settings.val and not settings.data:
        raise InputError("--val is given without --data.", "add --data FOLDER, or drop --val to train on digits.")
    if settings.sync and isinstance(settings.data, Address) and f"{settings.sync}/".startswith(f"{settings.data}/"):
        raise InputError("--sync lies within --data, and would become part of it.", "give --sync another address.")
    return applicable_to("own", settings) if settings.task else settings


def values_given(flags: Mapping[str, str], environ: Mapping[str, str], config: Path | None) -> dict[str, Any]:
    values = _from_torch_variables(environ)
    values |= _from_file(config) if config else {}
    values |= _from_variables(environ)
    return values | dict(_parse(name, text, flag_of(name)) for name, text in flags.items())


def settings_from_keywords(keywords: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    for key in keywords:
        _require_known(key, repr(key))
    return resolve_settings({key: str(value) for key, value in keywords.items() if value is not None}, environ)


def as_variables(flags: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a child needs no flags."""
    overruled = {variable_of(key) for key, name in _NEGATIONS.items() if name in flags}
    kept = {variable: text for variable, text in environ.items() if variable not in overruled}
    return kept | {variable_of(name): text for name, text in flags.items()}


def given_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    defaults = Settings()
    return {name: value for name, value in values.items() if name in DECLARATIONS and value != getattr(defaults, name)}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if DECLARATIONS[name].kind is BOOLEAN:
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            words += [flag_of(name), ("on" if value else "off") if isinstance(value, bool) else str(value)]
    return words


def _require_known(key: str, source: str) -> None:
    if key not in _KEYS:
        near = difflib.get_close_matches(key, _KEYS, n=1)
        fix = f"did you mean {near[0]}?" if near else f"use these keys: {', '.join(DECLARATIONS)}."
        raise InputError(f"{source} is not a setting.", fix)


def _from_torch_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """What the user has told torch directly stands, as if it were a setting."""
    options = next(filter(None, map(environ.get, ALLOCATOR_VARIABLES)), None)
    return {"allocator": options} if options else {}


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    # Other KILN_* names are not errors: Kubernetes makes some for any service that is called kiln.
    given = {key: text for key in _KEYS if (text := environ.get(variable_of(key)))}
    return dict(_parse(key, text, variable_of(key)) for key, text in given.items())


def _from_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, text in read_config(path).items():
        key = written.strip().lstrip("-").replace("-", "_").lower()
        if key == "format":
            if text != str(FORMAT):
                raise InputError(f"{path} has format {text}, and this version reads {FORMAT}.", "use a newer image.")
            continue
        _require_known(key, f"{written!r} in {path}")
        name, value = _parse(key, text, f"{written} in {path}")
        if name in values:
            raise InputError(f"{path} sets {name} twice.", "keep one of the two keys.")
        values[name] = value
    return values


def _parse(key: str, text: str, source: str) -> tuple[str, Any]:
    name = _NEGATIONS.get(key, key)
    kind = DECLARATIONS[name].kind
    try:
        value = kind.parse(text.strip())
    except ValueError:
        shown = "what was given" if kind.is_secret or re.search("://.*[@?]", text) else repr(text)
        raise InputError(f"{source} cannot be {shown}.", f"give {kind.expected}.") from None
    return name, (not value if key in _NEGATIONS else value)
