"""Resolving system, conda and Python packages, and updating lock files with as few changed pins as possible."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from debian.debfile import DebFile
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from torchkiln import progress
from torchkiln.clients import apt, conda, daemon
from torchkiln.clients.apt import Distribution
from torchkiln.clients.process import ClientError, try_mirrors
from torchkiln.clients.pypi import (
    ALL_PACKAGES,
    Indexes,
    SourceOnlyError,
    Target,
    compatible_files,
    indexes_for,
    list_wheels,
    pip_download,
    pip_tools_python,
    pip_tools_resolve,
    uv_confirm,
    uv_resolve,
)
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import sha256_json
from torchkiln.lock.requests import CondaRequest, DebRequest, Request, WheelRequest, read_current, read_existing
from torchkiln.lockfile import CondaPackage, Deb, E, Lock, Wheel, read_lock, write_lock
from torchkiln.matrix.mirrors import Archive, Mirror, Mirrors, expand_variables
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import BUILT_IN_ROOT, host_platform

# usr-is-merged keeps out usrmerge and its Perl; the seed is laid out merged from the start.
_SEED = ("?essential", "apt", "mawk", "?exact-name(usr-is-merged)")
FAR_RELEASES = 4
"""No package falls back by so many minor versions unasked."""
Resolver = Literal["uv", "pip-tools"]


def trusted_distribution(request: DebRequest, mirrors: Mirrors, store: Store) -> Distribution:
    """The system whose keys apply."""
    if request.base:
        return Distribution.of_image(request.base)
    host = apt.host_distribution()
    if host.name == "debian" or not apt.host_has_apt():
        return apt.debian_distribution()
    # On Ubuntu, without Docker Hub.
    keys = _locked_keys(mirrors, store) or host.files
    return apt.with_debian_keys(keys) or apt.debian_distribution()


def _locked_keys(mirrors: Mirrors, store: Store) -> dict[str, bytes]:
    """Debian's keys are a package of the base, whose hash torchkiln's own lock vouches for."""
    lock = read_lock(BUILT_IN_ROOT / f"lockfiles/system/{BASE_FLAVOR}-{host_platform()}.txt", Deb)
    package = next(entry for entry in lock.entries if entry.name == "debian-archive-keyring")
    for named in mirrors.addresses(package.archive):
        if not store.has(package.sha256):
            with store.scratch() as folder, suppress(ClientError):
                apt.download(archive_url(package.archive, named, None), [package], folder)
                store.add(folder / package.sha256, package.sha256)
    if not store.has(package.sha256):
        return {}
    with DebFile(store.verified(package)) as deb:
        files = deb.data.tgz()
        return {str(each.name): file.read() for each in files if each.isfile() and (file := files.extractfile(each))}


def archive_url(archive: Archive, named: str | None, base: str | None) -> str:
    if named:
        return expand_variables(named)
    if found := Distribution.of_image(base).address(archive) if base else apt.debian_url(archive):
        return found
    raise InputError(
        f"apt's sources in {base or 'this machine'} have no URL for the {archive} archive.",
        f"use --mirror with a profile that sets `{archive}`.",
    )


def base_digest(image: dict[str, Any]) -> str:
    return sha256_json(image["RootFS"]["Layers"])


def resolve_debs(request: DebRequest, mirrors: Mirrors, store: Store) -> Lock[Deb]:
    """Always the archive's current versions, since it serves no others."""
    system = trusted_distribution(request, mirrors, store)
    archives: tuple[Archive, ...] = ("ubuntu",) if system.name == "ubuntu" else ("apt", "apt_security")

    def attempt(profile: Mirror) -> tuple[Deb, ...]:
        with store.scratch() as folder:
            resolver = apt.Resolver(
                folder,
                addresses={name: archive_url(name, getattr(profile, name), request.base) for name in archives},
                suite=system.codename if request.base else request.suite,
                platform=request.platform,
                keys_from=system,
                installed=system.status if request.base else b"",
            )
            seed_names = () if request.base else _SEED
            seed = {deb.name for deb in resolver.resolve(seed_names)}
            below = [pin.partition("==")[0] for pin in request.below]
            found = resolver.resolve([*seed_names, *below, *request.packages])
        return tuple(replace(deb, seed=deb.name in seed) for deb in found)

    try:
        entries = try_mirrors(mirrors.profiles, attempt)
    except ClientError as failure:
        if unknown := re.findall(r"Unable to locate package (\S+)|'(\S+)' has no installation", failure.output):
            names = ", ".join("".join(match) for match in unknown)
            raise InputError(f"apt has no package {names}.", "fix the `apt` list in the matrix.") from None
        raise BuilderError(
            f"apt could not resolve the system packages:\n{failure.tail()}", "check the network, or use --mirror."
        ) from None
    installed = re.findall(r"^Package: libc6\n(?:.+\n)*?Version: (.+)", system.status.decode(), re.MULTILINE)
    glibc = next((entry.version for entry in entries if entry.name == "libc6"), "") or installed[0]
    metadata = {"distribution": system.name, "glibc": glibc.partition("-")[0]}
    if request.base:
        metadata["base"] = base_digest(daemon.inspect_or_pull(request.base))
    return Lock(request.inputs, entries, metadata)


def resolve_conda(request: CondaRequest, mirrors: Mirrors, store: Store) -> Lock[CondaPackage]:
    wanted = ", ".join(request.specs)
    try:
        records = try_mirrors(
            mirrors.addresses("conda"), lambda address: conda.solve(request.specs, request.platform, address, store)
        )
    except ClientError as failure:
        raise BuilderError(
            f"cannot resolve {wanted} for {request.platform} from conda-forge:\n{failure.tail()}",
            "check the cell's `python` and the network, or use --mirror.",
        ) from None
    entries = []
    for record in records:
        if record.sha256 is None:
            raise BuilderError(f"the channel gives no SHA-256 for {record.file_name}.", "use another --mirror.")
        path, size = f"{record.subdir}/{record.file_name}", record.size or 0
        entries.append(CondaPackage(record.name.normalized, str(record.version), path, size, record.sha256.hex()))
    return Lock(request.inputs, tuple(entries))


class UnsatisfiableError(InputError):
    """The indexes answered, and no set of versions fits."""

    def __init__(self, cause: str, fix: str, output: str = "") -> None:
        super().__init__(cause, fix)
        self.output = " ".join(output.split())


def resolve_wheels(
    request: WheelRequest,
    keep: Collection[Wheel],
    mirrors: Mirrors,
    store: Store,
    resolver: Resolver = "uv",
    only_binary: Sequence[str] = (ALL_PACKAGES,),
    held: Collection[str] = (),
) -> Lock[Wheel]:
    """The wheels in `keep` stay, file and hash, wherever their versions still fit.

    `held` are those of the request's constraints that this command has just resolved.
    For a package outside `only_binary`, this may raise SourceOnlyError.
    """
    kept = {wheel.pin: wheel for wheel in keep}
    wanted, target = request.requirements, request.target

    def files_of(pins: list[str], indexes: Indexes, folder: Path) -> tuple[list[Wheel], list[dict[str, Any]]]:
        wheels = [kept[pin] for pin in pins if pin in kept and target.rank(kept[pin].filename) is not None]
        new = sorted(set(pins) - {wheel.pin for wheel in wheels})
        packages = list_wheels(new, target, indexes, folder, just_resolved=True) if new else []
        sources = [f"{each['name']}=={each['version']}" for each in packages if not compatible_files(each, target)]
        if sources and ALL_PACKAGES not in only_binary:
            raise SourceOnlyError(sources)
        return wheels, packages

    def attempt(indexes: Indexes) -> tuple[Wheel, ...]:
        with store.scratch() as folder:
            (folder / "constraints.txt").write_text("\n".join(request.constraints))
            (folder / "pins.txt").write_text("\n".join(kept))
            if resolver == "pip-tools" and target.platform == host_platform():
                if ALL_PACKAGES not in only_binary:  # only uv detects a source-only package without building it
                    files_of(uv_resolve(wanted, target, indexes, folder, only_binary), indexes, folder)
                    (folder / "pins.txt").write_text("\n".join(kept))  # uv has overwritten it
                python = pip_tools_python(target.python, indexes, mirrors.addresses("conda")[0], store)
                pins = pip_tools_resolve(wanted, python, indexes, folder)
            else:
                pins = uv_confirm(wanted, held, target, indexes, folder) or uv_resolve(
                    wanted, target, indexes, folder, only_binary
                )
            wheels, packages = files_of(pins, indexes, folder)
        return (*wheels, *(_best_wheel(package, target, indexes, store) for package in packages))

    try:
        return Lock(request.inputs, try_mirrors(indexes_for(mirrors, request.sources, request.cell), attempt))
    except ClientError as failure:
        what = request.cell.name if request.cell else ", ".join(request.requirements)
        if "No solution found" in failure.output or "ResolutionImpossible" in failure.output:
            raise UnsatisfiableError(
                f"no set of wheels fits {what} on Python {target.python}, {target.platform}:\n" + failure.tail(12),
                "loosen or remove the requirement named above.",
                failure.output,
            ) from None
        raise BuilderError(
            f"cannot resolve {what}:\n{failure.tail()}", "check the network and any credentials, or use --mirror."
        ) from None


def _best_wheel(package: dict[str, Any], target: Target, indexes: Indexes, store: Store) -> Wheel:
    if not (files := compatible_files(package, target)):
        raise ClientError(f"{package['name']} has no wheel for Python {target.python} on {target.platform}")
    filename = max(files, key=lambda name: (-(target.rank(name) or 0), parse_wheel_filename(name)[2]))
    sha256, size = files[filename].get("hashes", {}).get("sha256"), files[filename].get("size", 0)
    if not sha256:
        with progress.task(f"download {filename} to hash it", size) as advance, store.scratch() as folder:
            pip_download([Wheel.named(filename, size, "")], target.python, indexes, folder, advance)
            (file,) = folder.glob("*.whl")
            filename, size = file.name, file.stat().st_size
            sha256 = store.add(file)
    return Wheel.named(filename, size, sha256)


def _recent(version: Version) -> str:
    return f"{version.major}.{max(0, version.minor - FAR_RELEASES + 1)}"


@dataclass(frozen=True)
class PinChange:
    lock: Path
    package: str
    old: str | None
    new: str | None


@dataclass
class Locker:
    mirrors: Mirrors
    store: Store
    resolver: Resolver = "uv"
    upgrade_all: bool = False
    upgrade: Collection[str] = ()
    """Names, or requirements such as `urllib3>=2.8.2`. A system or conda package upgrades its whole lock."""
    created: list[Path] = field(default_factory=list)
    changes: list[PinChange] = field(default_factory=list)
    resolved: dict[Path, Lock[Any]] = field(default_factory=dict)

    def update(self, request: Request[E], resolve: Callable[[list[E]], Lock[E]] | None = None) -> Lock[E]:
        """Resolve `request` if its lock is missing, stale or to be upgraded. `resolve` takes the entries to keep."""
        if request.path not in self.resolved:
            lock = old = read_existing(request)
            upgrading = {entry.name for entry in old.entries if self._should_upgrade(entry.name)} if old else set()
            if lock is None or not request.matches(lock) or upgrading:
                keep = [entry for entry in old.entries if entry.name not in upgrading] if old else []
                try:
                    with progress.task(f"lock {request.path.parent.name}/{request.path.stem}"):
                        lock = resolve(keep) if resolve else self._resolve(request, keep)
                except UnsatisfiableError as error:
                    if not any(self._upgrades.get(name) for name in upgrading):
                        raise
                    fix = "check the versions of --upgrade-package. If another package must go back, name it there too."
                    raise InputError(error.cause, fix) from None
                write_lock(request.path, lock)
                if old:
                    self._record(request.path, old, lock)
                else:
                    self.created.append(request.path)
            self.resolved[request.path] = lock
        return self.resolved[request.path]

    def read_or_create(self, request: Request[E]) -> Lock[E]:
        """Resolve only a missing lock. A stale one stays an error."""
        return read_current(request) if request.path.exists() else self.update(request)

    def check_upgrades_were_found(self) -> None:
        names = {canonicalize_name(entry.name) for lock in self.resolved.values() for entry in lock.entries}
        names |= {canonicalize_name(change.package) for change in self.changes}
        for name in self._upgrades:
            if name not in names:
                near = difflib.get_close_matches(name, names, n=1)
                raise InputError(
                    f"no lock has a package {name!r}.", f"did you mean {near[0]}?" if near else "check it."
                )

    @cached_property
    def _upgrades(self) -> dict[str, SpecifierSet]:
        found = {}
        for text in self.upgrade:
            name, versions = re.findall(r"^([^<>=!~]*)(.*)", text, re.DOTALL)[0]
            try:
                found[str(canonicalize_name(name.strip()))] = SpecifierSet(versions)
            except InvalidSpecifier:
                raise InputError(
                    f"{text!r} is not a package.", "give a name, or one with versions: 'urllib3>=2.8.2'."
                ) from None
        return found

    def with_upgrade_limits(self, request: WheelRequest) -> WheelRequest:
        """The versions that were asked for hold in this resolution, and then as any pin does."""
        limits = [f"{name}{versions}" for name, versions in self._upgrades.items() if versions]
        if not (limits and (old := read_existing(request)) and (raised := self._raised(old))):
            return replace(request, constraints=(*request.constraints, *limits))
        # Or the resolver would shed the package, or its cap, by taking those that need it back by years.
        others = {each.name: Version(each.version) for each in old.entries if each.name not in self._upgrades}
        limits += [f"{name}>={_recent(version)}" for name, version in others.items() if not version.is_prerelease]
        return replace(
            request, requirements=(*request.requirements, *raised), constraints=(*request.constraints, *limits)
        )

    def _raised(self, lock: Lock[Wheel]) -> list[str]:
        """Its packages of which a later version is asked for."""
        return [
            wheel.name
            for wheel in lock.entries
            for each in self._upgrades.get(wheel.name, ())
            if each.operator in (">=", ">", "==", "~=")
            and not each.contains(wheel.version, prereleases=True)
            and Version(wheel.version) <= Version(each.version.removesuffix(".*"))
        ]

    def _should_upgrade(self, name: str) -> bool:
        return self.upgrade_all or canonicalize_name(name) in self._upgrades

    def _resolve(self, request: Any, keep: list[Any]) -> Lock[Any]:
        if isinstance(request, DebRequest):
            return resolve_debs(request, self.mirrors, self.store)
        if isinstance(request, CondaRequest):
            return resolve_conda(request, self.mirrors, self.store)
        lock = resolve_wheels(self.with_upgrade_limits(request), keep, self.mirrors, self.store, self.resolver)
        return replace(lock, inputs=request.inputs)

    def _record(self, path: Path, old: Lock[E], new: Lock[E]) -> None:
        before, after = ({entry.name: entry.version for entry in lock.entries} for lock in (old, new))
        self.changes += [
            PinChange(path, name, before.get(name), after.get(name))
            for name in sorted(before | after)
            if before.get(name) != after.get(name)
        ]
