"""Tells whether all ranks see the same run folder."""

import secrets
import time

from kiln.observe.events import Warned
from kiln.rundir.folder import RunFolder
from kiln.trainer.strategy import Team

_SECONDS_TO_APPEAR = 5


def is_shared(folder: RunFolder, team: Team) -> bool:
    if team.size == 1:
        return True
    mark = folder.path / team.by_leader(lambda: f".mark-{secrets.token_hex(8)}")
    team.by_leader(mark.touch)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    # Listing the folder makes a network file system look again.
    while mark not in folder.path.glob(".mark-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = team.gather(mark.exists(), patient=True)
    if team.leads:
        for left in folder.path.glob(".mark-*"):
            left.unlink()
    return all(seen)


def not_shared_warning(folder: RunFolder) -> Warned:
    return Warned(
        cause=f"{folder.path} is not shared between the machines: only the first one's disk holds the checkpoints "
        "and the result, and the run starts over if that disk is lost.",
        fix="point --out at a folder that every machine mounts.",
    )
