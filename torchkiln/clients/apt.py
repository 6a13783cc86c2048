"""apt, with a private state of its own: it needs no root and changes nothing on the host."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from torchkiln.clients import daemon, process
from torchkiln.clients.distribution import Archive, Distribution, stock_image
from torchkiln.errors import raise_if_disk_full, redact
from torchkiln.matrix.model import Platform

HELPER = Path("/usr/lib/apt/apt-helper")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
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


@dataclass(frozen=True)
class Candidate:
    name: str
    version: str
    archive: Archive
    path: str
    size: int
    sha256: str


def host_has_apt() -> bool:
    return HELPER.exists()


def _run(command: Sequence[str], folder: Path) -> str:
    if host_has_apt():
        return process.run(command, cwd=folder)
    daemon.require(stock_image())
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
        raise process.ClientFailure(output)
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
        trusting: Distribution,
        installed: bytes = b"",
    ) -> None:
        self._folder, self._addresses = folder, addresses
        for name in ("lists/partial", "archives/partial", "keys", "none"):
            (folder / name).mkdir(parents=True)
        for name, key in trusting.keyrings.items():
            (folder / "keys" / name).write_bytes(key)
        suites = {
            "apt": [f"{suite} main", f"{suite}-updates main"],
            "apt_security": [f"{suite}-security main"],
            "ubuntu": [f"{suite}{pocket} main universe" for pocket in ("", "-updates", "-security")],
        }
        sources = (f"deb {url} {line}\n" for archive, url in addresses.items() for line in suites[archive])
        (folder / "sources.list").write_text("".join(sources))
        (folder / "status").write_bytes(installed)
        configuration = _CONFIGURATION.format(architecture=_ARCHITECTURES[platform], folder=folder)
        (folder / "apt.conf").write_text(configuration.replace("; #clear", ";\n#clear"))
        self._apt_get("update")

    def _apt_get(self, *arguments: str) -> str:
        return _run(["apt-get", "-c", str(self._folder / "apt.conf"), "-qq", *arguments], self._folder)

    def resolve(self, packages: Iterable[str]) -> list[Candidate]:
        output = self._apt_get("install", "--print-uris", "--no-remove", "--", *packages)
        found = []
        for url, file, size, sha256 in re.findall(r"^'(.+)' (\S+) (\d+) SHA256:(\w+)$", output, re.MULTILINE):
            name, version, _ = unquote(file).split("_")
            top, pool, rest = unquote(url).rpartition("/pool/")
            archive = next(key for key, address in self._addresses.items() if _same_place(address, top))
            found.append(Candidate(name, version, archive, pool[1:] + rest, int(size), sha256))
        return sorted(found, key=lambda candidate: candidate.name)


def _same_place(one: str, other: str) -> bool:
    def bare(url: str) -> str:
        return re.sub(r":/+(\*\*\*@)?", ":/", redact(unquote(url))).rstrip("/")

    return bare(one) == bare(other)


def download(address: str, files: Iterable[tuple[str, str]], folder: Path) -> None:
    """Fetch (path, SHA-256) pairs into `folder`, named by hash. A partial download there is resumed."""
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
        for path, sha256 in files:
            command += [f"{address.rstrip('/')}/{quote(path)}", str(folder / sha256), f"SHA256:{sha256}"]
        _run(command, folder)
