"""Comparing a local or a pushed image with its recorded digest, and checking its signature."""

import json
import re
from pathlib import Path

from torchkiln.clients.process import ClientFailure
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.errors import BuilderError
from torchkiln.image import expected, oci, pushed
from torchkiln.image.blobs import Compression
from torchkiln.image.builder import Builder
from torchkiln.image.expected import ExpectedImage, ExpectedLayers
from torchkiln.image.pushed import Pushed
from torchkiln.image.recipe import Recipe
from torchkiln.verify.checks import Finding

_RECORD = "`torchkiln build --record` writes it"


def _records(recipe: Recipe, published: Path | None) -> tuple[ExpectedLayers | None, list[Pushed]]:
    """What the project expects of this image, and its pushes. A published file replaces both."""
    key = recipe.tag, recipe.locks.platform
    pushes = [push for push in pushed.read(recipe.project, published) if (push.tag, push.platform) == key]
    record = None if published else expected.read(recipe.project).get(key)
    # `push` records whatever it uploads, so it cannot overrule a digest that was recorded on purpose.
    return record, [] if isinstance(record, ExpectedImage) else pushes


def check_local(builder: Builder, recipe: Recipe, published: Path | None) -> Finding:
    record, pushes = _records(recipe, published)
    if not record and not pushes:
        return _unrecorded(recipe, published)
    if not builder.current(recipe):
        return Finding("digest", "skipped", "the image was built from different inputs than the current files")
    found = builder.describe(recipe)
    layers = record.layers if record else {}
    shared = [stage for stage in found.layers if stage in layers]
    if differing := [stage for stage in shared if found.layers[stage] != layers[stage]]:
        name = differing[0].rpartition("-stage-")[0]
        return Finding("digest", "failed", f"the layer {name} differs from the recorded one, although its inputs match")
    if isinstance(record, ExpectedImage) and record.inputs == found.inputs:
        if found.digest == record.digest:
            return Finding("digest", "ok", f"{found.digest}, as recorded")
        part = "compression" if found.image_id == record.image_id else "configuration"
        return Finding("digest", "failed", f"{found.digest} is not the recorded {record.digest}: its {part} differs")
    # By ID, since a push may have had another compression.
    if push := next((push for push in reversed(pushes) if push.inputs == found.inputs), None):
        if found.image_id == push.image_id:
            return Finding("digest", "ok", f"{found.image_id}, the ID of {push.pinned}")
        return Finding("digest", "failed", f"{found.image_id} is not the ID of {push.pinned}, whose inputs match")
    same = f"{len(shared)} of {len(found.layers)} layers have the recorded inputs, and match"
    if not record or record.inputs != recipe.of_the_cell.digest:
        return Finding("digest", "skipped", f"the record is for different inputs; {same}")
    if len(shared) < len(found.layers) - 1:
        return Finding("digest", "skipped", f"no digest is recorded for your requirements and code; {same}")
    return Finding("digest", "ok", f"the {len(shared)} layers below the runtime are as recorded; its own has no record")


def _unrecorded(recipe: Recipe, published: Path | None) -> Finding:
    if published:
        return Finding("digest", "skipped", f"{published} has no {recipe.tag} for {recipe.locks.platform}")
    return Finding("digest", "skipped", f"no digest is recorded for {recipe.tag}; {_RECORD}")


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


def check_pushed(recipe: Recipe, pinned: str, manifest: dict[str, object], published: Path | None) -> Finding:
    record, pushes = _records(recipe, published)
    known: list[ExpectedImage | Pushed] = [record] if isinstance(record, ExpectedImage) else [*reversed(pushes)]
    if not known:
        return _unrecorded(recipe, published)
    digest, config = pinned.partition("@")[2], manifest.get("config")
    image_id = config.get("digest") if isinstance(config, dict) else None
    is_zstd = oci.PUSHED_AS[Compression.ZSTD].layer in json.dumps(manifest)

    def stale(image: ExpectedImage | Pushed) -> str:
        return (
            "" if image.inputs == recipe.last.digest else "; the record is for different inputs than the current files"
        )

    for image in known:
        if digest == image.digest:
            return Finding("digest", "ok", f"{digest}, as recorded{stale(image)}")
        # The configuration names each layer by its hash, which an engine checks as it unpacks.
        was_zstd = isinstance(image, Pushed) and image.pinned.endswith(f"-{Compression.ZSTD}")
        if is_zstd != was_zstd and image_id == image.image_id:
            return Finding("digest", "ok", f"the recorded configuration {image_id}, compressed otherwise{stale(image)}")
    return Finding("digest", "failed", f"{digest} is not the recorded {known[0].digest}{stale(known[0])}")


def check_signature(cosign: Cosign, pinned: str, identity: str | None, issuer: str | None) -> Finding:
    try:
        cosign.verify(pinned, identity, issuer)
    except ClientFailure as failure:
        return Finding("signature", "failed", failure.tail(1).removeprefix("error during command execution: "))
    return Finding("signature", "ok", f"the digest is signed, and the SBOM attested, by {identity or 'this key'}")
