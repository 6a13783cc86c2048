"""SHA-256 digests, which identify files, locks and build steps."""

import hashlib
import json
from pathlib import Path


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_value(value: object) -> str:
    return of_bytes(json.dumps(value, sort_keys=True).encode())
