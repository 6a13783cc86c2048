"""Is the output folder writable?"""

import errno
import os
import tempfile
from pathlib import Path

from kiln.system.checks.finding import Finding
from kiln.system.environment.scratch import nearest_existing

CHECK = "output"


def check_output(out: Path) -> Finding:
    """Writes a temporary file, since permission bits do not reveal a full disk or a quota."""
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(out), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding(CHECK, "error", f"cannot write the output folder {out}: {error.strerror}.", _fix(error))
    return Finding(CHECK, "ok", f"the output folder {out} is writable.")


def _fix(error: OSError) -> str:
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        return "free some space there, or set --out to a folder on another disk."
    if error.errno in {errno.EACCES, errno.EPERM, errno.EROFS}:
        return f'set --out to a folder that user {os.getuid()} can write to, or mount one: -v "$PWD:/workspace".'
    return "set --out to a folder, or to a new name inside an existing folder."
