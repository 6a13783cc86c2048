"""Debian and Ubuntu: reading a system's archives and keys, and running apt.

apt gets a private state of its own, so it needs no root and changes nothing on the host.
"""

import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from debian.deb822 import Deb822

from torchkiln.clients import daemon, process
from torchkiln.errors import InputError, raise_if_disk_full, redact
from torchkiln.lockfile import Deb
from torchkiln.matrix.mirrors import Archive
from torchkiln.matrix.model import ARCHITECTURES, Platform

_PATHS = (
    "/usr/lib/os-release",
    "/etc/apt/sources.list",
    "/etc/apt/sources.list.d",
    "/etc/apt/trusted.gpg.d",
    "/usr/share/keyrings",
    "/var/lib/dpkg/status",
)
_DEBIAN_TEMPLATE = "usr/share/python-apt/templates/Debian.info"
HOST_ROOT = Path("/")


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
        daemon.inspect_or_pull(image)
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
def host_distribution() -> Distribution:
    return Distribution.of_folder(HOST_ROOT)


@functools.cache
def debian_distribution() -> Distribution:
    return (
        host_distribution()
        if host_distribution().name == "debian" and host_distribution().address("apt")
        else Distribution.of_image(stock_image())
    )


def debian_url(archive: Archive) -> str | None:
    """The URL of a Debian archive. On Ubuntu it comes from python-apt's templates."""
    template = HOST_ROOT / _DEBIAN_TEMPLATE
    if host_distribution().name != "debian" and template.is_file():
        suite = "{series}-security" if archive == "apt_security" else "{series}"
        for entry in template.read_text("utf-8").split("\n\n"):
            if f"Suite: {suite}\n" in entry and (found := re.search(r"^BaseURI: (\S+)", entry, re.MULTILINE)):
                return found[1]
    return debian_distribution().address(archive)


def with_debian_keys(files: Mapping[str, bytes]) -> Distribution | None:
    keys = {path: data for path, data in files.items() if Path(path).name.startswith("debian-archive-")}
    return Distribution({"/usr/lib/os-release": b"ID=debian", **keys}) if keys else None


HELPER = Path("/usr/lib/apt/apt-helper")
# The host's proxies and credentials still apply; its hooks, sources and pins do not.
_CONFIGURATION = """\
#clear APT::Update::Pre-Invoke; #clear APT::Update::Post-Invoke; #clear APT::Update::Post-Invoke-Success;
#clear APT::Architectures; #clear APT::Default-Release; #clear Acquire::IndexTargets::deb::DEP-11;
APT {{ Architecture "{architecture}"; Architectures "{architecture}"; Install-Recommends "false"; }};
APT::Sandbox::User "root"; APT::Update::Error-Mode "any"; Debug::NoLocking "true";
Acquire {{ Languages "none"; ForceHash "SHA256"; Retries "2"; }};
Dir::State "{folder}"; Dir::State::status "{folder}/status"; Dir::Cache "{folder}";
Dir::Cache::pkgcache "pkgcache.bin"; Dir::Cache::srcpkgcache "";
Dir::Etc::sourcelist "{folder}/sources.list"; Dir::Etc::sourceparts "{folder}/none";
Dir::Etc::preferences "{folder}/no-pins"; Dir::Etc::preferencesparts "{folder}/none";
Dir::Etc::trusted "{folder}/no-keys.gpg"; Dir::Etc::trustedparts "{folder}/keys";
"""


def host_has_apt() -> bool:
    return HELPER.exists()


def _run(command: Sequence[str], folder: Path) -> str:
    if host_has_apt():
        return process.run(command, cwd=folder)
    daemon.inspect_or_pull(stock_image())
    status, output = daemon.run(
        stock_image(),
        list(command),
        entrypoint=[""],
        user=f"{os.getuid()}:{os.getgid()}",
        environment={name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")},
        host={"binds": {str(folder): {"bind": str(folder), "mode": "rw"}}, "network_mode": "host"},
    )
    if status:
        raise_if_disk_full(output, f"writing to {folder}")
        raise process.ClientError(output)
    return output


class Resolver:
    """Answers "which files would this install need?" for one release and platform."""

    def __init__(
        self,
        folder: Path,
        *,
        addresses: Mapping[Archive, str],
        suite: str,
        platform: Platform,
        keys_from: Distribution,
        installed: bytes = b"",
    ) -> None:
        self._folder, self._addresses = folder, addresses
        for name in ("lists/partial", "archives/partial", "keys", "none"):
            (folder / name).mkdir(parents=True)
        for name, key in keys_from.keyrings.items():
            (folder / "keys" / name).write_bytes(key)
        suites = {
            "apt": [f"{suite} main", f"{suite}-updates main"],
            "apt_security": [f"{suite}-security main"],
            "ubuntu": [f"{suite}{pocket} main universe" for pocket in ("", "-updates", "-security")],
        }
        sources = (f"deb {url} {line}\n" for archive, url in addresses.items() for line in suites[archive])
        (folder / "sources.list").write_text("".join(sources))
        (folder / "status").write_bytes(installed)
        configuration = _CONFIGURATION.format(architecture=ARCHITECTURES[platform], folder=folder)
        (folder / "apt.conf").write_text(configuration.replace("; #clear", ";\n#clear"))
        self._apt_get("update")

    def _apt_get(self, *arguments: str) -> str:
        return _run(["apt-get", "-c", str(self._folder / "apt.conf"), "-qq", *arguments], self._folder)

    def resolve(self, packages: Iterable[str]) -> list[Deb]:
        output = self._apt_get("install", "--print-uris", "--no-remove", "--", *packages)
        found = []
        for url, file, size, sha256 in re.findall(r"^'(.+)' (\S+) (\d+) SHA256:(\w+)$", output, re.MULTILINE):
            name, version, _ = unquote(file).split("_")
            top, pool, rest = unquote(url).rpartition("/pool/")
            archive = next(key for key, address in self._addresses.items() if _same_url(address, top))
            found.append(Deb(name, version, pool[1:] + rest, int(size), sha256, archive))
        return sorted(found, key=lambda deb: deb.name)


def _same_url(one: str, other: str) -> bool:
    def bare(url: str) -> str:
        return re.sub(r":/+(\*\*\*@)?", ":/", redact(unquote(url))).rstrip("/")

    return bare(one) == bare(other)


def download(address: str, debs: Iterable[Deb], folder: Path) -> None:
    """Fetch `debs` into `folder`, named by hash. A partial download there is resumed."""
    options = ["APT::Sandbox::User=root", "Acquire::Retries=3"]
    parts = urlsplit(address)
    host = parts.netloc.rpartition("@")[2]
    with tempfile.NamedTemporaryFile("w", dir=folder) as logins:
        # In a private file, since a command line is visible to every user.
        if parts.username:
            login = f"login {unquote(parts.username)} password {unquote(parts.password or '')}"
            print(f"machine {parts.scheme}://{host} {login}", file=logins, flush=True)
            options.append(f"Dir::Etc::netrc={logins.name}")
            address = parts._replace(netloc=host).geturl()
        command = [str(HELPER), *(word for option in options for word in ("-o", option)), "download-file"]
        for deb in debs:
            command += [f"{address.rstrip('/')}/{quote(deb.path)}", str(folder / deb.sha256), f"SHA256:{deb.sha256}"]
        _run(command, folder)
