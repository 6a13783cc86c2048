"""`torchkiln push`."""

from typing import Annotated

import typer

from torchkiln.cli.options import (
    AllCells,
    Cells,
    Flavor,
    Json,
    Mirror,
    RequirementsOption,
    builder_of,
    chosen_cells,
    print_json,
    require_key_file,
)
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.errors import InputError
from torchkiln.image import push as pushing
from torchkiln.image import pushed as records
from torchkiln.image.blobs import Blobs, Compression
from torchkiln.matrix.model import BASE_FLAVOR


def push(
    context: typer.Context,
    registry: Annotated[str, typer.Option(envvar="TORCHKILN_REGISTRY", metavar="HOST/NAMESPACE", help="Where to.")],
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    allow_off_lock: Annotated[
        bool, typer.Option("--allow-off-lock", help="Push an image whose system packages are not the locked ones.")
    ] = False,
    compression: Annotated[
        Compression, typer.Option(help="zstd is smaller and unpacks faster, but needs Docker 23 to pull.")
    ] = Compression.GZIP,
    sign: Annotated[bool, typer.Option("--sign", help="Sign the digest and attest the SBOM, with cosign.")] = False,
    key: Annotated[str | None, typer.Option(help="cosign's private key, a file or a KMS URI. Else keyless.")] = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Push images, building them first if needed, and record their digests in images/digests.json."""
    destination = pushing.Registry.parse(registry)
    if key and not sign:
        raise InputError("--key was given without --sign.", "add --sign.")
    require_key_file(key)
    builder = builder_of(context, mirror)
    # Before the uploads, so that a damaged record does not come to light after them.
    records.read(builder.project)
    recipes = [builder.recipe(cell, flavor, requirements) for cell in chosen_cells(builder.project, cells, everything)]
    cosign = Cosign(builder.tool("cosign"), key) if sign else None
    pusher = pushing.Pusher(Crane(builder.tool("crane")), Blobs(builder.store, compression), cosign)
    report = []
    for recipe in recipes:
        built = builder.ensure(recipe)
        if built.off_lock and not allow_off_lock:
            raise InputError(
                f"{built.tag} is off its lock, so nobody could build it again.",
                "lock the current system packages with `torchkiln lock --upgrade-package tini`, "
                "or push it as it is with --allow-off-lock.",
            )
        pushed = pusher.push(built, destination)
        records.record(builder.project, pushed)
        report.append(pushed.model_dump())
        if not as_json:
            print(pushed.reference, pushed.pinned, pushed.by_digest, sep="\n", flush=True)
    if as_json:
        print_json(report)
