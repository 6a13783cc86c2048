"""`kiln runs pull`: downloads a synced run from object storage."""

from pathlib import Path
from typing import Annotated

import typer

from kiln.errors import InputError
from kiln.run_files import UNFINISHED
from kiln.settings.address import Address
from kiln.settings.value_types import ADDRESS
from kiln.signals import StopSignal
from kiln.storage.bucket import Bucket
from kiln.system.environment.platform_disks import runs_folder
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
    generation: Annotated[int | None, typer.Option(min=1, metavar="N", help="Download an earlier generation.")] = None,
) -> None:
    """Download a run's latest state from object storage. The bucket is not modified."""
    from kiln.sync.restore import pull_save

    try:
        place = Address.parse(address.strip())
    except ValueError:
        raise InputError("that is not a valid bucket URL.", f"give {ADDRESS.expected}.") from None
    folder = out or runs_folder(place.name + (f"-{generation}" if generation else ""))
    with StopSignal().listening():
        record, manifest = pull_save(folder, Bucket(place), generation=generation, with_checkpoints=checkpoints)
    job = record.job()
    amount = f"{len(manifest.files):,} files" if manifest.step is None else f"{job.progress:,} steps"
    print(printable(f"{folder}: {'unfinished' if job.state == 'killed' else job.state}, {amount}"))
    if manifest.unfinished:
        print(printable(f"the files in {folder / UNFINISHED} may be half-written, or are an earlier start's"))
