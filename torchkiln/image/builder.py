"""From locks to a tagged image."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import digests, progress
from torchkiln.clients import daemon
from torchkiln.clients.indexes import ExtraSources
from torchkiln.clients.store import Store
from torchkiln.customize.code import code_files
from torchkiln.customize.requirements import Requirements, replaced, variant
from torchkiln.errors import InputError
from torchkiln.fetch import tools
from torchkiln.fetch.fetcher import Fetcher
from torchkiln.fetch.off_lock import substitute
from torchkiln.fetch.space import require_space
from torchkiln.fetch.transfer import DownloadError
from torchkiln.image import disk, importing, runner
from torchkiln.image.assembly import CREATED, Assembly
from torchkiln.image.blobs import Blobs
from torchkiln.image.expected import ExpectedImage
from torchkiln.image.recipe import Recipe
from torchkiln.image.step import Step
from torchkiln.image.wheel_builder import WheelBuilder
from torchkiln.lock import requests
from torchkiln.lock.debs import base_identity
from torchkiln.lock.entries import Entry
from torchkiln.lock.image_locks import collect, read_current, with_nvcc
from torchkiln.lock.locker import Locker
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR, OLDEST_NVCC, Cell, Platform
from torchkiln.matrix.project import Project, host_platform
from torchkiln.render.dockerfiles import LABEL

Result = TypeVar("Result")
INPUTS_LABEL, OFF_LOCK_LABEL = f"{LABEL}.inputs", f"{LABEL}.off-lock"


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
    """Fail on a missing lock or an unavailable package, instead of resolving it or building off-lock."""
    no_cache: bool = False

    def recipe(
        self, cell: Cell, flavor: str = BASE_FLAVOR, requirements: Path | None = None, platform: Platform | None = None
    ) -> Recipe:
        """`requirements` replaces the matrix's file, and is locked again whenever it has changed."""
        project, locker = self.project, Locker(self.mirrors, self.store)
        obtain = read_current if self.locked else locker.fill_in
        locks = collect(project, cell, flavor, platform or host_platform(), obtain)
        if project.matrix.asks_for_nvcc(flavor) and locks.platform == host_platform():
            if cell.can_have_nvcc:
                locks = with_nvcc(project, locks, obtain)
            else:
                progress.note(f"{cell.name} has no nvcc: conda-forge has it only for CUDA {OLDEST_NVCC} and later.")
        recipe = Recipe(project, locks, code=code_files(project), sources=ExtraSources(project.matrix.image.indexes))
        if not (own := Requirements.of(project, requirements)):
            return recipe
        request = own.request(locks)
        may_lock = not self.locked and (requirements or not request.path.exists())
        lock = own.update(locks, locker, WheelBuilder(self).build) if may_lock else read_current(request)
        for change in locker.changes:
            progress.note(f"{change.package}: {change.old or '-'} -> {change.new or '-'}")
        own.report_changed_pins(locks, lock)
        moved = replaced(locks, lock)
        of_the_matrix = requests.wheels(project, cell, BASE_FLAVOR, locks.target).requirements if moved else ()
        return dataclasses.replace(
            recipe,
            locks=locks.without({wheel.name for wheel in moved}),
            requirements=lock.beyond(locks.flavor_wheels),
            asked_for=own.to_import(lock),
            at_risk=[canonicalize_name(Requirement(text).name) for text in of_the_matrix],
            sources=own.sources(locks),
            variant=variant(project, requirements),
        )

    def fetcher(self, recipe: Recipe) -> Fetcher:
        return Fetcher(self.store, self.mirrors, recipe.locks.cell, self.project.matrix.image.base, recipe.sources)

    def tool(self, name: str) -> Path:
        return tools.program(name, self.project, self.mirrors, self.store)

    def fetch(self, recipe: Recipe) -> Recipe:
        """Download everything that the image needs. Returns an off-lock recipe if a locked package is gone."""
        try:
            self.fetcher(recipe).fetch(_downloads(recipe.last.in_order()))
        except DownloadError as error:
            return self.fetch(self._off_lock(recipe, error))
        return recipe

    def current(self, recipe: Recipe) -> Built | None:
        """The image, if it was built from exactly these inputs."""
        image = daemon.inspect(recipe.tag)
        labels = (image and image["Config"].get("Labels")) or {}
        if not image or labels.get(INPUTS_LABEL) != recipe.last.digest:
            return None
        return Built(
            recipe.locks.cell.name, recipe.tag, image["Id"], recipe.last.digest, labels.get(OFF_LOCK_LABEL) == "true"
        )

    def describe(self, recipe: Recipe) -> ExpectedImage:
        """The digests that the built image has in a registry."""
        image = Assembly.starting_at(recipe.tag, recipe.locks.platform)
        return ExpectedImage.of(recipe, image.packed(Blobs(self.store)))

    def ensure(self, recipe: Recipe) -> Built:
        """Build only if needed. Unlike `build`, this accepts an existing off-lock image."""
        return self.current(recipe) or self.build(recipe)

    def build(self, recipe: Recipe) -> Built:
        found = self.current(recipe)
        if found and not found.off_lock and not self.no_cache:
            self._require_imports(recipe, recipe.tag)  # the list of imports to check is not an input of the image
            return found
        with self.one_at_a_time():
            self._or_off_lock(recipe, lambda usable: self._make(usable, recipe))
        built = self.current(recipe)
        assert built
        return built

    def build_cell(self, recipe: Recipe) -> str:
        """The name of an image with the cell's layers alone. The caller holds `one_at_a_time`."""

        def make(usable: Recipe) -> str:
            self._run(self._prepare(usable, usable.of_the_cell), usable)
            return usable.of_the_cell.tag

        return self._or_off_lock(recipe, make)

    def _or_off_lock(self, recipe: Recipe, make: Callable[[Recipe], Result]) -> Result:
        self._check_base(recipe)
        try:
            return make(recipe)
        except DownloadError as error:
            return make(self._off_lock(recipe, error))

    def _prepare(self, recipe: Recipe, last: Step) -> list[Step]:
        """The steps that still have to run, after downloading their files."""
        steps = last.in_order(skip=lambda step: not self.no_cache and _is_loaded(step))
        fetcher = self.fetcher(recipe)
        to_download = sum(entry.size for entry in fetcher.missing(_downloads(steps)))
        require_space(disk.needs(steps, to_download, self.store), f"building {recipe.tag}")
        fetcher.fetch(_downloads(steps))
        return steps

    def _run(self, steps: Sequence[Step], recipe: Recipe) -> None:
        if steps:
            runner.run_steps(steps, steps[-1].tag, {}, recipe.locks.platform, self.store)

    def _make(self, recipe: Recipe, asked_for: Recipe) -> None:
        steps = self._prepare(recipe, recipe.last)
        with_requirements = recipe.with_requirements
        if recipe.requirements and (with_requirements in steps or _is_loaded(with_requirements)):
            # Check imports before the last layer, so that a failure leaves the tag on the previous image.
            first = [step for step in with_requirements.in_order() if step in steps]
            self._run(first, recipe)
            try:
                self._require_imports(recipe, with_requirements.tag, again=with_requirements in steps)
            except BaseException:
                daemon.remove(with_requirements.tag)
                raise
            steps = [step for step in steps if step not in first]
        labels = {
            "org.opencontainers.image.created": CREATED,
            f"{LABEL}.lock": recipe.locks.digest,
            INPUTS_LABEL: asked_for.last.digest,
            OFF_LOCK_LABEL: str(recipe.off_lock).lower(),
        }
        runner.run_steps(steps, recipe.tag, labels, recipe.locks.platform, self.store)

    def _require_imports(self, recipe: Recipe, image: str, *, again: bool = False) -> None:
        if not recipe.requirements:
            return
        checked = digests.of_value([recipe.with_requirements.digest, sorted(recipe.asked_for)])
        passed = self.store.folder(importing.PASSED) / checked
        if again or not passed.exists():
            importing.require_imports(recipe, image)
            passed.touch()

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

    def one_at_a_time(self) -> FileLock:
        """Builds share stage images and downloads, which a build or a prune may remove."""
        lock = FileLock(self.store.folder(".") / "build.lock")
        try:
            with lock.acquire(timeout=0):
                return lock
        except Timeout:
            progress.note("waiting for another torchkiln build or prune to finish ...")
            return lock


def _is_loaded(step: Step) -> bool:
    return "STAGE" in step.images and daemon.inspect(step.tag) is not None


def _downloads(steps: Sequence[Step]) -> list[Entry]:
    return [entry for step in steps for entry in step.downloads]
