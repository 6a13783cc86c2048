"""The layout of --help: each option with its metavar, and without typer's type names."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_UNLISTED_SPELLINGS = ("--flavour",)


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(row_of(param)[0] for param in self.params if param.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_params(self.get_params(ctx), formatter)


class Group(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_params(self.get_params(ctx), formatter)
        self.format_commands(ctx, formatter)


def row_of(param: Any) -> tuple[str, str]:
    """A parameter as it is typed, and its description."""
    if param.param_type_name == "argument":
        return param.metavar, param.help
    flags = ", ".join(sorted((flag for flag in param.opts if flag not in _UNLISTED_SPELLINGS), key=len))
    sentences = [param.help]
    if param.is_flag:
        typed = " / ".join([flags, *param.secondary_opts])
    else:
        typed = f"{flags} {param.metavar}"
        if param.required:
            sentences.append("Required.")
        elif param.default is not None:
            sentences.append(f"Default: {param.default}.")
    if param.envvar:
        sentences.append(f"Environment variable: {param.envvar}.")
    return typed, " ".join(sentences)


def _write_params(params: list[Any], formatter: Any) -> None:
    for kind, section in (("argument", "Arguments"), ("option", "Options")):
        if rows := [row_of(param) for param in params if param.param_type_name == kind and not param.hidden]:
            with formatter.section(section):
                formatter.write_dl(rows)
