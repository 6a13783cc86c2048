"""Powers the machine off, once the last run with --shutdown-when has finished."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.system.environment.platform_disks import find_platform
from kiln.utils.locks import lock_file, unlock_file

_AUTODL = "/usr/bin/shutdown"


def power_command(given: str | None) -> str:
    """Validates the command at the start, so that a bad one does not leave the machine billing all night."""
    fix = "set --shutdown-command to a command that powers this machine off, or remove --shutdown-when."
    if given:
        try:
            program = next(word for word in shlex.split(given) if "=" not in word)
        except (ValueError, StopIteration):
            raise InputError("--shutdown-command is not a shell command.", fix) from None
        is_plain = re.fullmatch(r"[\w./-]+", program)  # only the shell can interpret anything else
        if is_plain and subprocess.run(["sh", "-c", 'command -v "$0"', program], capture_output=True).returncode:
            raise InputError(f"--shutdown-command needs {program}, which was not found.", fix)
        return given
    if (site := find_platform()) and site.name == "AutoDL" and Path(_AUTODL).exists():
        return _AUTODL
    found = shutil.which("shutdown", path=os.pathsep.join([os.environ.get("PATH", ""), "/sbin", "/usr/sbin"]))
    if not found or os.getuid():
        raise InputError("only root can power off." if found else "no shutdown command was found.", fix)
    return f"{shlex.quote(found)} -h now"


class ShutdownLock:
    def __init__(self, command: str) -> None:
        self._command = command
        name = f".kiln-power-{os.getuid()}-{hashlib.sha256(os.fsencode(command)).hexdigest()[:12]}"
        folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # runs may differ in TMPDIR
        self._lock = os.open(Path(folder, name), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        with suppress(OSError):
            lock_file(self._lock, shared=True, wait=True)

    def release(self) -> None:
        os.close(self._lock)

    def is_last(self) -> bool:
        """Of two runs that finish together, exactly one is the last."""
        with suppress(OSError):
            unlock_file(self._lock)
            if not lock_file(self._lock):
                return False
            lock_file(self._lock, shared=True, wait=True)
        return True

    def power_off(self) -> None:
        os.sync()
        # Through a shell, which also runs a script that has no #! line.
        if status := subprocess.run(self._command, shell=True, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
            raise KilnError(
                f"the shutdown command exited with {status}, so the machine is still on.", "power it off yourself."
            )
