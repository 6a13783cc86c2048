"""The command that runs a job again."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kiln.errors import InputError
from kiln.jobs.state import Job
from kiln.run_files import COMMAND, SETTINGS, STUDY
from kiln.rundir.folder import RunFolder
from kiln.settings.resolve import as_flags

# `-m kiln` would import from the working directory, and a script would inherit PYTHONSAFEPATH.
_KILN = [sys.executable, "-c", "import sys; sys.path[:] = filter(None, sys.path); from kiln.cli import main; main()"]


@dataclass(frozen=True)
class Rerun:
    command: list[str]
    out: Path
    cwd: Path | None = None


def rerun_of(job: Job, *, fresh: bool, detach: bool = False) -> Rerun:
    """An unfinished job resumes in its folder. A finished one is left as it is, and starts over in a new folder."""
    if job.state == "running":
        raise InputError(f"{job.path} is running.", "wait for it, or stop it first.")
    folder = RunFolder(job.path.resolve())
    out = _beside(folder.path) if fresh or job.state == "done" else folder.path
    # With the old --sync URL, a new run would only download the old one.
    flags = [f"--out={out}", *["--sync=off"] * (out != folder.path), *["--detach"] * detach]
    if job.kind == "command":
        return _of_command(folder, out, flags)
    if job.kind == "study":
        study = folder.read(STUDY)
        cwd = Path(study["cwd"])
        return Rerun([*_KILN, "tune", *study["arguments"], *flags], out, cwd if cwd.is_dir() else None)
    settings = folder.read(SETTINGS)
    if not settings:
        raise InputError(f"{job.path} exited before it stored its settings.", "run the train command again.")
    if not settings.get("model") and not settings.get("task"):
        raise InputError(f"{job.path} was made by kiln.fit, and has no task file.", "run that program again.")
    return Rerun([*_KILN, "train", f"--config={folder.path / SETTINGS}", *flags], out)


def _of_command(folder: RunFolder, out: Path, flags: list[str]) -> Rerun:
    record = folder.read(COMMAND)
    words, cwd = record["command"], Path(record["cwd"])
    cwd = cwd if cwd.is_dir() else Path.cwd()
    if record["has_secrets"]:
        cause = f"the secrets in the command of {folder.path} were not stored: {shlex.join(words)}"
        raise InputError(
            cause, "run the train command again. A secret in an environment variable does not hinder this."
        )
    parts = (part for word in words for part in re.split(r"[=\s]", word) if part)
    if out != folder.path and any(Path(os.path.realpath(cwd / part)).is_relative_to(folder.path) for part in parts):
        cause = f"the command names {folder.path}, so in a new folder it would still write there."
        raise InputError(cause, "run the train command again, with another folder in both places.")
    own = [*as_flags(record["settings"]), *["--torchrun"] * record["torchrun"]]
    return Rerun([*_KILN, "train", *own, *flags, *words], out, cwd)


def _beside(path: Path) -> Path:
    return next(free for number in count(2) if not (free := path.with_name(f"{path.name}-{number}")).exists())
