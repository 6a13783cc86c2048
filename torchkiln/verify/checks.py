"""Running `templates/scripts/verify` in the image, with what the locks say it should find."""

import base64
import csv
import hashlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.image import context
from torchkiln.image.builder import Builder
from torchkiln.image.recipe import Recipe
from torchkiln.lock import requests

CHECKS = ("files", "system", "pip", "imports", "architectures", "transformers", "triton", "nvcc", "train")
# Not root and with no name: what works for this user works for any.
_USER = "12345"


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "skipped", "failed"]
    detail: str


def check_image(builder: Builder, recipe: Recipe, checks: tuple[str, ...] = CHECKS) -> list[Finding]:
    builder.fetcher(recipe).fetch(recipe.wheels)
    scripts = recipe.project.templates / "scripts/verify"
    files: dict[str, bytes | Path] = {f"verify/{file.name}": file for file in scripts.iterdir() if file.is_file()}
    files["verify/expected.json"] = json.dumps(_expected(builder, recipe)).encode()
    client = daemon.connect()
    host = client.create_host_config(
        network_mode="none", read_only=True, tmpfs={"/tmp": "exec", "/workspace": "mode=1777"}
    )
    environment = {"KILN_SKIP_CHECK": "1", "HF_HUB_OFFLINE": "1", "HOME": "/tmp", "USER": "verify"}
    command = ["python", "/input/verify/main.py", *checks]
    options = {"user": _USER, "environment": environment, "volumes": ["/input"], "host_config": host}
    with progress.task(f"verify {recipe.tag}"), daemon.container(recipe.tag, command, **options) as container:
        client.put_archive(container, "/input", context.stream(files))
        client.start(container)
        if client.wait(container)["StatusCode"]:
            return [Finding("start", "failed", client.logs(container, tail=8).decode(errors="replace").strip())]
        return [Finding(**finding) for finding in json.loads(client.logs(container, stderr=False))]


def _expected(builder: Builder, recipe: Recipe) -> dict[str, Any]:
    locks = recipe.locks
    asked = requests.wheels(recipe.project, locks.cell, locks.flavor, locks.target).requirements
    return {
        "wheels": {
            wheel.name: {"version": wheel.version, "files": _record(context.verified(builder.store, wheel))}
            for wheel in recipe.wheels
        },
        "debs": {deb.name: deb.version for deb in locks.flavor_system.entries},
        "conda": {package.name: package.sha256 for package in locks.python.entries},
        "nvcc": bool(locks.nvcc),
        "asked_for": sorted({canonicalize_name(Requirement(text).name) for text in asked} | set(recipe.asked_for)),
    }


def _record(wheel: Path) -> dict[str, str]:
    """Hashes from the locked wheel itself, since the image's own RECORD could have been changed with its files."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/RECORD") and name.count("/") == 1)
        hashes = {row[0]: row[1] for row in csv.reader(archive.read(name).decode().splitlines()) if row and row[1]}
        # Some of torch's wheels had their metadata edited after their RECORD was written.
        for path in hashes.keys() & {name.replace("RECORD", "METADATA"), name.replace("RECORD", "WHEEL")}:
            hashes[path] = "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(archive.read(path)).digest()).decode()
    return hashes
