"""Resolving system packages."""

import re
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from debian.debfile import DebFile

from torchkiln import digests
from torchkiln.clients import apt, daemon, distribution
from torchkiln.clients.distribution import Archive, Distribution
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.lock.attempts import first_answer
from torchkiln.lock.entries import Deb
from torchkiln.lock.file import Lock, read_lock
from torchkiln.lock.requests import DebRequest
from torchkiln.matrix.mirrors import Mirror, Mirrors, expand
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import SHIPPED, host_platform

# usr-is-merged keeps out usrmerge and its Perl; the seed is laid out merged from the start.
_SEED = ("?essential", "apt", "mawk", "?exact-name(usr-is-merged)")


def origin(request: DebRequest, mirrors: Mirrors, store: Store) -> Distribution:
    """The system whose keys apply."""
    if request.base:
        return Distribution.of_image(request.base)
    host = distribution.host()
    if host.name == "debian" or not apt.host_has_apt():
        return distribution.debian()
    # On Ubuntu, without Docker Hub.
    keys = _locked_keys(mirrors, store) or host.files
    return distribution.with_debians_keys(keys) or distribution.debian()


def _locked_keys(mirrors: Mirrors, store: Store) -> dict[str, bytes]:
    """Debian's keys are a package of the base, whose hash torchkiln's own lock vouches for."""
    lock = read_lock(SHIPPED / f"lockfiles/system/{BASE_FLAVOR}-{host_platform()}.txt", Deb)
    package = next(entry for entry in lock.entries if entry.name == "debian-archive-keyring")
    for named in mirrors.addresses(package.archive):
        if not store.has(package.sha256):
            with store.scratch() as folder, suppress(ClientFailure):
                apt.download(address(package.archive, named, None), [(package.path, package.sha256)], folder)
                store.add(folder / package.sha256, package.sha256)
    if not store.has(package.sha256):
        return {}
    with DebFile(store.verified(package.sha256, package.filename)) as deb:
        files = deb.data.tgz()
        return {str(each.name): file.read() for each in files if each.isfile() and (file := files.extractfile(each))}


def address(archive: Archive, named: str | None, base: str | None) -> str:
    if named:
        return expand(named)
    if found := Distribution.of_image(base).address(archive) if base else distribution.debian_address(archive):
        return found
    raise InputError(
        f"apt's sources in {base or 'this machine'} have no URL for the {archive} archive.",
        f"use --mirror with a profile that sets `{archive}`.",
    )


def base_identity(image: dict[str, Any]) -> str:
    return digests.of_value(image["RootFS"]["Layers"])


def resolve_debs(request: DebRequest, mirrors: Mirrors, store: Store) -> Lock[Deb]:
    """Always the archive's current versions, since it serves no others."""
    system = origin(request, mirrors, store)
    archives: tuple[Archive, ...] = ("ubuntu",) if system.name == "ubuntu" else ("apt", "apt_security")

    def ask(profile: Mirror) -> tuple[Deb, ...]:
        with store.scratch() as folder:
            resolver = apt.Resolver(
                folder,
                addresses={name: address(name, getattr(profile, name), request.base) for name in archives},
                suite=system.codename if request.base else request.suite,
                platform=request.platform,
                trusting=system,
                installed=system.status if request.base else b"",
            )
            seed_names = () if request.base else _SEED
            seed = {candidate.name for candidate in resolver.resolve(seed_names)}
            below = [pin.partition("==")[0] for pin in request.below]
            found = resolver.resolve([*seed_names, *below, *request.packages])
        return tuple(Deb(**asdict(candidate), seed=candidate.name in seed) for candidate in found)

    try:
        entries = first_answer(mirrors.profiles, ask)
    except ClientFailure as failure:
        if unknown := re.findall(r"Unable to locate package (\S+)|'(\S+)' has no installation", failure.output):
            names = ", ".join("".join(match) for match in unknown)
            raise InputError(f"apt has no package {names}.", "fix the `apt` list in the matrix.") from None
        raise BuilderError(
            f"apt could not resolve the system packages:\n{failure.tail()}", "check the network, or use --mirror."
        ) from None
    installed = re.findall(r"^Package: libc6\n(?:.+\n)*?Version: (.+)", system.status.decode(), re.MULTILINE)
    glibc = next((entry.version for entry in entries if entry.name == "libc6"), "") or installed[0]
    facts = {"distribution": system.name, "glibc": glibc.partition("-")[0]}
    if request.base:
        facts["base"] = base_identity(daemon.require(request.base))
    return Lock(request.inputs, entries, facts)
