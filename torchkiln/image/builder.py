"""From locks to a tagged image."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.indexes import ExtraSources
from torchkiln.clients.store import Store
from torchkiln.errors import InputError
from torchkiln.fetch.fetcher import Fetcher
from torchkiln.fetch.off_lock import substitute
from torchkiln.fetch.space import require_space
from torchkiln.fetch.transfer import DownloadError
from torchkiln.image import runner
from torchkiln.image.assembly import CREATED
from torchkiln.image.recipe import Recipe
from torchkiln.image.step import Step
from torchkiln.lock.debs import base_identity
from torchkiln.lock.entries import Entry
from torchkiln.lock.image_locks import collect, read_current
from torchkiln.lock.locker import Locker
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Platform
from torchkiln.matrix.project import Project, host_platform
from torchkiln.render.dockerfiles import LABEL
from torchkiln.team.code import code_files
from torchkiln.team.requirements import Requirements, variant

INPUTS_LABEL, OFF_LOCK_LABEL = f"{LABEL}.inputs", f"{LABEL}.off-lock"
# Measured on the default cell: a download unpacks to about twice its size.
UNPACKED = 2.2


@dataclass(frozen=True)
class Built:
    cell: str
    tag: str
    image_id: str
    inputs: str
    off_lock: bool


@dataclass
class Builder:
    project: Project
    mirrors: Mirrors
    store: Store
    locked: bool = False
    """Refuse a missing lock and an unavailable package, where a first run would go on."""
    no_cache: bool = False

    def recipe(
        self, cell: Cell, flavor: str = BASE_FLAVOR, requirements: Path | None = None, platform: Platform | None = None
    ) -> Recipe:
        """`requirements` takes the place of the matrix's file, and is locked again whenever it has changed."""
        project, locker = self.project, Locker(self.mirrors, self.store)
        obtain = read_current if self.locked else locker.fill_in
        locks = collect(project, cell, flavor, platform or host_platform(), obtain)
        recipe = Recipe(project, locks, code=code_files(project), sources=ExtraSources(project.matrix.image.indexes))
        if not (own := Requirements.of(project, requirements)):
            return recipe
        request = own.request(locks)
        may_lock = not self.locked and (requirements or not request.path.exists())
        lock = own.update(locks, locker) if may_lock else read_current(request)
        for change in locker.changes:
            progress.note(f"{change.package}: {change.old or '-'} -> {change.new or '-'}")
        wheels = lock.beyond(locks.flavor_wheels)
        return dataclasses.replace(
            recipe,
            requirements=wheels,
            asked_for=[line.name for line in own.file.lines],
            sources=own.sources,
            variant=variant(project, requirements),
        )

    def fetcher(self, recipe: Recipe) -> Fetcher:
        return Fetcher(self.store, self.mirrors, recipe.locks.cell, self.project.matrix.image.base, recipe.sources)

    def fetch(self, recipe: Recipe) -> Recipe:
        """Download all that the image is made of. The result is off its lock if it had to be."""
        try:
            self.fetcher(recipe).fetch(_downloads(recipe.last.in_order()))
        except DownloadError as error:
            return self.fetch(self._off_lock(recipe, error))
        return recipe

    def current(self, recipe: Recipe) -> Built | None:
        """The image, if it was built from these very inputs."""
        image = daemon.inspect(recipe.tag)
        labels = (image and image["Config"].get("Labels")) or {}
        if not image or labels.get(INPUTS_LABEL) != recipe.last.digest:
            return None
        return Built(
            recipe.locks.cell.name, recipe.tag, image["Id"], recipe.last.digest, labels.get(OFF_LOCK_LABEL) == "true"
        )

    def ensure(self, recipe: Recipe) -> Built:
        """Build only if needed. Unlike `build`, this does not try to bring an off-lock image back."""
        return self.current(recipe) or self.build(recipe)

    def build(self, recipe: Recipe) -> Built:
        found = self.current(recipe)
        if found and not found.off_lock and not self.no_cache:
            return found
        with self.one_at_a_time():
            self._check_base(recipe)
            try:
                self._make(recipe, recipe)
            except DownloadError as error:
                self._make(self._off_lock(recipe, error), recipe)
        built = self.current(recipe)
        assert built
        return built

    def _make(self, recipe: Recipe, asked_for: Recipe) -> None:
        steps = recipe.last.in_order(skip=lambda step: not self.no_cache and _is_loaded(step))
        fetcher = self.fetcher(recipe)
        self._check_space(steps, sum(entry.size for entry in fetcher.missing(_downloads(steps))), recipe.tag)
        fetcher.fetch(_downloads(steps))
        labels = {
            "org.opencontainers.image.created": CREATED,
            f"{LABEL}.lock": recipe.locks.digest,
            INPUTS_LABEL: asked_for.last.digest,
            OFF_LOCK_LABEL: str(recipe.off_lock).lower(),
        }
        runner.run_steps(steps, recipe.tag, labels, recipe.locks.platform, self.store)

    def _off_lock(self, recipe: Recipe, error: DownloadError) -> Recipe:
        if self.locked or recipe.off_lock:
            raise error
        locks = substitute(self.project, recipe.locks, error, self.mirrors, self.store)
        return dataclasses.replace(recipe, locks=locks, off_lock=True)

    def _check_base(self, recipe: Recipe) -> None:
        base = self.project.matrix.image.base
        if base and base_identity(daemon.require(base)) != recipe.locks.system.facts["base"]:
            raise InputError(
                f"the local {base} is not the image that the lock was made for.",
                "name the base by digest, or lock for this one with `torchkiln lock --upgrade-package tini`.",
            )

    def _check_space(self, steps: Sequence[Step], to_download: int, tag: str) -> None:
        sizes = sorted((sum(entry.size for entry in step.downloads) for step in steps), reverse=True)
        # A stage that runs holds its downloads and their files, and its layer waits on the host to be loaded.
        in_flight = sum(sizes[: runner.WORKERS])
        needs = {self.store.folder("."): to_download + int(UNPACKED * in_flight)}
        # A daemon on another machine, or in a VM, has a disk that cannot be seen from here.
        docker_root = Path(daemon.connect().info()["DockerRootDir"])
        if daemon.connect().base_url.startswith("http+docker://localhost") and docker_root.is_dir():
            needs[docker_root] = int(UNPACKED * sum(sizes) + (1 + UNPACKED) * in_flight)
        require_space(needs, f"building {tag}")

    def one_at_a_time(self) -> FileLock:
        """Builds share stage images and downloads, which a build or a prune may remove."""
        lock = FileLock(self.store.folder(".") / "build.lock")
        try:
            with lock.acquire(timeout=0):
                return lock
        except Timeout:
            progress.note("waiting for another torchkiln build or prune to end ...")
            return lock


def _is_loaded(step: Step) -> bool:
    return "STAGE" in step.images and daemon.inspect(step.tag) is not None


def _downloads(steps: Sequence[Step]) -> list[Entry]:
    return [entry for step in steps for entry in step.downloads]
