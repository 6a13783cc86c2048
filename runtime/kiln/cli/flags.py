"""Gives a command one flag for each setting."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import typer

from kiln.settings import Settings, flag_of
from kiln.settings.declaration import DECLARATIONS
from kiln.settings.value_types import BOOLEAN

_WIDEST_METAVAR = 11


Command = Callable[..., None]


def with_setting_flags(names: Iterable[str] = DECLARATIONS) -> Callable[[Command], Command]:
    """The command's `**flags` get text or a boolean, or None for a flag that was not given."""

    def decorate(command: Command) -> Command:
        own = [item for item in inspect.signature(command).parameters.values() if item.kind is not item.VAR_KEYWORD]
        parameters = [*own, *map(_parameter, names)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(flags: Mapping[str, str | bool | None]) -> dict[str, str]:
    return {name: str(value) for name, value in flags.items() if value is not None}


def _parameter(name: str) -> inspect.Parameter:
    declared, default = DECLARATIONS[name], getattr(Settings(), name)
    shared: dict[str, Any] = {"rich_help_panel": declared.group, "show_default": False, "help": declared.help}
    annotation: Any
    if declared.kind is BOOLEAN:
        annotation = Annotated[bool | None, typer.Option(f"{flag_of(name)}/{flag_of('no_' + name)}", **shared)]
    else:
        metavar = declared.kind.metavar
        if len(metavar) > _WIDEST_METAVAR:
            metavar, shared["help"] = "WORD", f"{metavar.replace('|', ', ')}. {declared.help}"
        shared["help"] += "" if default is None else f" Default: {default}."
        annotation = Annotated[str | None, typer.Option(flag_of(name), metavar=metavar, **shared)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
