"""Parsing the rendered Dockerfiles, which the builder executes itself.

`docker build` copies and hashes each byte of a stage five times, and the bytes of its layers depend on the
daemon's version and storage driver. The same instructions, run on volumes and loaded as tar files, do neither.
"""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Template
from typing import Any

from torchkiln.errors import InputError

_COPIES = ("COPY context /context", "COPY --from=stage /out/ /")


@dataclass
class Instructions:
    start: str | None = None
    """The last FROM; None for `scratch`."""
    seed: str | None = None
    """A tar file of the context that is the first layer."""
    command: list[str] | None = None
    volumes: list[str] = field(default_factory=list)
    """The volumes to mount while the stage runs."""
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


def read(dockerfile: str, arguments: Mapping[str, str]) -> Instructions:
    found = Instructions()
    for line in re.findall(r"^[A-Z].*", dockerfile.replace("\\\n", ""), re.MULTILINE):
        word, _, rest = line.partition(" ")
        match word:
            case "ARG":
                pass
            case "COPY" if line in _COPIES:
                pass
            case "FROM":
                image = Template(rest.split()[0]).substitute(arguments)
                found = Instructions(None if image == "scratch" else image)
            case "ADD" if rest.endswith(".tar /") and found.start is None:
                found.seed = rest.split()[0]
            case "RUN" if rest.startswith("[") and not found.command:
                found.command = json.loads(rest)
            case "VOLUME" if rest.startswith("[") and not found.command:
                found.volumes += json.loads(rest)
            case "ENTRYPOINT" | "CMD":
                found.settings[word.capitalize()] = json.loads(rest)
            case "WORKDIR" | "USER":
                found.settings["WorkingDir" if word == "WORKDIR" else "User"] = rest
            case "ENV" | "LABEL":
                pairs = (pair.replace("\\$", "$").partition("=")[::2] for pair in shlex.split(rest))
                (found.environment if word == "ENV" else found.labels).update(pairs)
            case _:
                raise InputError(
                    f"a template has an instruction that the builder does not support: {line}",
                    "do that work in the stage's script, under templates/scripts.",
                )
    return found
