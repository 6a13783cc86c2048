"""The command that runs a job again."""

import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kiln.errors import InputError
from kiln.jobs.state import Job
from kiln.run_files import SETTINGS, STUDY
from kiln.rundir.folder import RunFolder

_KILN = [sys.executable, "-m", "kiln"]


@dataclass(frozen=True)
class Rerun:
    command: list[str]
    out: Path
    cwd: Path | None = None


def rerun_of(job: Job, *, fresh: bool) -> Rerun:
    """An unfinished job resumes in its folder. A finished one is left as it is, and starts over in a new folder."""
    if job.state == "running":
        raise InputError(f"{job.path} is running.", "wait for it, or stop it first.")
    folder = RunFolder(job.path.resolve())
    out = _beside(folder.path) if fresh or job.state == "done" else folder.path
    if job.kind == "study":
        study = folder.read(STUDY)
        cwd = Path(study["cwd"])
        return Rerun([*_KILN, "tune", *study["arguments"], f"--out={out}"], out, cwd if cwd.is_dir() else None)
    settings = folder.read(SETTINGS)
    if not settings:
        raise InputError(f"{job.path} exited before it stored its settings.", "run the train command again.")
    if not settings.get("model") and not settings.get("task"):
        raise InputError(f"{job.path} was made by kiln.fit, and has no task file.", "run that program again.")
    # With the old --sync URL, a new run would only download the old one.
    apart = ["--sync=off"] if out != folder.path else []
    return Rerun([*_KILN, "train", f"--config={folder.path / SETTINGS}", f"--out={out}", *apart], out)


def _beside(path: Path) -> Path:
    return next(free for number in count(2) if not (free := path.with_name(f"{path.name}-{number}")).exists())
