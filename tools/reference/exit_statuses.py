"""exit-statuses.md: the statuses of both programs, from their error classes."""

from types import ModuleType

import kiln.errors
import torchkiln.errors
from kiln.entry import CANNOT_RUN, NOT_FOUND
from kiln.signals import Paused
from tools.reference.markup import table
from tools.reference.source import doc_of

_HEADER = ("Status", "Meaning")


def blocks() -> dict[str, str]:
    runtime = [
        *_of_errors(kiln.errors),
        (str(Paused().exit_status), "Paused at `--time-limit`, after saving a checkpoint. The same command resumes."),
        ("128 + n", "Stopped by signal n, after saving a checkpoint: 130 for Ctrl-C, and 143 for SIGTERM."),
    ]
    builder = [*_of_errors(torchkiln.errors), ("128 + n", "Stopped by signal n.")]
    entry_point = [
        (str(CANNOT_RUN), "The command exists, but cannot be run."),
        (str(NOT_FOUND), "No command was given, or it does not exist."),
    ]
    return {
        "runtime": table(_HEADER, runtime),
        "builder": table(_HEADER, builder),
        "entry-point": table(_HEADER, entry_point),
    }


def _of_errors(module: ModuleType) -> list[tuple[str, str]]:
    """Each class that sets a status gives its meaning in the first paragraph of its docstring."""
    errors = [each for each in vars(module).values() if isinstance(each, type) and "exit_status" in vars(each)]
    meanings = {vars(error)["exit_status"]: doc_of(error).split("\n\n")[0] for error in errors}
    return [(str(status), meaning) for status, meaning in sorted(({0: "Success."} | meanings).items())]
