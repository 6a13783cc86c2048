"""The commands that work on images: `fetch`, `build`, `push`, `verify`, `diff` and `prune`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchkiln import progress
from torchkiln.cli.options import (
    AllCells,
    CellOrDefault,
    Cells,
    Flavor,
    Json,
    Locked,
    Mirror,
    Repeated,
    RequirementsOption,
    chosen_cells,
    make_builder,
    print_json,
    print_rows,
    print_table,
)
from torchkiln.clients import daemon
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.diff import compare, read_contents
from torchkiln.errors import BuilderError, InputError
from torchkiln.fetch import fetch_tool
from torchkiln.files import write_text
from torchkiln.image.oci import BlobCache, Compression
from torchkiln.image.prune import find_unused, remove_unused
from torchkiln.image.push import Pusher, parse_registry
from torchkiln.image.records import EXPECTED_FILE, read_pushed, record_expected, record_pushed
from torchkiln.image.sbom import read_sbom
from torchkiln.image.step import write_contexts
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.verify import CHECKS, verify_local, verify_pushed


def fetch(
    context: typer.Context,
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    contexts: Annotated[
        Path | None, Option(metavar="DIR", help="Also write build contexts and a script for plain `docker build` here.")
    ] = None,
    locked: Locked = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Download an image's packages, to build it offline later.

    \b
    Examples:
      torchkiln fetch --mirror tsinghua
      torchkiln fetch 2.10.0-cuda12.8 --contexts contexts
    """
    builder = make_builder(context, mirror, locked=locked)
    report = []
    for cell in chosen_cells(builder.project, cells, everything):
        recipe = builder.fetch(builder.recipe(cell, flavor, requirements))
        script = contexts and write_contexts(
            recipe.final_step, recipe.tag, builder.store, contexts / f"{cell.name}-{flavor}"
        )
        report.append({"cell": cell.name, "store": str(builder.store.root), "script": script and str(script)})
        if not as_json:
            print(f"{recipe.tag}: all files are in {builder.store.root}" + (f"; to build: {script}" if script else ""))
    try:
        fetch_tool("crane", builder.project, builder.mirrors, builder.store)
    except BuilderError as error:
        progress.warn(f"`push` will have to download its registry client: {error.cause}")
    if as_json:
        print_json(report)


def build(
    context: typer.Context,
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Rebuild every layer, ignoring cached ones.")] = False,
    record: Annotated[
        bool, Option("--record", help="Record each digest in images/expected.json for `verify`. Implies --locked.")
    ] = False,
    record_layers: Annotated[
        bool,
        Option(
            "--record-layers",
            help="Like --record, but only the cell's layers, which a change to code or to the runtime leaves alone.",
        ),
    ] = False,
    locked: Locked = False,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Build images from their lock files.

    Missing files are downloaded first. The build itself runs with no network.

    \b
    Examples:
      torchkiln build
      torchkiln build 2.10.0-cuda12.8 --flavor dev
      torchkiln build -r requirements.txt --mirror aliyun
    """
    if record and record_layers:
        raise InputError("--record includes the layers.", "remove --record-layers.")
    builder = make_builder(context, mirror, locked=locked or record or record_layers, no_cache=no_cache)
    recipes = [builder.recipe(cell, flavor, requirements) for cell in chosen_cells(builder.project, cells, everything)]
    report = []
    for recipe in recipes:
        built = builder.build(recipe)
        sbom_file = builder.project.root / "sbom" / f"{recipe.tag.replace(':', '-')}.cdx.json"
        write_text(sbom_file, (read_sbom(recipe.tag) or b"").decode())
        report.append({"cell": recipe.locks.cell.name, "tag": recipe.tag, "image_id": built.image_id})
        if record:
            record_expected(builder.project, described := builder.digests_of(recipe))
            report[-1]["digest"] = described.digest
            progress.note(f"recorded {described.digest} in {builder.project.images / EXPECTED_FILE}")
        elif record_layers:
            record_expected(builder.project, layers := builder.digests_of(recipe).cell_layers(recipe))
            progress.note(f"recorded {len(layers.layers)} layers in {builder.project.images / EXPECTED_FILE}")
        if not as_json:
            print(recipe.tag, built.image_id, flush=True)
    if as_json:
        print_json(report)


def push(
    context: typer.Context,
    registry: Annotated[
        str, Option(envvar="TORCHKILN_REGISTRY", metavar="HOST/NAMESPACE", help="Registry and namespace to push to.")
    ],
    cells: Cells = None,
    everything: AllCells = False,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    allow_off_lock: Annotated[
        bool, Option("--allow-off-lock", help="Push an image even if its system packages differ from the lock.")
    ] = False,
    compression: Annotated[
        Compression,
        Option(
            metavar="FORMAT",
            help="Layer compression: gzip or zstd. zstd is smaller and unpacks faster, but pulling needs Docker 23.",
        ),
    ] = Compression.GZIP,
    sign: Annotated[bool, Option("--sign", help="Sign the digest and attest the SBOM, with cosign.")] = False,
    key: Annotated[
        str | None,
        Option("--key", metavar="KEY", help="Private key for --sign: a file or a KMS URI. Default: keyless signing."),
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
    destination = parse_registry(registry)
    if key and not sign:
        raise InputError("--key was given without --sign.", "add --sign.")
    _require_key_file(key)
    builder = make_builder(context, mirror)
    # Read now, so that a damaged record fails before the uploads and not after them.
    read_pushed(builder.project)
    recipes = [builder.recipe(cell, flavor, requirements) for cell in chosen_cells(builder.project, cells, everything)]
    daemon.connect()  # before anything is downloaded
    cosign = Cosign(builder.tool("cosign"), key) if sign else None
    pusher = Pusher(Crane(builder.tool("crane")), BlobCache(builder.store, compression), cosign)
    report = []
    for recipe in recipes:
        built = builder.find_built(recipe) or builder.build(recipe)
        if built.off_lock and not allow_off_lock:
            raise InputError(
                f"{recipe.tag} is off-lock: its system packages differ from the lock, so it cannot be reproduced.",
                "lock the current system packages with `torchkiln lock --upgrade-package tini`, "
                "or push it as it is with --allow-off-lock.",
            )
        pushed = pusher.push(recipe, built.image_id, destination)
        record_pushed(builder.project, pushed)
        report.append(pushed.model_dump())
        if not as_json:
            print(pushed.reference, pushed.pinned, pushed.by_digest, sep="\n", flush=True)
    if as_json:
        print_json(report)


def verify(
    context: typer.Context,
    cell: CellOrDefault = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    check: Annotated[
        Repeated, Option(metavar="NAME", help=f"Run only this check: {', '.join(CHECKS)}. Repeatable.")
    ] = None,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Also rebuild the image without the cache, and compare.")
    ] = False,
    image: Annotated[
        str | None, Option(metavar="REFERENCE", help="Check a pushed image's digest instead, without pulling it.")
    ] = None,
    digests: Annotated[
        Path | None,
        Option(metavar="FILE", help="Compare with this digests.json, such as a release's, and no other record."),
    ] = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="KEY", help="With --image: check the signature with this cosign public key."),
    ] = None,
    identity: Annotated[
        str | None, Option(metavar="SIGNER", help="With --image: the expected identity of a keyless signature.")
    ] = None,
    issuer: Annotated[str | None, Option(metavar="URL", help="OIDC issuer of --identity.")] = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Check an image against its lock files and recorded digest.

    For a local image, this also tests that its packages work.

    \b
    Examples:
      torchkiln verify
      torchkiln verify --check digest --rebuild
      torchkiln verify --image REFERENCE --digests digests.json
      torchkiln verify --image REFERENCE --key cosign.pub
    """
    if unknown := set(check or ()) - set(CHECKS):
        raise InputError(f"there is no check {min(unknown)!r}.", f"use one of {', '.join(CHECKS)}.")
    if image and (check or rebuild):
        raise InputError("--check and --rebuild only apply to a local image.", "remove them, or remove --image.")
    if (key or identity or issuer) and not image:
        raise InputError("only a pushed image has a signature.", "name it with --image.")
    if bool(identity) != bool(issuer) or (key and identity):
        raise InputError(
            "the signature options are incomplete or conflict.", "give --key, or both --identity and --issuer."
        )
    _require_key_file(key)
    requested = list(dict.fromkeys([*(check or ()), *(["digest"] if digests else ())]))
    builder = make_builder(context, mirror, locked=True)
    recipe = builder.recipe(builder.project.matrix.cell(cell), flavor, requirements)
    if image:
        cosign = Cosign(builder.tool("cosign"), key, identity, issuer) if key or identity else None
        facts, findings = verify_pushed(builder, recipe, image, digests, cosign)
        fix = (
            "check the cell, --flavor and the key, and check out the commit that the image was built from. "
            "If it still fails, do not use the image."
        )
    else:
        facts, findings = verify_local(builder, recipe, requested if check else list(CHECKS), digests, rebuild=rebuild)
        fix = "rebuild it with --no-cache. If it still fails, fix the cause above in the matrix."
    failed = [finding for finding in findings if finding.result == "failed"]
    not_run = [finding for finding in findings if finding.result == "skipped" and finding.check in requested]
    if as_json:
        outcome = {"ok": not failed and not not_run, "checks": [asdict(finding) for finding in findings]}
        print_json({"cell": recipe.locks.cell.name, "tag": recipe.tag, **facts, **outcome})
    else:
        print_table(("check", "result", "detail"), [(found.check, found.result, found.detail) for found in findings])
    if failed:
        details = "\n".join(f"{finding.check}: {finding.detail}" for finding in failed)
        raise BuilderError(f"{image or recipe.tag} failed: {details}", fix)
    if not_run:
        raise InputError(
            "\n".join(f"the check {finding.check} did not run: {finding.detail}." for finding in not_run),
            "check the cell, --flavor and the commit, or do not ask for this check.",
        )


def diff(
    context: typer.Context,
    old: Annotated[str, Argument(metavar="A", help="A lock file, a git revision, a project's folder, or an image.")],
    new: Annotated[str, Argument(metavar="[B]", help="The same. Default: the project as it is now.")] = "",
    cell: Annotated[
        str | None,
        Option("--cell", metavar="CELL", help="Cell to compare in a revision or a folder. Default: its default."),
    ] = None,
    flavor: Flavor = BASE_FLAVOR,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Compare two locks, git revisions or images.

    Shows which packages differ, and how much a machine that has A must pull to get B.

    \b
    Examples:
      torchkiln diff HEAD~1
      torchkiln diff example.com/team/lab:TAG lab:TAG
    """
    builder = make_builder(context, mirror, locked=True)
    before, after = (read_contents(name, builder, cell, flavor) for name in (old, new or str(builder.project.root)))
    found = compare(before, after)
    if as_json:
        print_json(asdict(found))
        return
    if found.packages:
        print_rows(list(map(asdict, found.packages)), ("kind", "name", "old", "new"), as_json=False)
    about = "about " if found.is_estimate else ""
    layers = f", for {', '.join(found.layers)}" if found.layers else ""
    print(f"Packages that differ: {len(found.packages)}. To pull: {about}{progress.size(found.bytes_to_pull)}{layers}.")


def prune(
    context: typer.Context,
    everything: Annotated[
        bool, Option("--all", help="Also remove this matrix's current images, with their stages and downloads.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be removed, and remove nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Remove torchkiln's unused images, build stages and downloads."""
    builder = make_builder(context, None)
    with builder.build_lock(), builder.store.download_lock():
        unused = find_unused(builder.project, builder.store, everything=everything)
        size = unused.file_bytes
        if not dry_run:
            unused = remove_unused(unused)
    if as_json:
        print_json({"images": unused.images, "files": len(unused.files), "file_bytes": size, "dry_run": dry_run})
        return
    for image in unused.images:
        print(image)
    root = builder.store.root
    done = "Would remove" if dry_run else "Removed"
    print(f"{done} {len(unused.images)} images, and {progress.size(size)} of downloads and leftovers in {root}.")


def _require_key_file(key: str | None) -> None:
    if key and "://" not in key and not key.startswith("pkcs11:") and not Path(key).is_file():
        raise InputError(
            "--key is not the path of a file.", "give a file that `cosign generate-key-pair` wrote, or a KMS URI."
        )
