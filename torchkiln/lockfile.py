"""A lock file: its entries, and a digest of the inputs that they were resolved from.

Each entry names exactly one file, so no mirror or tool has a choice left.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from packaging.utils import parse_wheel_filename

from torchkiln.errors import InputError
from torchkiln.files import read_text, sha256_json, write_text
from torchkiln.matrix.mirrors import Archive

_HASH = r"--hash=sha256:(?P<sha256>[0-9a-f]{64})"
_PIN = r"(?P<name>[\w+.-]+)==(?P<version>[\w+.:~!-]+)"
_PATH = r"(?P<path>\w[\w+.:~!%/-]*)"


@dataclass(frozen=True)
class Entry:
    name: str
    version: str
    path: str
    """Relative to the archive or channel; for a wheel, its file name."""
    size: int
    """In bytes; 0 where the index did not say."""
    sha256: str

    pattern: ClassVar[str]

    @property
    def filename(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    def format(self) -> str:
        return f"{self.pin} {self.path} {self.size} --hash=sha256:{self.sha256}"

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return cls(size=int(fields.pop("size")), **fields)


@dataclass(frozen=True)
class Wheel(Entry):
    """Written as pip-tools writes a pin, so that `pip install --require-hashes -r` takes the lock as it is."""

    pattern = rf"{_PIN} \\\n\s+{_HASH}\n\s+# {_PATH} (?P<size>\d+)"

    def format(self) -> str:
        return f"{self.pin} \\\n    --hash=sha256:{self.sha256}\n    # {self.path} {self.size}"

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        wheel = super().parse(fields)
        if wheel != cls.named(wheel.path, wheel.size, wheel.sha256):
            raise ValueError(f"{wheel.pin} is not the file named below it")
        return wheel

    @classmethod
    def named(cls, filename: str, size: int, sha256: str) -> Self:
        name, version, _, _ = parse_wheel_filename(filename)
        return cls(name, str(version), filename, size, sha256)


@dataclass(frozen=True)
class CondaPackage(Entry):
    pattern = rf"{_PIN} {_PATH} (?P<size>\d+) {_HASH}"


@dataclass(frozen=True)
class Deb(Entry):
    archive: Archive
    seed: bool = False
    """Unpacked on the host, to give the build a dpkg and an apt to run."""

    pattern = rf"{_PIN} {_PATH} (?P<size>\d+) {_HASH} (?P<archive>apt_security|apt|ubuntu)(?P<seed> seed)?"

    def format(self) -> str:
        return f"{super().format()} {self.archive}{' seed' if self.seed else ''}"

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return super().parse(fields | {"seed": bool(fields["seed"])})


FORMAT = "1"
E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Lock(Generic[E]):
    inputs: str
    entries: tuple[E, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Header values for dependent locks and the build, such as the base's glibc."""

    @property
    def pins(self) -> list[str]:
        return [entry.pin for entry in self.entries]

    @property
    def digest(self) -> str:
        return sha256_json([sorted(entry.sha256 for entry in self.entries), dict(self.metadata)])

    def difference(self, other: "Lock[E]") -> tuple[E, ...]:
        have = {entry.sha256 for entry in other.entries}
        return tuple(entry for entry in self.entries if entry.sha256 not in have)


def write_lock(path: Path, lock: Lock[E]) -> None:
    header = {"format": FORMAT, "inputs": lock.inputs, **lock.metadata}
    lines = ["# Written by `torchkiln lock`; do not edit.", *(f"# {key}: {value}" for key, value in header.items())]
    lines += [entry.format() for entry in sorted(lock.entries, key=lambda entry: entry.name)]
    write_text(path, "\n".join(lines) + "\n")


def read_lock(path: Path, kind: type[E]) -> Lock[E]:
    text = read_text(path)
    metadata = dict(re.findall(r"^# ([\w-]+): (.*?)\s*$", text, re.MULTILINE))
    if metadata.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"{path} is a lock of format {metadata['format']}, from a later release.", "upgrade torchkiln."
        )
    pattern = re.compile(rf"^{kind.pattern}[ \t]*$", re.MULTILINE)
    try:
        if stray := re.search(r"^[ \t]*[^#\s].*", pattern.sub("", text), re.MULTILINE):
            raise ValueError(f"cannot read {stray[0].strip()[:80]!r}")
        if not {"format", "inputs"} <= set(metadata):
            raise ValueError("its header is missing")
        entries = tuple(kind.parse(match.groupdict()) for match in pattern.finditer(text))
    except ValueError as error:
        raise InputError(
            f"the lock {path} is damaged: {error}.", "restore it from git, or delete it and run `torchkiln lock`."
        ) from None
    del metadata["format"]
    return Lock(metadata.pop("inputs"), entries, metadata)
