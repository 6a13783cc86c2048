"""Bringing lock files up to date, while changing as few pins as possible."""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from packaging.utils import canonicalize_name

from torchkiln import progress
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.lock.conda import resolve_conda
from torchkiln.lock.debs import resolve_debs
from torchkiln.lock.file import E, Lock, write_lock
from torchkiln.lock.image_locks import existing, read_current
from torchkiln.lock.requests import CondaRequest, DebRequest, Request, WheelRequest
from torchkiln.lock.wheels import Resolver, resolve_wheels
from torchkiln.matrix.mirrors import Mirrors


@dataclass(frozen=True)
class Change:
    lock: Path
    package: str
    old: str | None
    new: str | None


@dataclass
class Locker:
    mirrors: Mirrors
    store: Store
    resolver: Resolver = Resolver.UV
    upgrade_all: bool = False
    upgrade: Collection[str] = ()
    """Packages to upgrade. A system or conda package upgrades its whole lock."""
    changes: list[Change] = field(default_factory=list)
    _done: dict[Path, Lock[Any]] = field(default_factory=dict)

    def update(self, request: Request[E], resolve: Callable[[list[E]], Lock[E]] | None = None) -> Lock[E]:
        """Resolve `request` if its lock is missing, stale or to be upgraded. `resolve` takes the entries to keep."""
        if request.path not in self._done:
            lock = old = existing(request)
            moving = {entry.name for entry in old.entries if self._moves(entry.name)} if old else set()
            if lock is None or not request.is_met_by(lock) or moving:
                keep = [entry for entry in old.entries if entry.name not in moving] if old else []
                with progress.task(f"lock {request.path.parent.name}/{request.path.stem}"):
                    lock = resolve(keep) if resolve else self._resolve(request, keep)
                write_lock(request.path, lock)
                self._record(request.path, old, lock)
            self._done[request.path] = lock
        return self._done[request.path]

    def fill_in(self, request: Request[E]) -> Lock[E]:
        """Resolve only a missing lock. A stale one stays an error."""
        return read_current(request) if request.path.exists() else self.update(request)

    def check_upgrades_were_found(self) -> None:
        names = {canonicalize_name(entry.name) for lock in self._done.values() for entry in lock.entries}
        names |= {canonicalize_name(change.package) for change in self.changes}
        for name in self.upgrade:
            if canonicalize_name(name) not in names:
                near = difflib.get_close_matches(name, names, n=1)
                raise InputError(
                    f"no lock has a package {name!r}.",
                    f"did you mean {near[0]}?"
                    if near
                    else "give the package name only; versions belong in the matrix.",
                )

    def _moves(self, name: str) -> bool:
        return self.upgrade_all or canonicalize_name(name) in map(canonicalize_name, self.upgrade)

    def _resolve(self, request: Request[E], keep: list[Any]) -> Lock[E]:
        lock: Lock[Any]
        if isinstance(request, DebRequest):
            lock = resolve_debs(request, self.mirrors, self.store)
        elif isinstance(request, CondaRequest):
            lock = resolve_conda(request, self.mirrors, self.store)
        else:
            lock = resolve_wheels(cast(WheelRequest, request), keep, self.mirrors, self.store, self.resolver)
        return cast(Lock[E], lock)

    def _record(self, path: Path, old: Lock[E] | None, new: Lock[E]) -> None:
        if old is None:
            return
        before, after = ({entry.name: entry.version for entry in lock.entries} for lock in (old, new))
        self.changes += [
            Change(path, name, before.get(name), after.get(name))
            for name in sorted(before | after)
            if before.get(name) != after.get(name)
        ]
