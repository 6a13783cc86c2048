"""The image's software bill of materials (SBOM), in CycloneDX format."""

import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from torchkiln.clients import daemon
from torchkiln.files import write_text
from torchkiln.lock.entries import CondaPackage, Deb, Entry
from torchkiln.matrix.project import Project

PATH = "/etc/torchkiln/sbom.cdx.json"


def document(tag: str, entries: Iterable[Entry], distribution: str) -> bytes:
    """The SBOM has no timestamp or serial number, since it is part of a reproducible image."""

    def component(entry: Entry) -> dict[str, object]:
        kind = (
            f"deb/{distribution}" if isinstance(entry, Deb) else "conda" if isinstance(entry, CondaPackage) else "pypi"
        )
        purl = f"pkg:{kind}/{quote(entry.name)}@{quote(entry.version, safe=':')}"
        hashes = [{"alg": "SHA-256", "content": entry.sha256}]
        return {"type": "library", "name": entry.name, "version": entry.version, "purl": purl, "hashes": hashes}

    name, version = tag.split(":")
    bill = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": {"type": "container", "name": name, "version": version}},
        "components": sorted(map(component, set(entries)), key=lambda item: str(item["purl"])),
    }
    return json.dumps(bill, indent=1).encode() + b"\n"


def read(image: str) -> bytes | None:
    return daemon.read_files(image, PATH).get(PATH)


def export(project: Project, tag: str) -> Path:
    path = project.root / "sbom" / f"{tag.replace(':', '-')}.cdx.json"
    write_text(path, (read(tag) or b"").decode())
    return path
