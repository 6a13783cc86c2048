"""Is what is installed what the locks name?"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from outcome import fail_on

SITE = Path(sysconfig.get_path("purelib"))
RUNTIME = "torchkiln-runtime"
CHUNK_BYTES = 2**22


def _scan(path: Path, names: list[bytes]) -> tuple[bytes, set[bytes]]:
    """The file's SHA-256 and, for a program or library, which of `names` it holds."""
    digest, found, tail = hashlib.sha256(), set(), b""
    with path.open("rb") as file:
        wanted = names if file.peek(4).startswith(b"\x7fELF") else []
        for chunk in iter(lambda: file.read(CHUNK_BYTES), b""):
            digest.update(chunk)
            if wanted:
                window, tail = tail + chunk, chunk[-100:]
                found |= {name for name in wanted if name in window}
    return digest.digest(), found


def _as_record(digest: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def files(expected: dict[str, Any]) -> str:
    slimmed = {item["file"]: item["action"] for item in expected["manifest"]["slimmed"]}
    installed = {
        re.sub(r"[-_.]+", "-", dist.metadata["Name"]).lower(): dist for dist in metadata.distributions(path=[str(SITE)])
    }
    wheels = expected["wheels"]
    faults = [f"{name} is not in the lock" for name in sorted(set(installed) - set(wheels) - {RUNTIME})]
    faults += [
        f"{name} is {installed[name].version if name in installed else 'missing'}, not {wheel['version']}"
        for name, wheel in wheels.items()
        if name not in installed or installed[name].version != wheel["version"]
    ]
    # Two wheels may hold one path; then either's file is right.
    recorded: dict[str, set[str]] = {}
    locked: dict[str, set[str]] = {}
    for dist in installed.values():
        for row in (dist.read_text("RECORD") or "").splitlines():
            path, digest, _ = row.rsplit(",", 2)
            recorded.setdefault(path.strip('"'), set()).add(digest)
    for wheel in wheels.values():
        for path, digest in wheel["files"].items():
            # Scripts and data move when installed, and get a new first line: the image's RECORD speaks for them.
            path = re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", path)
            if not re.match(r"[^/]+\.data/", path) and path not in slimmed:
                locked.setdefault(path, set()).add(digest.rstrip("="))
    removed = [Path(path).name for path, action in slimmed.items() if action == "remove" and ".so" in path]
    names = sorted({name.partition(".so")[0].encode() for name in removed})

    def judge(path: str) -> list[str]:
        if not (SITE / path).is_file():
            return [f"{path} is missing"]
        digest, named = _scan(SITE / path, names)
        changed = [] if {"", _as_record(digest)} & (locked.get(path) or recorded[path]) else [f"{path} has changed"]
        return changed + [f"{path} names {name.decode()}, which was removed" for name in sorted(named)]

    # Bytecode is compiled in the build, also where a wheel brings some.
    paths = sorted(path for path in {*locked, *recorded} if "__pycache__" not in path)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faults += [fault for found in pool.map(judge, paths) for fault in found]
    owned = {*paths, *(os.path.relpath(path, SITE) for path in _conda_files())}
    present = (os.path.relpath(Path(top, name), SITE) for top, _, inside in os.walk(SITE) for name in inside)
    faults += [f"{path} belongs to no package" for path in present if path not in owned and "__pycache__" not in path]
    fail_on(faults)
    return f"{len(paths):,} files of {len(wheels)} wheels match; no binary names the {len(removed)} removed libraries"


def _conda_records() -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in Path(sys.prefix, "conda-meta").glob("*.json")]


def _conda_files() -> dict[Path, str | None]:
    paths = (item for record in _conda_records() for item in record["paths_data"]["paths"])
    return {Path(sys.prefix, item["_path"]): item.get("sha256_in_prefix") for item in paths}


def system(expected: dict[str, Any]) -> str:
    listing = subprocess.check_output(["dpkg-query", "--show", "--showformat=${Package} ${Version}\n"], text=True)
    debs = dict(line.split() for line in listing.splitlines() if len(line.split()) == 2)
    faults = [
        f"{name} is {debs.get(name)}, not {version}"
        for name, version in expected["debs"].items()
        if debs.get(name) != version
    ]
    # Changed contents only: documents are left out on purpose, and settings (c) are there to be changed.
    audit = subprocess.run(["dpkg", "--verify"], capture_output=True, text=True, check=False).stdout
    faults += [f"{path} has changed" for path in re.findall(r"^..5\S*   (/.*)", audit, re.MULTILINE)]
    conda = {record["name"]: record["sha256"] for record in _conda_records()}
    faults += [
        f"{name} is not the locked one"
        for name in {*conda, *expected["conda"]}
        if conda.get(name) != expected["conda"].get(name)
    ]
    for path, sha256 in _conda_files().items():
        if sha256 and path.suffix != ".pyc" and not path.is_symlink() and _scan(path, [])[0].hex() != sha256:
            faults.append(f"{path} has changed")
    fail_on(faults)
    return f"{len(expected['debs'])} system packages and {len(conda)} of Python's match"
