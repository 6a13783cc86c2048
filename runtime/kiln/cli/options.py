"""What the commands share: a flag for each setting, and the layout of --help."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from kiln.settings import Settings, flag_of
from kiln.settings.declaration import DECLARATIONS, names_of
from kiln.settings.resolve import as_text
from kiln.settings.value_types import BOOLEAN, SOURCES, SWITCH
from kiln.version import __version__

COMMON_SETTINGS = (
    *("data", "val", "task", "model", "objective", "lora"),
    *("epochs", "max_steps", "batch_size", "lr", "patience", "micro_batch_size", "precision", "nproc_per_node"),
    *("out", "dry_run", "time_limit", "fresh", "tensorboard", "wandb"),
)
CONTEXT: dict[str, Any] = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 120,
    "token_normalize_func": lambda name: name.replace("_", "-"),  # Transformers spells it --batch_size
}
_SHOW_ALL = "kiln.help_all"

CommandFunction = Callable[..., None]


def with_usual_booleans(args: list[str], params: list[Any]) -> tuple[list[str], list[str]]:
    """The options up to the first other argument, and the rest, which may be a script's and is left as it is."""
    options = {flag: param for param in params for flag in param.opts}
    done, rest = [], list(args)
    while rest and rest[0].startswith("-") and rest[0] not in ("--", "-m"):
        done.append(rest.pop(0))
        if (param := options.get(done[-1].replace("_", "-"))) is None:
            continue
        kind = DECLARATIONS[param.name].kind if param.rich_help_panel else None
        following = rest[0].lower() if rest else "--"
        if kind is BOOLEAN and following in ("true", "false"):
            done[-1] = param.opts[0] if rest.pop(0).lower() == "true" else param.secondary_opts[0]
        elif kind is SWITCH and (following.startswith("--") or following == "-m"):
            done.append("on")
        elif rest and not param.is_flag:
            done.append(rest.pop(0))
    return done, rest


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        options, rest = with_usual_booleans(args, self.params)
        # The parser drops one `--`. A command that takes a script gets its own `--` or `-m` as an argument.
        is_marked = rest[:1] == ["-m"] or (rest[:1] == ["--"] and len(rest) > 1)
        marker = ["--"] if is_marked and not ctx.allow_interspersed_args else []
        return super().parse_args(ctx, [*options, *marker, *rest])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(row_of(param)[0] for param in self.params if param.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = self.get_params(ctx)
        is_short = any(param.name == "help_all" for param in params) and not ctx.meta.get(_SHOW_ALL)
        sections = defaultdict(list)
        for section, param in sections_of(params):
            if not is_short or param.name not in DECLARATIONS:
                sections[section].append(row_of(param))
        if is_short:
            common = [row_of(param) for name in COMMON_SETTINGS for param in params if param.name == name]
            sections = defaultdict(list, {"Common settings (--help-all lists the rest)": common} | sections)
        for section, rows in sections.items():
            with formatter.section(section):
                formatter.write_dl(rows)


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Wraps each command's first paragraph, which Click would cut off."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, (each.help or "").split("\n\n")[0]) for name, each in self.commands.items()])


def sections_of(params: list[Any]) -> list[tuple[str, Any]]:
    return [
        ("Arguments" if param.param_type_name == "argument" else param.rich_help_panel or "Options", param)
        for param in params
        if not param.hidden
    ]


def row_of(param: Any) -> tuple[str, str]:
    """A parameter as it is typed, and its description."""
    if param.param_type_name == "argument":
        return param.metavar or param.name.upper(), param.help or ""
    is_setting = param.rich_help_panel and param.name in DECLARATIONS
    flags = ", ".join(
        map(flag_of, names_of(param.name)) if is_setting else sorted(param.opts, key=lambda flag: flag[1] == "-")
    )
    if param.is_flag:
        is_on = param.default is True or "Default: on." in (param.help or "")
        return f"{flags} / {param.secondary_opts[0]}" if is_on else flags, param.help or ""
    default = "" if param.default is None or not param.show_default else f" Default: {param.default}."
    return f"{flags} {param.metavar or param.name.upper().rpartition('_')[2]}", f"{param.help or ''}{default}"


def _show_all(ctx: typer.Context, value: bool) -> None:
    if value and not ctx.resilient_parsing:
        ctx.meta[_SHOW_ALL] = True
        print(ctx.get_help())
        raise typer.Exit


def _show_version(ctx: typer.Context, value: bool) -> None:
    if value and not ctx.resilient_parsing:
        print(f"kiln {__version__}")
        raise typer.Exit


HelpAll = Annotated[
    bool | None, typer.Option("--help-all", callback=_show_all, is_eager=True, help="Show every setting and exit.")
]
ConfigFile = Annotated[
    Path | None, typer.Option(envvar="KILN_CONFIG", metavar="FILE", help="Settings in TOML, YAML or JSON.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Run in the background, so that closing SSH does not stop it.")]
Version = Annotated[
    bool | None, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
]


def new_app() -> typer.Typer:
    return typer.Typer(cls=Group, rich_markup_mode=None, context_settings=CONTEXT)


def with_setting_flags(
    names: Collection[str] = DECLARATIONS, helps: Mapping[str, str] | None = None
) -> Callable[[CommandFunction], CommandFunction]:
    """The command's `**flags` get text or a boolean, or None for a flag that was not given. `helps` rewords some."""

    def decorate(command: CommandFunction) -> CommandFunction:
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
