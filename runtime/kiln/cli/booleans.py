"""Accepts on/off settings as Transformers' scripts take them: `--lora True`, and `--compile` with no value."""

from typing import Any

from kiln.settings.declaration import DECLARATIONS
from kiln.settings.value_types import BOOLEAN, SWITCH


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
