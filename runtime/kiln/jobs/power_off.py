"""Powers the machine off, once no other run that is to do so is still at work."""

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
    """Refused now, and not after the night's bill."""
    fix = "give --shutdown-command what powers this machine off, or drop --shutdown-when."
    if given:
        try:
            program = next(word for word in shlex.split(given) if "=" not in word)
        except (ValueError, StopIteration):
            raise InputError("--shutdown-command is not a shell command.", fix) from None
        is_plain = re.fullmatch(r"[\w./-]+", program)  # the shell alone can tell what the rest means
        if is_plain and subprocess.run(["sh", "-c", 'command -v "$0"', program], capture_output=True).returncode:
            raise InputError(f"--shutdown-command needs {program}, which is not here.", fix)
        return given
    if (site := find_platform()) and site.name == "AutoDL" and Path(_AUTODL).exists():
        return _AUTODL
    found = shutil.which("shutdown", path=os.pathsep.join([os.environ.get("PATH", ""), "/sbin", "/usr/sbin"]))
    if not found or os.getuid():
        raise InputError("only root can power off." if found else "there is no shutdown command here.", fix)
    return f"{shlex.quote(found)} -h now"


class ShutdownLock:
    def __init__(self, command: str) -> None:
        self._command = command
        name = f".kiln-power-{os.getuid()}-{hashlib.sha256(os.fsencode(command)).hexdigest()[:12]}"
        folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # runs may differ in TMPDIR
        self._lock = os.open(Path(folder, name), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        with suppress(OSError):
            lock_file(self._lock, shared=True, wait=True)

    def let_go(self) -> None:
        os.close(self._lock)

    def is_the_last(self) -> bool:
        """Of two that end together, one is."""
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
