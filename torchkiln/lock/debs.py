"""Resolving system packages."""

import re
from dataclasses import asdict
from typing import Any

from torchkiln import digests
from torchkiln.clients import apt, daemon, distribution
from torchkiln.clients.distribution import Archive, Distribution
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.lock.attempts import first_answer
from torchkiln.lock.entries import Deb
from torchkiln.lock.file import Lock
from torchkiln.lock.requests import DebRequest
from torchkiln.matrix.mirrors import Mirror, Mirrors, expand

# usr-is-merged keeps out usrmerge and its Perl; the seed is laid out merged from the start.
_SEED = ("?essential", "apt", "mawk", "?exact-name(usr-is-merged)")


def origin(base: str | None) -> Distribution:
    """The system whose keys and default addresses apply."""
    return Distribution.of_image(base) if base else distribution.debian()


def address(archive: Archive, named: str | None, base: str | None) -> str:
    if found := (named and expand(named)) or origin(base).address(archive):
        return found
    raise InputError(
        f"apt's sources in {base or 'this machine'} name no address for the {archive} archive.",
        f"use --mirror with a profile that sets `{archive}`.",
    )


def base_identity(image: dict[str, Any]) -> str:
    return digests.of_value(image["RootFS"]["Layers"])


def resolve_debs(request: DebRequest, mirrors: Mirrors, store: Store) -> Lock[Deb]:
    """Always the archive's current versions, since it serves no others."""
    system = origin(request.base)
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
            raise InputError(f"apt has no package {names}.", "mend the `apt` list in the matrix.") from None
        raise BuilderError(
            f"apt could not resolve the system packages:\n{failure.tail()}", "check the network, or use --mirror."
        ) from None
    installed = re.findall(r"^Package: libc6\n(?:.+\n)*?Version: (.+)", system.status.decode(), re.MULTILINE)
    glibc = next((entry.version for entry in entries if entry.name == "libc6"), "") or installed[0]
    facts = {"distribution": system.name, "glibc": glibc.partition("-")[0]}
    if request.base:
        facts["base"] = base_identity(daemon.require(request.base))
    return Lock(request.inputs, entries, facts)
