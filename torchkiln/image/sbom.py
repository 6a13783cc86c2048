"""An image's software bill of materials, in CycloneDX format. With no time or serial number, it is reproducible."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, urlencode

from torchkiln.clients import daemon
from torchkiln.lockfile import CondaPackage, Deb, Entry, Lock

SBOM_PATH = "/etc/torchkiln/sbom.cdx.json"
_UBUNTU = {"2.31": "20.04", "2.35": "22.04", "2.39": "24.04", "2.43": "26.04"}
_DEBIAN = {"2.28": "10", "2.31": "11", "2.36": "12", "2.41": "13"}
"""Each release by its glibc, which the lock of the system packages records."""


def write_sbom(tag: str, entries: Iterable[Entry], system: Lock[Deb]) -> bytes:
    distribution = system.metadata["distribution"]
    release = (_UBUNTU if distribution == "ubuntu" else _DEBIAN).get(system.metadata["glibc"], "unstable")
    packages = sorted(
        (_component(entry, distribution, release) for entry in set(entries)), key=lambda each: each["purl"]
    )
    os = {"bom-ref": "os", "type": "operating-system", "name": distribution, "version": release}
    os["properties"] = _properties({"syft:distro:id": distribution, "syft:distro:versionID": release})
    name, version = tag.split(":")
    bill = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": {"bom-ref": "image", "type": "container", "name": name, "version": version}},
        "components": [os, *packages],
        "dependencies": [
            {"ref": "image", "dependsOn": ["os", *(each["purl"] for each in packages if not _is_deb(each))]},
            {"ref": "os", "dependsOn": [each["purl"] for each in packages if _is_deb(each)]},
        ],
    }
    return json.dumps(bill, indent=1).encode() + b"\n"


def _component(entry: Entry, distribution: str, release: str) -> dict[str, Any]:
    name, version = quote(entry.name), quote(entry.version, safe=":")
    properties = {"torchkiln:bytes": str(entry.size)}
    if isinstance(entry, Deb):
        # Advisories name the source package, which is the folder in the archive's pool.
        source = entry.path.split("/")[-2]
        qualifiers = {"arch": re.findall(r"_([^_]+)\.deb$", entry.path)[0], "distro": f"{distribution}-{release}"}
        purl = f"pkg:deb/{distribution}/{name}@{version}?{urlencode(qualifiers | {'upstream': source})}"
        properties |= {"aquasecurity:trivy:SrcName": source, "aquasecurity:trivy:SrcVersion": entry.version}
    elif isinstance(entry, CondaPackage):
        purl = f"pkg:conda/{name}@{version}?build={quote(entry.filename.rpartition('-')[2].partition('.')[0])}"
    else:
        purl = f"pkg:pypi/{name}@{version}"
    described = {"bom-ref": purl, "type": "library", "name": entry.name, "version": entry.version, "purl": purl}
    return described | {"hashes": [{"alg": "SHA-256", "content": entry.sha256}], "properties": _properties(properties)}


def _properties(values: dict[str, str]) -> Any:
    return [{"name": name, "value": value} for name, value in values.items()]


def _is_deb(component: dict[str, Any]) -> bool:
    return bool(component["purl"].startswith("pkg:deb/"))


def read_sbom(image: str) -> bytes | None:
    return daemon.read_files(image, SBOM_PATH).get(SBOM_PATH)
