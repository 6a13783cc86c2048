"""--detach: continues in the background, and survives a closed terminal or SSH connection."""

import json
import os
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from kiln.errors import InputError
from kiln.run_files import LOG
from kiln.rundir.folder import unwritable
from kiln.rundir.liveness import is_alive
from kiln.signals import Stopped, shell_status

_SECONDS_TO_START = 30
_INITS = ("tini", "docker-init", "dumb-init", "catatonit", "podman-init")


def detach_into(folder: Path, *, sign: str, as_json: bool) -> Path:
    """Returns the log, only in the background. The foreground waits for the file `sign`, to show an early failure."""
    if is_alive(folder):
        raise InputError(f"another run is writing {folder}.", "wait for it, or give another --out.")
    name = shlex.quote(str(folder))
    words = f"watch it:  kiln runs logs --follow {name}\nstop it:   kiln runs stop {name}"
    return detach(folder / LOG, sign=folder / sign, words=words, as_json=as_json)


def detach(log: Path, *, sign: Path | None, words: str, as_json: bool = False) -> Path:
    """Call it before any thread is started."""
    if _is_the_container():
        fix = "remove --detach, and start the container with `docker run --detach`."
        raise InputError("--detach would stop this container, and the run with it.", fix)
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    except OSError as error:
        raise unwritable(error) from None
    offset, before = output.tell(), _stamp(sign)
    sys.stdout.flush()
    sys.stderr.flush()
    with output, Path(os.devnull).open("rb") as nothing:
        if not (pid := os.fork()):
            os.setsid()
            for number, file in enumerate((nothing, output, output)):
                os.dup2(file.fileno(), number)
            return log
    status = _status_at_start(pid, sign, before)
    if status is not None:
        sys.stderr.write(log.read_bytes()[offset:].decode(errors="replace"))
    if as_json and not status:
        print(json.dumps({"pid": pid, "out": str(log.parent), "log": str(log)}))
    elif status is None:
        print(f"running in the background as process {pid}; the log is {log}\n{words}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status or 0)  # skip cleanup: the background process owns whatever this one opened


def _status_at_start(pid: int, sign: Path | None, before: int | None) -> int | None:
    deadline = time.monotonic() + (_SECONDS_TO_START if sign else 1)
    with suppress(KeyboardInterrupt, Stopped):
        while time.monotonic() < deadline and _stamp(sign) == before:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return shell_status(os.waitstatus_to_exitcode(status))
            time.sleep(0.05)
    return None


def _stamp(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else None
    return None


def _is_the_container() -> bool:
    with suppress(psutil.Error):
        return os.getpid() == 1 or (os.getppid() == 1 and psutil.Process(1).name() in _INITS)
    return False
