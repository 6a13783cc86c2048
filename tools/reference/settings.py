"""settings.md: every setting of a run, by group."""

from kiln.settings.declaration import DECLARATIONS, Settings, flag_of, names_of, variable_of
from kiln.settings.value_types import BOOLEAN
from tools.reference.markup import code, codes, from_help, joined, table


def blocks() -> dict[str, str]:
    groups = dict.fromkeys(declared.group for declared in DECLARATIONS.values())
    return {"settings": joined(*map(_section, groups))}


def _section(group: str) -> str:
    title, _, remark = group.removesuffix(")").partition(" (")
    rows = [_row(name) for name, declared in DECLARATIONS.items() if declared.group == group]
    return joined(
        f"## {title}",
        remark and f"{remark[0].upper()}{remark[1:]}.",
        table(("Flag", "Description", "Default", "Config key and variable"), rows),
    )


def _row(name: str) -> tuple[str, ...]:
    declared, (usual, *others) = DECLARATIONS[name], names_of(name)
    description, _, described_default = declared.help.partition(" Default: ")
    notes = [from_help(description)]
    placeholder = declared.kind.metavar.removeprefix("auto|")
    if "|" in placeholder and placeholder[0].islower():
        notes.append(f"Values: {codes(declared.kind.metavar.split('|'))}.")
        placeholder = "VALUE"
    if declared.kind is BOOLEAN and getattr(Settings(), name):
        notes.append(f"{code(flag_of('no_' + usual))} turns it off.")
    if others:
        notes.append(f"Also {codes(map(flag_of, others))}.")
    return (
        code(f"{flag_of(name)} {placeholder}".strip()),
        " ".join(notes),
        from_help(described_default.removesuffix(".")) or _default(name),
        f"{code(usual)}<br>{code(variable_of(name))}",
    )


def _default(name: str) -> str:
    default, kind = getattr(Settings(), name), DECLARATIONS[name].kind
    if kind is BOOLEAN:
        return "on" if default else "off"
    if default is None:
        return (
            code("auto")
            if kind.metavar.startswith("auto|") and name not in ("max_steps", "warmup_steps")
            else "not set"
        )
    return code(default)
