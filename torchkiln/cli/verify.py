"""`torchkiln verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import (
    CellOrDefault,
    Flavor,
    Json,
    Mirror,
    RequirementsOption,
    builder_of,
    print_json,
    print_table,
    require_key_file,
)
from torchkiln.clients import daemon
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.errors import BuilderError, InputError
from torchkiln.image.builder import Builder
from torchkiln.image.recipe import Recipe
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.verify import digest
from torchkiln.verify.checks import CHECKS, Finding, check_image
from torchkiln.verify.rebuild import check_rebuild

_CHECKS = (*CHECKS, "digest")


def verify(
    context: typer.Context,
    cell: CellOrDefault = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    check: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Run only this check: {', '.join(_CHECKS)}. Repeatable.")
    ] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Also rebuild the image without the cache, and compare.")
    ] = False,
    image: Annotated[
        str | None, typer.Option(metavar="REFERENCE", help="Check a pushed image's digest instead, without pulling it.")
    ] = None,
    digests: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare with this digests.json, such as a release's, and no other record."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="With --image: check the signature with this cosign public key."),
    ] = None,
    identity: Annotated[
        str | None, typer.Option(metavar="SIGNER", help="With --image: the expected identity of a keyless signature.")
    ] = None,
    issuer: Annotated[str | None, typer.Option(metavar="URL", help="OIDC issuer of --identity.")] = None,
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
    if unknown := set(check or ()) - set(_CHECKS):
        raise InputError(f"there is no check {min(unknown)!r}.", f"use one of {', '.join(_CHECKS)}.")
    if image and (check or rebuild):
        raise InputError("--check and --rebuild only apply to a local image.", "remove them, or remove --image.")
    if (key or identity or issuer) and not image:
        raise InputError("only a pushed image has a signature.", "name it with --image.")
    if bool(identity) != bool(issuer) or (key and identity):
        raise InputError(
            "the signature options are incomplete or conflict.", "give --key, or both --identity and --issuer."
        )
    require_key_file(key)
    asked_for = list(dict.fromkeys([*(check or ()), *(["digest"] if digests else ())]))
    builder = builder_of(context, mirror, locked=True)
    recipe = builder.recipe(builder.project.matrix.cell(cell), flavor, requirements)
    if image:
        facts, findings = _pushed(builder, recipe, image, digests, key, identity, issuer)
        fix = (
            "check the cell, --flavor and the key, and check out the commit that the image was built from. "
            "If it still fails, do not use the image."
        )
    else:
        facts, findings = _local(builder, recipe, asked_for if check else list(_CHECKS), digests, rebuild=rebuild)
        fix = "rebuild it with --no-cache. If it still fails, fix the cause above in the matrix."
    failed = [finding for finding in findings if finding.result == "failed"]
    not_run = [finding for finding in findings if finding.result == "skipped" and finding.check in asked_for]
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


def _local(
    builder: Builder, recipe: Recipe, checks: list[str], digests: Path | None, *, rebuild: bool
) -> tuple[dict[str, object], list[Finding]]:
    if not (image := daemon.inspect(recipe.tag)):
        raise InputError(f"{recipe.tag} is not built.", "run `torchkiln build` with the same cell and options.")
    if not builder.current(recipe):
        other = f"{recipe.tag} was built from different inputs than the current files."
        if rebuild:
            raise InputError(other, "check out its commit, or build again.")
        progress.warn(other)
    inside = tuple(name for name in checks if name in CHECKS)
    findings = check_image(builder, recipe, inside) if inside else []
    findings += [digest.check_local(builder, recipe, digests)] if "digest" in checks else []
    findings += [check_rebuild(builder, recipe)] if rebuild else []
    return {"image_id": image["Id"], "bytes": image["Size"]}, findings


def _pushed(
    builder: Builder,
    recipe: Recipe,
    image: str,
    digests: Path | None,
    key: str | None,
    identity: str | None,
    issuer: str | None,
) -> tuple[dict[str, object], list[Finding]]:
    pinned, manifest = digest.resolve(Crane(builder.tool("crane")), image)
    findings = [digest.check_pushed(recipe, pinned, manifest, digests)]
    if key or identity:
        findings.append(digest.check_signature(Cosign(builder.tool("cosign"), key), pinned, identity, issuer))
    elif findings[0].result == "skipped":
        raise InputError(
            f"there is nothing to compare {image} with: {findings[0].detail}.",
            "record a digest, name a release's with --digests, or give --key.",
        )
    return {"image": pinned}, findings
