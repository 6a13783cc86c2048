"""From locks to a tagged image, and from source to a wheel that is built against the cell's torch."""

import json
import re
import tarfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.process import ClientError
from torchkiln.clients.pypi import ExtraSources
from torchkiln.clients.store import Store
from torchkiln.customize.project_files import build_system
from torchkiln.customize.repository import code_files
from torchkiln.customize.requirements import Requirements, replaced_wheels, tag_suffix
from torchkiln.customize.requirements_file import NO_IMPORT
from torchkiln.customize.solving import DIRECT_KEY, PROVIDED_KEY, file_constraints, fixed_wheels, for_image
from torchkiln.customize.source_wheels import SourceTree
from torchkiln.errors import BuilderError, InputError
from torchkiln.fetch import DownloadError, Fetcher, tool_path, with_current_debs
from torchkiln.files import Files, require_space, sha256_json, tar_member
from torchkiln.image.layer_stack import CREATED, Instructions, LayerStack
from torchkiln.image.oci import BlobCache
from torchkiln.image.recipe import Recipe
from torchkiln.image.records import ExpectedImage
from torchkiln.image.runner import disk_needed, run_stage, run_steps
from torchkiln.image.step import Step, uv_binary
from torchkiln.lock.locker import Locker, base_digest, resolve_wheels
from torchkiln.lock.requests import ImageLocks, collect_locks, read_current, wheels_request, with_nvcc
from torchkiln.lockfile import Entry, Wheel
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.model import BASE_FLAVOR, OLDEST_NVCC, Cell, Platform
from torchkiln.matrix.project import Project, host_platform
from torchkiln.render import CUDA_HOME, LABEL_PREFIX

IMPORT_CHECKS_FOLDER = "imported"
"""The store's folder of empty files, one for each set of requirements that has passed."""
_INPUTS_LABEL, _OFF_LOCK_LABEL = f"{LABEL_PREFIX}.inputs", f"{LABEL_PREFIX}.off-lock"
# These packages download a prebuilt wheel unless forced to build.
_FORCE_BUILD = ("FLASH_ATTENTION", "CAUSAL_CONV1D", "MAMBA")


@dataclass(frozen=True)
class BuiltImage:
    image_id: str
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
        """`requirements` replaces the matrix's file. Either is locked again whenever it has changed."""
        project, locker = self.project, Locker(self.mirrors, self.store)
        get_lock = read_current if self.locked else locker.read_or_create
        locks = collect_locks(project, cell, flavor, platform or host_platform(), get_lock)
        if project.matrix.asks_for_nvcc(flavor) and locks.platform == host_platform():
            if cell.can_have_nvcc:
                locks = with_nvcc(project, locks, get_lock)
            else:
                progress.note(f"{cell.name} has no nvcc: conda-forge has it only for CUDA {OLDEST_NVCC} and later.")
        recipe = Recipe(project, locks, code=code_files(project), sources=ExtraSources(project.matrix.image.indexes))
        if not (custom := Requirements.of(project, requirements)):
            return recipe
        request = custom.request(locks)
        lock = read_current(request) if self.locked else custom.update(locks, locker, WheelBuilder(self).build)
        for change in locker.changes:
            progress.note(f"{change.package}: {change.old or '-'} -> {change.new or '-'}")
        custom.restore(locks, lock, locker, WheelBuilder(self).build)
        programs = custom.conda_request(locks, lock)
        replaced = replaced_wheels(locks, lock)
        asked = wheels_request(project, cell, BASE_FLAVOR, locks.target).requirements if replaced else ()
        of_the_matrix = (canonicalize_name(Requirement(text).name) for text in asked)
        linked = set(lock.metadata.get(DIRECT_KEY, "").split())  # the import check has no working tree
        return replace(
            recipe,
            locks=locks.without({wheel.name for wheel in replaced}),
            requirements=lock.difference(locks.flavor_wheels),
            programs=read_current(programs).entries if programs else (),
            named_programs=[re.split(r"[<>=!~]", spec)[0] for spec in programs.specs] if programs else (),
            provided=lock.metadata.get(PROVIDED_KEY, "").split(),
            required_imports=custom.names_to_import(lock),
            optional_imports=[
                name for name in of_the_matrix if name in {wheel.name for wheel in lock.entries} - linked
            ],
            sources=custom.sources(locks),
            tag_suffix=tag_suffix(project, requirements),
        )

    def fetcher(self, recipe: Recipe) -> Fetcher:
        return Fetcher(self.store, self.mirrors, recipe.locks.cell, self.project.matrix.image.base, recipe.sources)

    def tool(self, name: str) -> Path:
        return tool_path(name, self.project, self.mirrors, self.store)

    def fetch(self, recipe: Recipe) -> Recipe:
        """Download everything that the image needs. Returns an off-lock recipe if a locked package is gone."""
        try:
            self.fetcher(recipe).fetch(_downloads(recipe.final_step.build_order()))
        except DownloadError as error:
            return self.fetch(self._off_lock(recipe, error))
        return recipe

    def find_built(self, recipe: Recipe) -> BuiltImage | None:
        """The image, if it was built from exactly these inputs."""
        image = daemon.inspect(recipe.tag)
        labels = (image and image["Config"].get("Labels")) or {}
        if not image or labels.get(_INPUTS_LABEL) != recipe.final_step.digest:
            return None
        return BuiltImage(image["Id"], off_lock=labels.get(_OFF_LOCK_LABEL) == "true")

    def digests_of(self, recipe: Recipe) -> ExpectedImage:
        """The digests that the built image has in a registry."""
        image = LayerStack.starting_at(recipe.tag, recipe.locks.platform)
        return ExpectedImage.of(recipe, image.packed(BlobCache(self.store)))

    def build(self, recipe: Recipe) -> BuiltImage:
        found = self.find_built(recipe)
        if found and not found.off_lock and not self.no_cache:
            self._require_imports(recipe, recipe.tag)  # the list of imports to check is not an input of the image
            return found
        with self.build_lock():
            self._build_missing(recipe)
        built = self.find_built(recipe)
        assert built
        return built

    def build_cell(self, recipe: Recipe) -> str:
        """The name of an image with the cell's layers alone. The caller holds `build_lock`."""
        recipe, steps = self._prepare(recipe, lambda each: each.cell_step)
        run_steps(steps, recipe.cell_step.tag, {}, recipe.locks.platform, self.store)
        return recipe.cell_step.tag

    def _prepare(self, recipe: Recipe, target: Callable[[Recipe], Step]) -> tuple[Recipe, list[Step]]:
        """Download the files of the steps that still have to run. The recipe comes back off-lock if one is gone."""
        base = self.project.matrix.image.base
        if base and base_digest(daemon.inspect_or_pull(base)) != recipe.locks.system.metadata["base"]:
            raise InputError(
                f"the local {base} is not the image that the lock was made for.",
                "name the base by digest, or lock for this one with `torchkiln lock --upgrade-package tini`.",
            )
        steps = target(recipe).build_order(skip=lambda step: not self.no_cache and _is_loaded(step))
        fetcher = self.fetcher(recipe)
        to_download = sum(entry.size for entry in fetcher.missing(_downloads(steps)))
        require_space(disk_needed(steps, to_download, self.store), f"building {recipe.tag}")
        try:
            fetcher.fetch(_downloads(steps))
        except DownloadError as error:
            return self._prepare(self._off_lock(recipe, error), target)
        return recipe, steps

    def _build_missing(self, requested: Recipe) -> None:
        recipe, steps = self._prepare(requested, lambda each: each.final_step)
        requirements_step = recipe.requirements_step
        if recipe.requirements and (requirements_step in steps or _is_loaded(requirements_step)):
            # Check imports before the last layer, so that a failure leaves the tag on the previous image.
            first = [step for step in requirements_step.build_order() if step in steps]
            run_steps(first, requirements_step.tag, {}, recipe.locks.platform, self.store)
            try:
                self._require_imports(recipe, requirements_step.tag, again=requirements_step in steps)
            except BaseException:
                daemon.remove(requirements_step.tag)
                raise
            steps = [step for step in steps if step not in first]
        labels = {
            "org.opencontainers.image.created": CREATED,
            f"{LABEL_PREFIX}.lock": recipe.locks.digest,
            _INPUTS_LABEL: requested.final_step.digest,
            _OFF_LOCK_LABEL: str(recipe.off_lock).lower(),
        }
        run_steps(steps, recipe.tag, labels, recipe.locks.platform, self.store)

    def _require_imports(self, recipe: Recipe, image: str, *, again: bool = False) -> None:
        if not recipe.requirements:
            return
        checked = sha256_json([recipe.requirements_step.digest, sorted(recipe.required_imports)])
        passed = self.store.folder(IMPORT_CHECKS_FOLDER) / checked
        if again or not passed.exists():
            _check_imports(recipe, image)
            passed.touch()

    def _off_lock(self, recipe: Recipe, error: DownloadError) -> Recipe:
        if self.locked or recipe.off_lock:
            raise error
        locks = with_current_debs(self.project, recipe.locks, error, self.mirrors, self.store)
        return replace(recipe, locks=locks, off_lock=True)

    def build_lock(self) -> FileLock:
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


def _check_imports(recipe: Recipe, image: str) -> None:
    # The cell's unchanged packages are left to `verify`.
    required = [wheel.name for wheel in recipe.requirements if wheel.name in recipe.required_imports]
    if not (names := [*required, *recipe.optional_imports]):
        return
    script = (recipe.project.templates / "scripts/verify/importing.py").read_text()
    env = {"HF_HUB_OFFLINE": "1", "HOME": "/tmp"} | ({"CUDA_HOME": CUDA_HOME} if recipe.locks.nvcc else {})
    with progress.task("import the requirements"):
        status, output = daemon.run(
            image, names, host={"network_mode": "none"}, entrypoint=["python", "-c", script], environment=env
        )
    failures = {}
    for outcome, name, text in re.findall(r"^@(importing|ok|gpu|failed) (\S+) (.*)", output, re.MULTILINE):
        failures[name, "died"] = f"{text} crashed Python with exit status {status}" if outcome == "importing" else ""
        if outcome == "failed" and name not in required:
            progress.warn(f"with the changed pins, the image's {name} does not work, and `train` may need it: {text}")
        elif outcome == "failed":
            failures[name, text] = text
        elif outcome == "gpu":
            progress.warn(f"{name} cannot be imported without a GPU, and so is not checked: {text}")
    versions = {wheel.name: wheel.pin for wheel in recipe.wheels}
    causes = [f"{versions[name]}: {text}" for (name, _), text in failures.items() if text]
    if causes or status:
        raise InputError(
            "a requirement is installed, but does not work.\n" + ("\n".join(causes) or output.strip()[-600:]),
            "add the missing package to the file or the missing library to the flavor's `apt`, pin another version, "
            f"or run `torchkiln lock --upgrade-package NAME`. To skip this check, end the line with `# {NO_IMPORT}`.",
        )


@dataclass(frozen=True)
class WheelBuilder:
    """Builds a wheel from source in a container of the cell, against its torch and with no network."""

    builder: Builder

    def build(self, custom: Requirements, locks: ImageLocks, tree: SourceTree, scratch: Path) -> Path:
        recipe, source = self._recipe(custom, locks, tree), tree.source
        backend = build_system(tree.project)
        with tarfile.open(scratch / "source.tar", "w") as archive:
            archive.add(tree.root, "source")
        task = {
            "folder": str("source" / tree.project.relative_to(tree.root)),
            "backend": backend["build-backend"],
            "backend_path": backend.get("backend-path", []),
            "config_settings": source.config_settings,
            "env": self._environment(recipe.locks),
        }
        files: Files = {
            "context/source.tar": scratch / "source.tar",
            "context/build_wheel.py": recipe.project.templates / "scripts/build_wheel.py",
            "context/uv": scratch / "uv",
        }
        # The lock is released before compiling, which may take hours.
        with self.builder.build_lock():
            image, requires = self.builder.build_cell(recipe), [*backend["requires"], *tree.backend_limits]
            self.builder.fetcher(recipe).fetch(locks.uv.entries)
            uv_binary(locks.uv.entries).write(self.builder.store, scratch / "uv")
        # A backend says what else it needs only once it runs.
        for is_first in (True, False):
            wheels = self._build_requirements(custom, recipe, requires)
            files["context/task.json"] = json.dumps(task | {"ask": is_first}).encode()
            tools = {f"context/wheels/{each.filename}": self.builder.store.verified(each) for each in wheels}
            made = self._run(image, files | tools, tree, scratch)
            if is_first:
                requires += json.loads(made.read_text())
        return made

    def _recipe(self, custom: Requirements, locks: ImageLocks, tree: SourceTree) -> Recipe:
        project, cell, builder = self.builder.project, locks.cell, self.builder
        get_lock = Locker(builder.mirrors, builder.store).read_or_create
        # Many setup.py files call git.
        flavor = next((name for name, each in project.matrix.flavors.items() if "git" in each.apt), BASE_FLAVOR)
        locks = collect_locks(project, cell, flavor, locks.platform, get_lock)
        if cell.can_have_nvcc and (".cu" in tree.suffixes or project.matrix.asks_for_nvcc(flavor)):
            locks = with_nvcc(project, locks, get_lock)
        return Recipe(project, locks, sources=custom.sources(locks))

    def _environment(self, locks: ImageLocks) -> dict[str, str]:
        env = {f"{name}_FORCE_BUILD": "TRUE" for name in _FORCE_BUILD}
        if locks.nvcc:
            # With no GPU to detect, a setup.py needs the architectures given explicitly.
            architectures = ";".join(locks.cell.architectures_on(locks.platform)) + "+PTX"
            env |= {"CUDA_HOME": CUDA_HOME, "FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": architectures}
        return env | self.builder.project.matrix.image.build_env

    def _build_requirements(self, custom: Requirements, recipe: Recipe, requires: Sequence[str]) -> Sequence[Wheel]:
        """What the build needs beyond the cell. The user's pins hold here too, and torch is always the cell's."""
        locks, builder = recipe.locks, self.builder
        fixed = fixed_wheels(locks.flavor_wheels.entries)
        names = {wheel.name for wheel in fixed}
        wanted = [text for text in requires if canonicalize_name(Requirement(text).name) not in names]
        lines = for_image(custom.file, locks.cell.python, locks.platform).lines
        pins = [f"{line.name}{line.requirement.specifier}" for line in lines]
        pins = [pin for pin in pins if Requirement(pin).name not in names] + [wheel.pin for wheel in fixed]
        constraints = (*file_constraints(custom.file, locks.cell), *pins)
        request = replace(custom.request(locks), requirements=tuple(wanted), constraints=constraints)
        try:
            lock = resolve_wheels(request, locks.flavor_wheels.entries, builder.mirrors, builder.store)
        except InputError as error:
            raise ClientError(f"its build requirements cannot be resolved: {error.cause}") from None
        builder.fetcher(recipe).fetch(wheels := lock.difference(locks.flavor_wheels))
        return wheels

    def _run(self, image: str, files: Files, tree: SourceTree, scratch: Path) -> Path:
        """Run the build script, and return the one file that it writes."""
        stage, source = Instructions(image, command=["python", "/context/build_wheel.py"]), tree.source
        try:
            run_stage(f"building {source.name}", stage, files, scratch / "out.tar", threading.Event())
        except BuilderError as error:
            if error.exit_status != 1:
                raise
            raise InputError(
                f"{source.location}: {error.cause}",
                "pin a version that supports this torch, set what its build needs in image.build_env, or use a "
                f"prebuilt wheel. The build has no network, and has nvcc only for CUDA {OLDEST_NVCC} and later.",
            ) from None
        with tarfile.open(scratch / "out.tar") as archive:
            (member,) = archive.getmembers()
            (made := scratch / Path(member.name).name).write_bytes(tar_member(archive, member).read())
        return made
