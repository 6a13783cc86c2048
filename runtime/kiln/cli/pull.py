"""`kiln runs pull`: brings a synced run home."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli.columns import printable
from kiln.engine.stopping import Stop
from kiln.environment.site import runs_folder
from kiln.errors import InputError
from kiln.jobs.state import read_job
from kiln.remote.bucket import Bucket
from kiln.run.folder import SETTINGS, SYNC_WORK, RunFolder
from kiln.settings.resolve import values_given
from kiln.sync.archive import Archive
from kiln.sync.restore import restore_newest


def pull(
    address: Annotated[str, typer.Argument(metavar="s3://…", help="The run's --sync.")],
    out: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="Default: the address's name in runs/.")
    ] = None,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also those of a finished run.")] = False,
) -> None:
    """Copy a run's newest state from its bucket. It changes nothing there."""
    if not (place := values_given({"sync": address}, {}, None)["sync"]):
        raise InputError(f"{address} is no address.", "give the run's --sync, as in s3://BUCKET/PATH.")
    bucket, folder = Bucket(place), RunFolder(out or runs_folder(place.name))
    if not Archive(bucket, []).saves:
        raise InputError(f"there is no run at {place}.", "give the run's --sync, to the letter.")
    with Stop().listening(), folder.claimed():
        restore_newest(folder, bucket, with_checkpoints=checkpoints)
    with suppress(OSError):
        (folder.path / SYNC_WORK).rmdir()
    if not folder.read(SETTINGS):
        raise InputError(f"no save at {place} is whole.", "go on from the disk of the machine that made them.")
    job = read_job(folder.path)
    print(printable(f"{folder.path}: {'unfinished' if job.state == 'killed' else job.state}, {job.progress:,} steps"))
