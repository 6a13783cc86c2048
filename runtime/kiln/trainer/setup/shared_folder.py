"""Tells whether all ranks see the same run folder."""

import secrets
import time

from kiln.observe.events import Warned
from kiln.rundir.folder import RunFolder
from kiln.trainer.strategy import Strategy

_SECONDS_TO_APPEAR = 5


def is_shared(folder: RunFolder, strategy: Strategy) -> bool:
    if strategy.world_size == 1:
        return True
    mark = folder.path / strategy.run_on_rank_zero(lambda: f".mark-{secrets.token_hex(8)}")
    strategy.run_on_rank_zero(mark.touch)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    # Listing the folder makes a network file system look again.
    while mark not in folder.path.glob(".mark-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = strategy.all_gather(mark.exists(), patient=True)
    if strategy.is_global_zero:
        for left in folder.path.glob(".mark-*"):
            left.unlink()
    return all(seen)


def not_shared_warning(folder: RunFolder) -> Warned:
    return Warned(
        cause=f"{folder.path} is not shared between the nodes: only node 0's disk holds the checkpoints "
        "and the result, and the run starts over if that disk is lost.",
        fix="point --out at a folder that every node mounts.",
    )
