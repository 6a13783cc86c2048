"""Turns the way a command ends into its message and exit status."""

import errno
import sys
from typing import NoReturn

import typer

from kiln.engine.stopping import Stopped
from kiln.errors import InputError, KilnError


def run_to_exit(app: typer.Typer, name: str) -> NoReturn:
    try:
        sys.exit(typer.main.get_command(app).main(prog_name=name, standalone_mode=False))
    except Stopped as stopped:
        _leave(str(stopped), stopped.exit_status)
    except Exception as error:
        known = _explain(error)
        if known is None:
            raise
        _leave(str(known), known.exit_status)


def _explain(error: Exception) -> KilnError | None:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = f"the disk is full: cannot write {error.filename or 'a file'}."
        return KilnError(cause, "free some space, or point --out at a larger disk.")
    # A mistake on the command line. Its class is click's or typer's own, by typer's version.
    if hasattr(error, "format_message"):
        return InputError(error.format_message(), "add --help to see what this command takes.")
    return None


def _leave(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
