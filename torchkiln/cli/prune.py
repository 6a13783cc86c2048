"""`torchkiln prune`."""

from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import Json, builder_of, print_json
from torchkiln.image import prune as pruning


def prune(
    context: typer.Context,
    everything: Annotated[
        bool, typer.Option("--all", help="Also remove this matrix's current images, with their stages and downloads.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be removed, and remove nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Remove torchkiln's unused images, build stages and downloads."""
    builder = builder_of(context, None)
    with builder.one_at_a_time(), builder.store.downloading():
        leftovers = pruning.find(builder.project, builder.store, everything=everything)
        size = leftovers.file_bytes
        if not dry_run:
            leftovers = pruning.remove(leftovers)
    if as_json:
        print_json({"images": leftovers.images, "files": len(leftovers.files), "file_bytes": size, "dry_run": dry_run})
        return
    for image in leftovers.images:
        print(image)
    root = builder.store.root
    done = "Would remove" if dry_run else "Removed"
    print(f"{done} {len(leftovers.images)} images, and {progress.size(size)} of downloads and leftovers in {root}.")
