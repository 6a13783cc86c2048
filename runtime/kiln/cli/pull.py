"""`kiln runs pull`: downloads a synced run from object storage."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError
from kiln.jobs.state import read_job
from kiln.jobs.sync.archive import Archive, Stage
from kiln.jobs.sync.folder.archive import Archive as FolderArchive
from kiln.run_files import SETTINGS, SYNC_WORK, UNFINISHED
from kiln.rundir.folder import RunFolder
from kiln.settings.address import Address
from kiln.settings.value_types import ADDRESS
from kiln.storage.bucket import Bucket
from kiln.system.environment.platform_disks import runs_folder
from kiln.trainer.stop_signals import Stop
from kiln.utils.printing import printable


def pull(
    address: Annotated[str, typer.Argument(metavar="s3://…", help="The URL that the run was given as --sync.")],
    out: Annotated[
        Path | None,
        typer.Argument(metavar="[FOLDER]", help="Where to put the run. Default: runs/ and the last part of the URL."),
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Download the checkpoints even if the run is finished.")
    ] = False,
    generation: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Download an earlier generation (run-N in the bucket).")
    ] = None,
) -> None:
    """Download a run's latest state from object storage. The bucket is not modified."""
    from kiln.jobs.sync.restore import restore_newest

    try:
        place = Address.parse(address.strip())
    except ValueError:
        raise InputError("that is not a valid bucket URL.", f"give {ADDRESS.expected}.") from None
    bucket = Bucket(place)
    folder = RunFolder(out or runs_folder(place.name + (f"-{generation}" if generation else "")))
    if (archive := FolderArchive(bucket, generation)).saves:
        _pull_folder(folder, archive)
        return
    if not (saves := Archive(bucket, [], generation).saves):
        which = f"generation {generation}" if generation else "run"
        raise InputError(f"there is no {which} at {place}.", "give exactly the URL that train was given as --sync.")
    earlier = [save.position for save in saves if save.position.stage == Stage.DONE][-1:]
    if earlier and earlier[0].generation != saves[-1].position.generation:
        words = f"generation {earlier[0].generation} is finished, and {saves[-1].position.generation} is not"
        if not saves[-1].position.step:
            raise InputError(f"at {place}, {words} past its start.", f"add --generation {earlier[0].generation}.")
        print(f"{words}; --generation {earlier[0].generation} downloads the finished one", file=sys.stderr)
    with Stop().listening(), folder.claimed():
        if (
            restore_newest(folder, bucket, with_checkpoints=checkpoints, generation=generation).generation
            > saves[-1].position.generation
        ):
            raise InputError(f"{folder.path} holds a later generation.", "give another folder.")
    with suppress(OSError):
        (folder.path / SYNC_WORK).rmdir()
    if not folder.read(SETTINGS):
        raise InputError(f"no save at {place} is intact.", "resume on the machine that uploaded them.")
    job = read_job(folder.path)
    print(printable(f"{folder.path}: {'unfinished' if job.state == 'killed' else job.state}, {job.progress:,} steps"))


def _pull_folder(folder: RunFolder, archive: FolderArchive) -> None:
    """A command's run, or a study."""
    from kiln.jobs.sync.folder.restore import pull_folder

    with Stop().listening(), folder.claimed():
        state = pull_folder(folder, archive)
    job = read_job(folder.path)
    print(
        printable(f"{folder.path}: {'unfinished' if job.state == 'killed' else job.state}, {len(state.files):,} files")
    )
    if state.unfinished:
        print(printable(f"the files in {folder.path / UNFINISHED} may be half-written"))
