"""kiln.md and torchkiln.md: every command and option."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import typer

from kiln.cli import kiln_app
from kiln.cli.options import COMMON_SETTINGS, row_of
from kiln.settings.declaration import DECLARATIONS, flag_of
from tools.reference.markup import code, codes, fenced, from_help, joined, table, wrapped
from torchkiln.cli import app as torchkiln_app
from torchkiln.cli.options import PassthroughCommand, help_row

_PREFORMATTED = "\b\n"  # Click's mark for a paragraph that must not be rewrapped


def kiln_blocks() -> dict[str, str]:
    return _blocks(kiln_app(), "kiln")


def torchkiln_blocks() -> dict[str, str]:
    return _blocks(torchkiln_app, "torchkiln")


def _blocks(app: typer.Typer, program: str) -> dict[str, str]:
    return {"commands": joined(*_sections(typer.main.get_command(app), program))}


def _sections(command: Any, path: str) -> Iterator[str]:
    subcommands = {f"{path} {name}": each for name, each in getattr(command, "commands", {}).items() if not each.hidden}
    summary, *details = _paragraphs(command)
    yield f"{'###' if path.count(' ') > 1 else '##'} {path}"
    yield from (summary, fenced(_usage(command, path), "text"), *details)
    if subcommands:
        rows = [
            (f"[{code(name)}](#{name.replace(' ', '-')})", _paragraphs(each)[0]) for name, each in subcommands.items()
        ]
        yield table(("Command", "Description"), rows)
    yield from _parameters(command, path)
    for name, each in subcommands.items():
        yield from _sections(each, name)


def _paragraphs(command: Any) -> list[str]:
    return [
        fenced(textwrap.dedent(text.removeprefix(_PREFORMATTED)), "text")
        if text.startswith(_PREFORMATTED)
        else wrapped(from_help(text))
        for text in inspect.cleandoc(command.help).split("\n\n")
    ]


def _usage(command: Any, path: str) -> str:
    words = [path, "[OPTIONS]"]
    for param in filter(_is_argument, command.params):
        name = row_of(param)[0]
        words.append(name if param.required or name.startswith("[") else f"[{name}]")
    if hasattr(command, "commands"):
        words.append("COMMAND")
    if isinstance(command, PassthroughCommand):
        words.append("[-- COMMAND...]")
    return " ".join(words)


def _parameters(command: Any, path: str) -> Iterator[str]:
    params = sorted((param for param in command.params if not param.hidden), key=lambda param: not _is_argument(param))
    settings = [param for param in params if param.rich_help_panel and param.name in DECLARATIONS]
    if len(settings) > len(COMMON_SETTINGS):
        params = [param for param in params if param not in settings]
        missing = [flag_of(name) for name in DECLARATIONS if name not in {param.name for param in settings}]
        exceptions = f" except {codes(missing)}" if missing else ""
        yield wrapped(f"Options: every [training setting](settings.md){exceptions}, and the following.")
    if params:
        as_in_help = help_row if path.startswith("torchkiln") else row_of
        yield table(("Argument or option", "Description"), [_row(param, *as_in_help(param)) for param in params])


def _row(param: Any, label: str, description: str) -> tuple[str, str]:
    notes = [from_help(description)]
    if param.required and not _is_argument(param) and "Required" not in description:
        notes.append("Required.")
    if param.multiple and "Repeat" not in description:
        notes.append("Repeatable.")
    if param.envvar and param.envvar not in description:
        notes.append(f"Variable: {code(param.envvar)}.")
    return code(label), " ".join(notes)


def _is_argument(param: Any) -> bool:
    return param.param_type_name == "argument"
