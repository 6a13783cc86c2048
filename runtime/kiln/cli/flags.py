"""Gives a command one flag for each setting."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import typer

from kiln.cli.help import COMMON_SETTINGS, HelpAll
from kiln.settings import Settings, flag_of
from kiln.settings.declaration import DECLARATIONS, names_of
from kiln.settings.resolve import as_text
from kiln.settings.value_types import BOOLEAN, SOURCES

Command = Callable[..., None]


def with_setting_flags(
    names: Collection[str] = DECLARATIONS, helps: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """The command's `**flags` get text or a boolean, or None for a flag that was not given. `helps` rewords some."""

    def decorate(command: Command) -> Command:
        own = [item for item in inspect.signature(command).parameters.values() if item.kind is not item.VAR_KEYWORD]
        help_all = [_keyword("help_all", HelpAll)] if len(names) > len(COMMON_SETTINGS) else []
        parameters = [*own, *help_all, *(_parameter(name, (helps or {}).get(name)) for name in names)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(flags: Mapping[str, object]) -> dict[str, str]:
    return {name: as_text(value) for name, value in flags.items() if value not in (None, (), [])}


def _parameter(name: str, help: str | None) -> inspect.Parameter:
    declared, default = DECLARATIONS[name], getattr(Settings(), name)
    shared: dict[str, Any] = {"rich_help_panel": declared.group, "show_default": False, "help": help or declared.help}
    if declared.kind is BOOLEAN:
        shared["help"] += " Default: on." if default else ""
        flags = [f"{flag_of(spelling)}/{flag_of('no_' + spelling)}" for spelling in names_of(name)]
        return _keyword(name, Annotated[bool | None, typer.Option(*flags, **shared)])
    shared["help"] += "" if default is None else f" Default: {default}."
    metavar = declared.kind.metavar
    if words := [word for word in metavar.replace("[:N]", "").split("|") if word.isidentifier() and word.islower()]:
        shared["autocompletion"] = lambda: words
    shared["metavar"] = metavar.removeprefix("auto|") if metavar in ("auto|N", "auto|X") else metavar
    option = typer.Option(*map(flag_of, names_of(name)), **shared)
    if declared.kind is SOURCES:
        return _keyword(name, Annotated[list[str] | None, option])
    return _keyword(name, Annotated[str | None, option])


def _keyword(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
