"""Turns a command's result or exception into a message and an exit status."""

import atexit
import errno
import os
import sys
import threading
import traceback
from typing import Any, NoReturn

import typer

from kiln.errors import InputError, KilnError, MemoryRanOut, PeerLost, print_stderr
from kiln.launch.outcome import Ending, Outcome, is_supervised, leave_note
from kiln.settings.equivalents import equivalent_of
from kiln.trainer.stop_signals import Stopped
from kiln.utils.signals import drop_lost_output

_SECONDS_TO_EXIT = 2


def run_to_exit(app: typer.Typer, name: str) -> NoReturn:
    try:
        status = typer.main.get_command(app).main(prog_name=name, standalone_mode=False) or 0
    except Stopped as stopped:
        _exit_soon(stopped.exit_status)
        leave(Outcome(Ending.STOPPED, stopped.exit_status, str(stopped)))
    except Exception as error:
        known = _explain(error)
        if known is None:
            leave(Outcome(Ending.FAILED, cause=traceback.format_exc().rstrip()))
        leave(Outcome(_ending_of(known), known.exit_status, known.cause, known.fix))
    leave(Outcome(Ending.FAILED if status else Ending.DONE, status))


def leave(outcome: Outcome) -> NoReturn:
    drop_lost_output()
    if is_supervised():
        sys.stdout.flush()
        sys.stderr.flush()
        leave_note(outcome)
        os._exit(0)  # any other status would make torchrun kill the ranks that are still writing their outcomes
    if outcome.cause:
        print_stderr(outcome)
    sys.exit(outcome.status)


def _exit_soon(status: int) -> None:
    """All is saved by now, but Python would wait for the libraries' threads to finish downloading or compiling."""
    exiting, joined = threading.Event(), threading.Event()

    def watch() -> None:
        if exiting.wait() and not joined.wait(_SECONDS_TO_EXIT):
            os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
    # Unlike atexit's, this hook runs before the threads are joined. A task's own exit handlers keep their time.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
    atexit.register(joined.set)


def _ending_of(error: KilnError) -> Ending:
    if isinstance(error, MemoryRanOut):
        return Ending.OUT_OF_MEMORY
    return Ending.LOST_PEER if isinstance(error, PeerLost) else Ending.FAILED


def _explain(error: Exception) -> KilnError | None:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = f"the disk is full: cannot write {error.filename or 'a file'}."
        return KilnError(cause, "free some space, or point --out and --cache at a larger disk.")
    # A usage error. Its class comes from click or from typer, depending on typer's version.
    if hasattr(error, "format_message"):
        option = getattr(error, "option_name", "")
        if hasattr(error, "possibilities") and _takes_settings(error) and (advice := equivalent_of(option)):
            return InputError(f"there is no option {option}.", advice)
        return InputError(error.format_message(), "add --help to see this command's options.")
    return None


def _takes_settings(error: Any) -> bool:
    return error.ctx is not None and error.ctx.command.name in ("train", "tune", "bench")
