"""Checking an image against its locks, its recorded digest, its signature and a second build."""

import base64
import csv
import hashlib
import json
import re
import tarfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.process import ClientError
from torchkiln.clients.registry import Cosign, Crane
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import Files
from torchkiln.image.builder import Builder
from torchkiln.image.layer_stack import LayerStack
from torchkiln.image.oci import MEDIA_TYPES, Compression, export_layers
from torchkiln.image.recipe import Recipe
from torchkiln.image.records import ExpectedImage, ExpectedLayers, PushedImage, read_expected, read_pushed
from torchkiln.image.step import STAGE_REPOSITORY, tar_stream
from torchkiln.lock.requests import wheels_request

CHECKS = ("files", "system", "pip", "imports", "architectures", "transformers", "triton", "nvcc", "train", "digest")
# Not root and with no name: what works for this user works for any.
_USER = "12345"


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "skipped", "failed"]
    detail: str


def check_image(builder: Builder, recipe: Recipe, checks: Sequence[str]) -> list[Finding]:
    """Run `templates/scripts/verify` in the image, with what the locks say it should find."""
    builder.fetcher(recipe).fetch(recipe.wheels)
    scripts = recipe.project.templates / "scripts/verify"
    files: Files = {f"verify/{file.name}": file for file in scripts.iterdir() if file.is_file()}
    files["verify/expected.json"] = json.dumps(_expected_contents(builder, recipe)).encode()
    client = daemon.connect()
    host = client.create_host_config(
        network_mode="none", read_only=True, tmpfs={"/tmp": "exec", "/workspace": "mode=1777"}
    )
    environment = {"KILN_SKIP_CHECK": "1", "HF_HUB_OFFLINE": "1", "HOME": "/tmp", "USER": "verify"}
    command = ["python", "/input/verify/main.py", *checks]
    options = {"user": _USER, "environment": environment, "volumes": ["/input"], "host_config": host}
    with progress.task(f"verify {recipe.tag}"), daemon.container(recipe.tag, command, **options) as container:
        client.put_archive(container, "/input", tar_stream(files))
        client.start(container)
        if client.wait(container)["StatusCode"]:
            return [Finding("start", "failed", client.logs(container, tail=8).decode(errors="replace").strip())]
        return [Finding(**finding) for finding in json.loads(client.logs(container, stderr=False))]


def _expected_contents(builder: Builder, recipe: Recipe) -> dict[str, Any]:
    locks = recipe.locks
    asked = wheels_request(recipe.project, locks.cell, locks.flavor, locks.target).requirements
    return {
        "wheels": {
            wheel.name: {"version": wheel.version, "files": _record_hashes(builder.store.verified(wheel))}
            for wheel in recipe.wheels
        },
        "debs": {deb.name: deb.version for deb in locks.flavor_system.entries},
        "conda": {package.name: package.sha256 for package in locks.python.entries},
        "nvcc": bool(locks.nvcc),
        "provided": recipe.provided,
        "asked_for": sorted(
            {*(canonicalize_name(Requirement(text).name) for text in asked), *recipe.required_imports}
            & {wheel.name for wheel in recipe.wheels}
        ),
    }


def _record_hashes(wheel: Path) -> dict[str, str]:
    """Hashes from the locked wheel itself, since the image's own RECORD could have been changed with its files."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/RECORD") and name.count("/") == 1)
        hashes = {row[0]: row[1] for row in csv.reader(archive.read(name).decode().splitlines()) if row and row[1]}
        # Some of torch's wheels had their metadata edited after their RECORD was written.
        for path in hashes.keys() & {name.replace("RECORD", "METADATA"), name.replace("RECORD", "WHEEL")}:
            hashes[path] = "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(archive.read(path)).digest()).decode()
    return hashes


def _records(recipe: Recipe, published: Path | None) -> tuple[ExpectedLayers | None, list[PushedImage]]:
    """What the project expects of this image, and its pushes. A published file replaces both."""
    key = recipe.tag, recipe.locks.platform
    pushes = [push for push in read_pushed(recipe.project, published) if (push.tag, push.platform) == key]
    record = None if published else read_expected(recipe.project).get(key)
    # `push` records whatever it uploads, so it cannot overrule a digest that was recorded on purpose.
    return record, [] if isinstance(record, ExpectedImage) else pushes


def check_local_digest(builder: Builder, recipe: Recipe, published: Path | None) -> Finding:
    record, pushes = _records(recipe, published)
    if not record and not pushes:
        return _unrecorded(recipe, published)
    if not builder.find_built(recipe):
        return Finding("digest", "skipped", "the image was built from different inputs than the current files")
    found = builder.digests_of(recipe)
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
    if not record or record.inputs != recipe.cell_step.digest:
        return Finding("digest", "skipped", f"the record is for different inputs; {same}")
    if len(shared) < len(found.layers) - 1:
        return Finding("digest", "skipped", f"no digest is recorded for your requirements and code; {same}")
    return Finding("digest", "ok", f"the {len(shared)} layers below the runtime are as recorded; its own has no record")


def _unrecorded(recipe: Recipe, published: Path | None) -> Finding:
    if published:
        return Finding("digest", "skipped", f"{published} has no {recipe.tag} for {recipe.locks.platform}")
    return Finding("digest", "skipped", f"no digest is recorded for {recipe.tag}; `torchkiln build --record` writes it")


def check_pushed_digest(recipe: Recipe, pinned: str, manifest: dict[str, object], published: Path | None) -> Finding:
    record, pushes = _records(recipe, published)
    known: list[ExpectedImage | PushedImage] = [record] if isinstance(record, ExpectedImage) else [*reversed(pushes)]
    if not known:
        return _unrecorded(recipe, published)
    digest, config = pinned.partition("@")[2], manifest.get("config")
    image_id = config.get("digest") if isinstance(config, dict) else None
    is_zstd = MEDIA_TYPES[Compression.ZSTD].layer in json.dumps(manifest)

    def stale(image: ExpectedImage | PushedImage) -> str:
        is_current = image.inputs == recipe.final_step.digest
        return "" if is_current else "; the record is for different inputs than the current files"

    for image in known:
        if digest == image.digest:
            return Finding("digest", "ok", f"{digest}, as recorded{stale(image)}")
        # The configuration names each layer by its hash, which an engine checks as it unpacks.
        was_zstd = isinstance(image, PushedImage) and image.pinned.endswith(f"-{Compression.ZSTD}")
        if is_zstd != was_zstd and image_id == image.image_id:
            return Finding("digest", "ok", f"the recorded configuration {image_id}, compressed otherwise{stale(image)}")
    return Finding("digest", "failed", f"{digest} is not the recorded {known[0].digest}{stale(known[0])}")


def check_rebuild(builder: Builder, recipe: Recipe) -> Finding:
    """The original image keeps its tag, whatever the result."""
    first = daemon.connect().inspect_image(recipe.tag)["Id"]
    held, second = f"{STAGE_REPOSITORY}:verify-{first[-12:]}", None
    daemon.connect().tag(first, *held.split(":"))
    try:
        second = replace(builder, no_cache=True).build(recipe).image_id
        if second == first:
            return Finding("rebuild", "ok", f"an uncached build has the same ID, {first}")
        return Finding("rebuild", "failed", first_difference(first, second, recipe, builder.store))
    finally:
        daemon.connect().tag(first, *recipe.tag.split(":"), force=True)
        daemon.remove(held)
        if second and second != first:
            daemon.remove(second)


def first_difference(first: str, second: str, recipe: Recipe, store: Store) -> str:
    one, other = (LayerStack.starting_at(image, recipe.locks.platform) for image in (first, second))
    number = next((n for n, pair in enumerate(zip(one.layers, other.layers, strict=False)) if len(set(pair)) > 1), None)
    if number is None and len(one.layers) == len(other.layers):
        every_key = sorted({*one.settings, *other.settings})
        keys = [key for key in every_key if one.settings.get(key) != other.settings.get(key)]
        return f"the layers are the same, and the configuration differs in {', '.join(keys) or 'its history'}"
    number = min(len(one.layers), len(other.layers)) if number is None else number
    before, after = (_listing(image, number, store) for image in (one, other))
    both = before | after
    name = max(one.names, other.names, key=len)[number]
    # Files before folders, whose times change with any file in them.
    for path in sorted(both, key=lambda path: (both[path]["is_folder"], path)):
        if path not in before or path not in after:
            return f"/{path} is only in the {'first' if path in before else 'second'} build (layer {name})"
        if differing := [key for key in before[path] if before[path][key] != after[path][key]]:
            return f"/{path} differs in its {', '.join(differing)} (layer {name})"
    return f"the layer {name} holds the same files, packed differently"


def _listing(image: LayerStack, number: int, store: Store) -> dict[str, dict[str, object]]:
    if not image.parent or number >= len(image.layers):
        return {}
    found = {}
    for _, layer in export_layers(image.parent, [number], store):
        with tarfile.open(layer) as archive:
            for member in archive:
                file = archive.extractfile(member) if member.isfile() else None
                contents = hashlib.file_digest(file, "sha256").digest() if file else member.linkname  # type: ignore[call-overload]
                status = {"mode": member.mode, "owner": (member.uid, member.gid), "time": member.mtime}
                found[member.name] = {"contents": contents, **status, "is_folder": member.isdir()}
    return found


def verify_local(
    builder: Builder, recipe: Recipe, checks: list[str], published: Path | None, *, rebuild: bool
) -> tuple[dict[str, object], list[Finding]]:
    if not (image := daemon.inspect(recipe.tag)):
        raise InputError(f"{recipe.tag} is not built.", "run `torchkiln build` with the same cell and options.")
    if not builder.find_built(recipe):
        other = f"{recipe.tag} was built from different inputs than the current files."
        if rebuild:
            raise InputError(other, "check out its commit, or build again.")
        progress.warn(other)
    inside = [name for name in checks if name != "digest"]
    findings = check_image(builder, recipe, inside) if inside else []
    if "digest" in checks:
        findings.append(check_local_digest(builder, recipe, published))
    if rebuild:
        findings.append(check_rebuild(builder, recipe))
    return {"image_id": image["Id"], "bytes": image["Size"]}, findings


def verify_pushed(
    builder: Builder, recipe: Recipe, reference: str, published: Path | None, cosign: Cosign | None
) -> tuple[dict[str, object], list[Finding]]:
    crane = Crane(builder.tool("crane"))
    try:
        # By digest, so that all checks see one image, even if its tag moves.
        pinned = re.sub(r"(:[^/@]*)?(@.*)?$", "", reference, count=1) + f"@{crane.digest(reference)}"
        manifest = json.loads(crane.manifest(pinned))
    except ClientError as failure:
        cause = f"cannot read {reference}: {failure.tail(1).removeprefix('Error: ')}"
        raise BuilderError(cause, "check the name, the network and `docker login`.") from None
    findings = [check_pushed_digest(recipe, pinned, manifest, published)]
    if cosign:
        findings.append(check_signature(cosign, pinned))
    elif findings[0].result == "skipped":
        raise InputError(
            f"there is nothing to compare {reference} with: {findings[0].detail}.",
            "record a digest, name a release's with --digests, or give --key.",
        )
    return {"image": pinned}, findings


def check_signature(cosign: Cosign, pinned: str) -> Finding:
    try:
        cosign.verify(pinned)
    except ClientError as failure:
        return Finding("signature", "failed", failure.tail(1).removeprefix("error during command execution: "))
    signer = cosign.identity or "this key"
    return Finding("signature", "ok", f"the digest is signed, and the SBOM attested, by {signer}")
