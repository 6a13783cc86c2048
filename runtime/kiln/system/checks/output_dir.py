"""Can the run's folder be written?"""

import errno
import os
import tempfile
from pathlib import Path

from kiln.system.checks.finding import Finding
from kiln.system.environment.scratch import nearest_existing

CHECK = "output"


def check_output(out: Path) -> Finding:
    """Really writes, since permission bits say nothing of a full disk or a quota. Leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(out), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return Finding(CHECK, "error", f"cannot write the output folder {out}: {error.strerror}.", _fix(error))
    return Finding(CHECK, "ok", f"the output folder {out} can be written.")


def _fix(error: OSError) -> str:
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        return "free some space there, or give --out a folder on another disk."
    if error.errno in {errno.EACCES, errno.EPERM, errno.EROFS}:
        return f'give --out a folder that user {os.getuid()} may write, or mount one: -v "$PWD:/workspace".'
    return "give --out a folder, or a new name inside one."
