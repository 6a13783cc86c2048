"""Comparing a local or a pushed image with its recorded digest, and checking its signature."""

import json
import re

from torchkiln.clients.process import ClientFailure
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.errors import BuilderError
from torchkiln.image import expected as records
from torchkiln.image import oci
from torchkiln.image.blobs import Compression
from torchkiln.image.builder import Builder
from torchkiln.image.expected import Expected
from torchkiln.image.recipe import Recipe
from torchkiln.verify.checks import Finding

_RECORD = "`torchkiln build --record` writes it"


def _recorded(recipe: Recipe) -> Expected | None:
    return records.read(recipe.project).get((recipe.tag, recipe.locks.platform))


def check_local(builder: Builder, recipe: Recipe) -> Finding:
    if not (expected := _recorded(recipe)):
        return Finding("digest", "skipped", f"no digest is recorded for this image; {_RECORD}")
    if not builder.current(recipe):
        return Finding("digest", "skipped", "the image was built from different inputs than the current files")
    found = builder.describe(recipe)
    shared = [stage for stage in found.layers if stage in expected.layers]
    if differing := [stage for stage in shared if found.layers[stage] != expected.layers[stage]]:
        name = differing[0].rpartition("-stage-")[0]
        return Finding("digest", "failed", f"the layer {name} differs from the recorded one, although its inputs match")
    if found.inputs != expected.inputs:
        same = f"{len(shared)} of {len(found.layers)} layers have the recorded inputs, and match"
        return Finding("digest", "skipped", f"the recorded digest is for different inputs; {same}")
    if found.digest != expected.digest:
        part = "compression" if found.image_id == expected.image_id else "configuration"
        return Finding("digest", "failed", f"{found.digest} is not the recorded {expected.digest}: its {part} differs")
    return Finding("digest", "ok", f"{found.digest}, as recorded")


def resolve(crane: Crane, reference: str) -> tuple[str, dict[str, object]]:
    """The image's reference by digest, and its manifest. All checks then see one image, even if its tag moves."""
    try:
        repository = re.sub(r"(:[^/@]*)?(@.*)?$", "", reference, count=1)
        pinned = f"{repository}@{crane.digest(reference)}"
        return pinned, json.loads(crane.manifest(pinned))
    except ClientFailure as failure:
        raise BuilderError(
            f"cannot read {reference}: {failure.tail(1).removeprefix('Error: ')}",
            "check the name, the network and `docker login`.",
        ) from None


def check_pushed(recipe: Recipe, pinned: str, manifest: dict[str, object]) -> Finding:
    if not (expected := _recorded(recipe)):
        return Finding("digest", "skipped", f"no digest is recorded for {recipe.tag}; {_RECORD}")
    digest = pinned.partition("@")[2]
    stale = (
        "" if expected.inputs == recipe.last.digest else "; the record is for different inputs than the current files"
    )
    if digest == expected.digest:
        return Finding("digest", "ok", f"{digest}, as recorded{stale}")
    config = manifest.get("config")
    is_zstd = oci.PUSHED_AS[Compression.ZSTD].layer in json.dumps(manifest)
    # The configuration names each layer by its hash, which an engine checks as it unpacks.
    if is_zstd and isinstance(config, dict) and config.get("digest") == expected.image_id:
        return Finding("digest", "ok", f"zstd, with the recorded configuration {expected.image_id}{stale}")
    return Finding("digest", "failed", f"{digest} is not the recorded {expected.digest}{stale}")


def check_signature(cosign: Cosign, pinned: str, identity: str | None, issuer: str | None) -> Finding:
    try:
        cosign.verify(pinned, identity, issuer)
    except ClientFailure as failure:
        return Finding("signature", "failed", failure.tail(1).removeprefix("error during command execution: "))
    return Finding("signature", "ok", f"the digest is signed, and the SBOM attested, by {identity or 'this key'}")
