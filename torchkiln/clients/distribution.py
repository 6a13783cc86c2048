"""Reading a Debian or Ubuntu system's release, archives, keys and installed packages."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from debian.deb822 import Deb822

from torchkiln.clients import daemon
from torchkiln.errors import InputError

Archive = Literal["apt", "apt_security", "ubuntu"]
_PATHS = (
    "/usr/lib/os-release",
    "/etc/apt/sources.list",
    "/etc/apt/sources.list.d",
    "/etc/apt/trusted.gpg.d",
    "/usr/share/keyrings",
    "/var/lib/dpkg/status",
)
_DEBIAN_TEMPLATE = "usr/share/python-apt/templates/Debian.info"
HOST = Path("/")


@dataclass(frozen=True)
class Distribution:
    files: Mapping[str, bytes]

    @classmethod
    def of_folder(cls, root: Path) -> "Distribution":
        tops = [root / path.lstrip("/") for path in _PATHS]
        files = (file for top in tops for file in (top, *top.glob("*")) if file.is_file() and os.access(file, os.R_OK))
        return cls({f"/{file.relative_to(root)}": file.read_bytes() for file in files})

    @classmethod
    def of_image(cls, image: str) -> "Distribution":
        daemon.require(image)
        found = cls(daemon.read_files(image, *_PATHS))
        if found.name not in ("debian", "ubuntu"):
            raise InputError(f"{image} is neither Debian nor Ubuntu.", "name a Debian or Ubuntu image as image.base.")
        return found

    def _release(self, key: str) -> str:
        text = self.files.get("/usr/lib/os-release", b"").decode()
        return "".join(re.findall(rf'^{key}="?([\w.-]+)', text, re.MULTILINE))

    @property
    def name(self) -> str:
        return self._release("ID")

    @property
    def codename(self) -> str:
        return self._release("VERSION_CODENAME")

    @property
    def status(self) -> bytes:
        return self.files.get("/var/lib/dpkg/status", b"")

    @property
    def keyrings(self) -> dict[str, bytes]:
        """Only the distribution's own keys: a vendor's key must not vouch for the base."""
        own = (path for path in self.files if re.search(r"/(debian|ubuntu)-[^/]*\.(gpg|asc)$", path))
        return {Path(path).name: self.files[path] for path in own if "removed" not in path}

    def address(self, archive: Archive) -> str | None:
        """Where this system's apt is set to find `archive`."""
        suite = f"{self.codename}-security" if archive == "apt_security" else self.codename
        return next((url for url, suites, parts in self._sources() if suite in suites and "main" in parts), None)

    def _sources(self) -> Iterator[tuple[str, list[str], list[str]]]:
        own_first = sorted(self.files, key=lambda path: (Path(path).stem not in ("sources", self.name), path))
        for path in own_first:
            if path.endswith(".list"):
                line = r"^\s*deb\s+(?:\[.*?\]\s*)?(\S+)\s+(\S+)[ \t]+([^#\n]*)"
                for url, suite, parts in re.findall(line, self.files[path].decode(), re.MULTILINE):
                    yield url, [suite], parts.split()
            elif path.endswith(".sources"):
                for entry in Deb822.iter_paragraphs(self.files[path].decode(), use_apt_pkg=False):
                    if "URIs" in entry and entry.get("Enabled", "yes") != "no":
                        yield entry["URIs"].split()[0], entry["Suites"].split(), entry.get("Components", "").split()


def stock_image() -> str:
    """The image that provides apt, its keys and its default URLs on a host that lacks them."""
    return os.environ.get("TORCHKILN_DEBIAN_IMAGE", "debian:bookworm-slim")


@functools.cache
def host() -> Distribution:
    return Distribution.of_folder(HOST)


@functools.cache
def debian() -> Distribution:
    return host() if host().name == "debian" and host().address("apt") else Distribution.of_image(stock_image())


def debian_address(archive: Archive) -> str | None:
    """The URL of a Debian archive. On Ubuntu it comes from python-apt's templates."""
    template = HOST / _DEBIAN_TEMPLATE
    if host().name != "debian" and template.is_file():
        suite = "{series}-security" if archive == "apt_security" else "{series}"
        for entry in template.read_text("utf-8").split("\n\n"):
            if f"Suite: {suite}\n" in entry and (found := re.search(r"^BaseURI: (\S+)", entry, re.MULTILINE)):
                return found[1]
    return debian().address(archive)


def with_debians_keys(files: Mapping[str, bytes]) -> Distribution | None:
    keys = {path: data for path, data in files.items() if Path(path).name.startswith("debian-archive-")}
    return Distribution({"/usr/lib/os-release": b"ID=debian", **keys}) if keys else None
