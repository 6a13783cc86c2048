"""The three kinds of locked file. Each names exactly one file, so no mirror or tool has a choice left."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self, cast

from packaging.utils import parse_wheel_filename

from torchkiln.clients.distribution import Archive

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
    def parse(cls, match: re.Match[str]) -> Self:
        return cls(match["name"], match["version"], match["path"], int(match["size"]), match["sha256"])


@dataclass(frozen=True)
class Wheel(Entry):
    """Written as pip-tools writes a pin, so that `pip install --require-hashes -r` takes the lock as it is."""

    pattern = rf"{_PIN} \\\n\s+{_HASH}\n\s+# {_PATH} (?P<size>\d+)"

    def format(self) -> str:
        return f"{self.pin} \\\n    --hash=sha256:{self.sha256}\n    # {self.path} {self.size}"

    @classmethod
    def parse(cls, match: re.Match[str]) -> Self:
        name, version, _, _ = parse_wheel_filename(match["path"])
        if (name, str(version)) != (match["name"], match["version"]):
            raise ValueError(f"{match['name']}=={match['version']} is not the file named below it")
        return super().parse(match)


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
    def parse(cls, match: re.Match[str]) -> Self:
        fields = (match["name"], match["version"], match["path"], int(match["size"]), match["sha256"])
        return cls(*fields, cast(Archive, match["archive"]), bool(match["seed"]))
