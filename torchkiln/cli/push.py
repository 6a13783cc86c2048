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
from torchkiln.clients import daemon
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.errors import InputError
from torchkiln.image import push as pushing
from torchkiln.image import pushed as records
from torchkiln.image.blobs import Blobs, Compression
from torchkiln.matrix.model import BASE_FLAVOR


def push(
    context: typer.Context,
    registry: Annotated[
        str,
        typer.Option(envvar="TORCHKILN_REGISTRY", metavar="HOST/NAMESPACE", help="Registry and namespace to push to."),
    ],
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    allow_off_lock: Annotated[
        bool, typer.Option("--allow-off-lock", help="Push an image even if its system packages differ from the lock.")
    ] = False,
    compression: Annotated[
        Compression,
        typer.Option(
            metavar="FORMAT",
            help="Layer compression: gzip or zstd. zstd is smaller and unpacks faster, but pulling needs Docker 23.",
        ),
    ] = Compression.GZIP,
    sign: Annotated[bool, typer.Option("--sign", help="Sign the digest and attest the SBOM, with cosign.")] = False,
    key: Annotated[
        str | None,
        typer.Option(
            "--key", metavar="KEY", help="Private key for --sign: a file or a KMS URI. Default: keyless signing."
        ),
    ] = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Push images to a registry, building them first if needed.

    Their digests are recorded in images/digests.json. Log in with `docker login` first.

    \b
    Examples:
      torchkiln push --registry registry.example.com/team
      torchkiln push --all --registry registry.example.com/team --sign
    """
    destination = pushing.Registry.parse(registry)
    if key and not sign:
        raise InputError("--key was given without --sign.", "add --sign.")
    require_key_file(key)
    builder = builder_of(context, mirror)
    # Read now, so that a damaged record fails before the uploads and not after them.
    records.read(builder.project)
    recipes = [builder.recipe(cell, flavor, requirements) for cell in chosen_cells(builder.project, cells, everything)]
    daemon.connect()  # before anything is downloaded
    cosign = Cosign(builder.tool("cosign"), key) if sign else None
    pusher = pushing.Pusher(Crane(builder.tool("crane")), Blobs(builder.store, compression), cosign)
    report = []
    for recipe in recipes:
        built = builder.ensure(recipe)
        if built.off_lock and not allow_off_lock:
            raise InputError(
                f"{built.tag} is off-lock: its system packages differ from the lock, so it cannot be reproduced.",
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
