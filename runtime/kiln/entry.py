"""The image's entry point: prepares the environment, runs the start check, and execs the command."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from kiln.errors import Finding, KilnError
from kiln.system.checks import warn_about_machine
from kiln.system.environment import prepare

# The exit statuses that a shell would give.
CANNOT_RUN = 126
NOT_FOUND = 127


def main() -> None:
    command = sys.argv[1:]
    try:
        prepare()
        _add_user_scripts()
        if command and shutil.which(command[0]) and not _checks_for_itself(command):
            warn_about_machine()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except KilnError as error:
        print(Finding("start", "warning", error.cause, error.fix), file=sys.stderr)
    except Exception as error:
        # Whatever went wrong, the user must still get a shell to debug it.
        cause = f"the start check could not run: {type(error).__name__}: {error}."
        print(Finding("start", "warning", cause, "set KILN_SKIP_CHECK=1 to turn it off."), file=sys.stderr)
    _require_program(command)
    _exec(command)


def _add_user_scripts() -> None:
    """Adds pip's user scripts to PATH. Last, since a mounted home may hold another Python's."""
    folder = str(Path(os.environ.get("PYTHONUSERBASE") or Path(os.environ.get("HOME", "/"), ".local"), "bin"))
    if folder not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])


def _require_program(command: list[str]) -> None:
    fix = "put a program after the image's name, such as `train` or `bash`."
    if not command:
        _fail("no command was given.", fix, NOT_FOUND)
    if not shutil.which(command[0], mode=os.F_OK) and not ("/" in command[0] and os.path.lexists(command[0])):
        _fail(f"command not found: {command[0]!r}.", fix, NOT_FOUND)


def _checks_for_itself(command: list[str]) -> bool:
    """These commands run the check themselves: they know the device, and can fail where this could only warn."""
    program = Path(command[0]).name
    return program == "train" or (program == "kiln" and command[1:2] in (["train"], ["check"], ["predict"]))


def _exec(command: list[str]) -> NoReturn:
    # Python ignores these two, and an ignored signal stays ignored across exec: `yes | head` would complain.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        fix = "check that it is executable and starts with a valid #! line, or put `python` or `bash` before it."
        _fail(f"cannot run {command[0]!r}: {error.strerror}.", fix, CANNOT_RUN)


def _fail(cause: str, fix: str, status: int) -> NoReturn:
    print(KilnError(cause, fix), file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
