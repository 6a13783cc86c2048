"""An image's environment in a folder, with no Docker and no root.

It is always installed by a bundle: a shell script, a tar archive with Python, and then the wheels and models.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import jinja2
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import progress
from torchkiln.clients.store import Store
from torchkiln.customize.local_projects import WORKSPACE_VARIABLE
from torchkiln.errors import ChildFailedError, InputError
from torchkiln.files import Files, atomic_write, require_space, sha256_bytes, sha256_file, source_files
from torchkiln.image.builder import Builder
from torchkiln.image.recipe import MANIFEST_PATH, Recipe, group_wheels
from torchkiln.image.runner import UNPACKED_RATIO
from torchkiln.image.sbom import SBOM_PATH
from torchkiln.image.step import micromamba_binary, runtime_wheel, tar_stream, uv_binary
from torchkiln.lock.locker import Locker
from torchkiln.lock.requests import collect_locks
from torchkiln.lockfile import Entry, Wheel
from torchkiln.render import CODE_FOLDER

KERNEL_ROOT = "share/torchkiln/kernel"
"""ipykernel and its dependencies go here, so that the environment has exactly the image's packages."""
_MARKER_PREFIX = "torchkiln-"
"""This plus a wheel's hash names a marker file in its dist-info, which pip removes with the package."""
_MARKER_GLOBS = [f"{root}lib/python*/site-packages/*.dist-info/{_MARKER_PREFIX}*" for root in ("", f"{KERNEL_ROOT}/")]
"""Glob patterns for the marker files, relative to the prefix."""
PYTHON_BYTES = 700_000_000
"""Peak disk space for unpacking Python, with the installer's tools."""
_WORK_WITHOUT_BINARIES = ("debugpy", "tensorboard-data-server")
"""They ask for a newer glibc than torch, and fall back to Python where their compiled part does not load."""
_MIRROR = "etc/torchkiln/mirror"
HEADER_BYTES = 2**16
_KERNEL = "ipykernel"
_BUNDLE_START = b"#!/bin/sh\n# Installs torchkiln's "
_NO_SPACE_FIX = "free some space, or name a larger disk: --prefix or --bundle, and TORCHKILN_CACHE for the downloads."


@dataclass(frozen=True)
class WheelGroup:
    """Wheels that are installed together."""

    name: str
    wheels: Sequence[Wheel]
    root: str = "."


@dataclass(frozen=True)
class Environment:
    recipe: Recipe
    kernel: tuple[Wheel, ...] = ()
    mirror: str | None = None
    """The profile that pip and the model hub use in it. None keeps an earlier install's profile."""
    workspace: Path | None = None
    """The project's folder. None is the one in which the environment is activated."""

    @property
    def name(self) -> str:
        return self.recipe.locks.cell.name

    @property
    def identity(self) -> str:
        """A folder can be brought up to date only while this is the same."""
        return f"{self.name} {self.recipe.locks.python.digest[:12]}"

    @cached_property
    def runtime(self) -> dict[Wheel, bytes]:
        if not self.recipe.locks.cell.has_runtime:
            return {}
        filename, data = runtime_wheel(self.recipe.project.runtime)
        return {Wheel.named(filename, len(data), sha256_bytes(data)): data}

    @cached_property
    def groups(self) -> list[WheelGroup]:
        """In the image's order, since two wheels may hold one path."""
        recipe, locks = self.recipe, self.recipe.locks
        layers = group_wheels(locks.wheels.entries, recipe.project.matrix.layers)
        groups = [WheelGroup(name, wheels) for name, wheels in layers.items()]
        groups.append(WheelGroup(locks.flavor, locks.flavor_wheels.difference(locks.wheels)))
        groups.append(WheelGroup("requirements", recipe.requirements))
        groups += [WheelGroup("runtime", tuple(self.runtime)), WheelGroup("kernel", self.kernel, KERNEL_ROOT)]
        return [group for group in groups if group.wheels]

    def wheels(self, missing_from: Path | None = None) -> list[Wheel]:
        there = (
            {mark.name for pattern in _MARKER_GLOBS for mark in missing_from.glob(pattern)} if missing_from else set()
        )
        return [wheel for group in self.groups for wheel in group.wheels if _MARKER_PREFIX + wheel.sha256 not in there]

    def downloads(self, missing_from: Path | None = None) -> list[Entry]:
        locks = self.recipe.locks
        tools = [*locks.python.entries, *locks.micromamba.entries, *locks.uv.entries]
        return [*tools, *(wheel for wheel in self.wheels(missing_from) if wheel not in self.runtime)]

    def bytes_needed(self, missing_from: Path | None = None) -> int:
        return PYTHON_BYTES + int(UNPACKED_RATIO * sum(wheel.size for wheel in self.wheels(missing_from)))

    @property
    def glibc_minor(self) -> int:
        """The lowest 2.N on which the environment works."""
        tags = (
            re.findall(r"manylinux_2_(\d+)_", wheel.filename)
            for wheel in self.wheels()
            if wheel.name not in _WORK_WITHOUT_BINARIES
        )
        return max([17, *(min(map(int, minors)) for minors in tags if minors)])

    @property
    def files(self) -> Mapping[str, bytes]:
        """By path below the prefix."""
        described = self.recipe.manifest
        for cell in described["cells"]:  # the start check names the one to use instead
            cell["image"] = f"`torchkiln install {cell['name']}`"
        code = {f"{CODE_FOLDER[1:]}/{path}": data for path, data in self.recipe.code.items()}
        mirror = {} if self.mirror is None else {_MIRROR: self.mirror.encode()}
        return code | mirror | {MANIFEST_PATH[1:]: json.dumps(described).encode(), SBOM_PATH[1:]: self.recipe.sbom}

    @property
    def activation(self) -> list[str]:
        """Lines of shell that follow the one that sets $TORCHKILN_PREFIX."""
        lines = ['export PATH="$TORCHKILN_PREFIX/bin:$PATH" PYTHONNOUSERSITE=1', "unset PYTHONHOME"]
        if self.recipe.code:
            lines.append(f'export PYTHONPATH="$TORCHKILN_PREFIX{CODE_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}"')
        # Where a project that is linked has its code.
        workspace = shlex.quote(str(self.workspace)) if self.workspace else '"$PWD"'
        lines.append(f'[ -n "${{{WORKSPACE_VARIABLE}:-}}" ] || export {WORKSPACE_VARIABLE}={workspace}')
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.recipe.project.matrix.image.env.items()]
        mirror = f'"$TORCHKILN_PREFIX/{_MIRROR}"'
        lines.append(f'[ -n "${{KILN_MIRROR+set}}" ] || [ ! -s {mirror} ] || export KILN_MIRROR="$(cat {mirror})"')
        if self.runtime:
            lines.append('eval "$("$TORCHKILN_PREFIX/bin/python" -I -m kiln.system.environment)"')
        return [*lines, "hash -r 2>/dev/null || true"]


def write_bundle(
    environment: Environment,
    store: Store,
    to: Path,
    *,
    wheels: list[Wheel],
    models: Mapping[str, Path] | None = None,
    indexes: Sequence[Mapping[str, object]] | None = None,
    has_python: bool = False,
) -> None:
    """The bundle embeds `wheels`, and reads any others from a store. `models` is keyed by cache path.

    With `indexes`, it is for a machine that pays by the second: Python and uv are in that store too, what the store
    lacks is downloaded, and bytecode is left to the first import.
    """
    with store.scratch() as scratch:
        own = {wheel.sha256: scratch / wheel.filename for wheel in environment.runtime}
        for wheel, data in environment.runtime.items():
            own[wheel.sha256].write_bytes(data)
        cached = {name: sha256_file(file) for name, file in (models or {}).items()}
        payload = {wheel.sha256: store.verified(wheel) for wheel in wheels if wheel.sha256 not in own} | own
        payload |= {cached[name]: file for name, file in (models or {}).items()}
        spans, offset = {}, 0
        for sha256, file in payload.items():
            spans[sha256] = [offset, file.stat().st_size]
            offset += file.stat().st_size
        boot = _write_boot(
            environment, store, scratch, {"places": spans, "models": cached, "indexes": indexes}, has_python
        )
        # A wheel is copied out before it is unpacked.
        copies = [sum(spans[w.sha256][1] for w in group.wheels if w.sha256 in spans) for group in environment.groups]
        spare = max(copies, default=0) + sum(spans[sha256][1] for sha256 in cached.values())
        script = bundle_script(environment, store, boot=boot, payload_bytes=offset, spare_bytes=spare)
        with atomic_write(to) as partial:
            with partial.open("wb") as bundle:
                bundle.write(script)
                for file in (boot, *payload.values()):
                    with file.open("rb") as source:
                        shutil.copyfileobj(source, bundle, 2**22)
            partial.chmod(0o755)


def bundle_script(
    environment: Environment, store: Store, *, boot: Path | None = None, payload_bytes: int = 0, spare_bytes: int = 0
) -> bytes:
    """The bundle's shell script. Even without the payload it can run `--check`."""
    text = (environment.recipe.project.templates / "install.sh.j2").read_text()
    templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["word"] = lambda value: shlex.quote(str(value))
    # Some indexes report no sizes.
    sizes = {w: store.path(w.sha256).stat().st_size if store.has(w.sha256) else w.size for w in environment.wheels()}
    boot_bytes = boot.stat().st_size if boot else 0
    script = templates.from_string(text).render(
        environment=environment,
        platform=environment.recipe.locks.platform,
        header_bytes=HEADER_BYTES,
        boot_bytes=boot_bytes,
        boot_sha256=sha256_file(boot) if boot else "",
        total_bytes=HEADER_BYTES + boot_bytes + payload_bytes,
        base_kb=PYTHON_BYTES // 1000,
        spare_kb=spare_bytes // 1000,
        wheels=[(wheel.sha256[:12], int(UNPACKED_RATIO * size) // 1000) for wheel, size in sizes.items()],
        marks=_MARKER_GLOBS,
        mark=_MARKER_PREFIX,
    )
    assert len(script.encode()) < HEADER_BYTES
    return script.encode().ljust(HEADER_BYTES, b"\n")


def _write_boot(
    environment: Environment, store: Store, scratch: Path, more: Mapping[str, object], has_python: bool
) -> Path:
    project, locks = environment.recipe.project, environment.recipe.locks
    plan = {
        "cell": environment.name,
        "groups": [asdict(group) for group in environment.groups],
        "torch_groups": list(project.matrix.layers),
        "slim": [rule.model_dump() for rule in project.matrix.slim],
        "activation": environment.activation,
        "platform": f"{locks.platform}-manylinux_2_40",
        "kernel_root": KERNEL_ROOT,
        "mark": _MARKER_PREFIX,
        "uv": asdict(next(wheel for wheel in locks.uv.entries if wheel.name == "uv")),
        **more,
    }
    scripts = project.templates / "scripts"
    files: Files = {str(name): data for name, data in source_files(scripts / "install").items()}
    files |= {"slimming.py": scripts / "slimming.py", "plan.json": json.dumps(plan).encode()}
    files |= {f"files/{name}": data for name, data in environment.files.items()}
    tools = [] if has_python else [micromamba_binary(locks.micromamba.entries)]
    if more["indexes"] is None:
        files |= {f"packages/{package.filename}": store.verified(package) for package in locks.python.entries}
        tools.append(uv_binary(locks.uv.entries))
    else:
        files["stored.txt"] = "".join(f"{each.sha256} {each.filename}\n" for each in locks.python.entries).encode()
    for tool in tools:
        tool.write(store, scratch / tool.name)
        files[tool.name] = scratch / tool.name
    with (scratch / "boot.tar").open("wb") as boot:
        boot.writelines(tar_stream(files))
    return scratch / "boot.tar"


def kernel_wheels(builder: Builder, recipe: Recipe) -> tuple[Wheel, ...]:
    """Downloads the wheels too, since their dependencies are only in their metadata."""
    project, locks = recipe.project, recipe.locks
    have = {wheel.name for wheel in recipe.wheels}
    flavors = [
        name
        for name, flavor in project.matrix.flavors.items()
        if any(Requirement(text).name == _KERNEL for text in flavor.requirements)
    ]
    if _KERNEL in have or not flavors:
        return ()
    get_lock = Locker(builder.mirrors, builder.store).read_or_create
    with_kernel = collect_locks(project, locks.cell, flavors[0], locks.platform, get_lock)
    available = {wheel.name: wheel for wheel in with_kernel.flavor_wheels.entries if wheel.name not in have}
    found: list[Wheel] = []
    wanted = {_KERNEL}
    while wheels := [available.pop(name) for name in sorted(wanted) if name in available]:
        builder.fetcher(recipe).fetch(wheels)
        found += wheels
        wanted = {name for wheel in wheels for name in _dependencies(builder, wheel)}
    return tuple(found)


def _dependencies(builder: Builder, wheel: Wheel) -> Iterator[str]:
    """The lock holds only what this platform needs, so the other markers do not matter."""
    with zipfile.ZipFile(builder.store.verified(wheel)) as archive:
        name = next(name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/METADATA"))
        lines = parse_email(archive.read(name))[0].get("requires_dist", [])
    for requirement in map(Requirement, lines):
        if "extra" not in str(requirement.marker):
            yield canonicalize_name(requirement.name)


def install_into(builder: Builder, environment: Environment, prefix: Path, *, kernel: bool) -> None:
    store = builder.store
    with store.scratch() as scratch:
        (script := scratch / "install.sh").write_bytes(bundle_script(environment, store))
        _run_child(["sh", script, "--prefix", prefix, "--check"])
        nearest = next(folder for folder in (prefix, *prefix.parents) if folder.exists())
        environment = _fetch_environment(
            builder, environment, prefix, {nearest: environment.bytes_needed(prefix)}, kernel=kernel
        )
        write_bundle(environment, store, script, wheels=[])
        _run_child(["sh", script, "--prefix", prefix, f"--store={store.files}", *([] if kernel else ["--no-kernel"])])


def check_bundle_path(file: Path) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"cannot write the bundle {file}.", "give --bundle a file name in a folder that exists.")
    if file.exists():
        with file.open("rb") as old:
            if old.read(len(_BUNDLE_START)) != _BUNDLE_START:
                raise InputError(f"{file} exists, and is not a bundle.", "give --bundle another name.")


def bundle_into(
    builder: Builder, environment: Environment, file: Path, models: Mapping[str, Path], *, kernel: bool
) -> None:
    size = sum(entry.size for entry in environment.downloads()) + sum(model.stat().st_size for model in models.values())
    environment = _fetch_environment(builder, environment, None, {file.parent: size + PYTHON_BYTES // 4}, kernel=kernel)
    with progress.task(f"write {file}"):
        write_bundle(environment, builder.store, file, wheels=environment.wheels(), models=models)


def _fetch_environment(
    builder: Builder, environment: Environment, prefix: Path | None, needs: dict[Path, int], *, kernel: bool
) -> Environment:
    fetcher, store = builder.fetcher(environment.recipe), builder.store
    downloads = environment.downloads(prefix)
    needs[store.folder("scratch")] = sum(entry.size for entry in fetcher.missing(downloads)) + PYTHON_BYTES // 2
    require_space(needs, f"installing {environment.name}", _NO_SPACE_FIX)
    fetcher.fetch(downloads)
    return replace(environment, kernel=kernel_wheels(builder, environment.recipe)) if kernel else environment


def _run_child(command: Sequence[str | Path], environ: Mapping[str, str] | None = None) -> str:
    """Run a program that prints its own errors, and return its standard output."""
    with subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as child:
        try:
            output = child.communicate()[0]
        finally:
            child.terminate()
    if child.returncode:
        raise ChildFailedError(child.returncode if child.returncode > 0 else 128 - child.returncode)
    return output


def fetch_models(builder: Builder, kiln: Path, names: Sequence[str]) -> dict[str, Path]:
    """Download models. Returns their files by path below `hub` (Hugging Face's cache) or `torch` (torch's)."""
    hub = builder.mirrors.addresses("models")[0]
    files: dict[str, Path] = {}
    for name in names:
        with progress.task(f"fetch {name}"):
            environ = ({"HF_ENDPOINT": hub} if hub else {}) | dict(os.environ)
            fetched = json.loads(_run_child([kiln, "fetch", "--json", "--", name], environ))
        folder = Path(fetched["folder"])
        own = [folder / file for file in fetched["files"]]
        if folder.parent.name == "snapshots":
            own.append(folder.parents[1] / "refs/main")
            files |= {f"hub/{file.relative_to(folder.parents[2])}": file for file in own}
        else:
            files |= {f"torch/{file.relative_to(folder.parents[1])}": file for file in own}
    return files


def models_for_bundle(builder: Builder, environment: Environment, names: Sequence[str]) -> dict[str, Path]:
    if not names:
        return {}
    if kiln := shutil.which("kiln", path=str(Path(sys.executable).parent)):
        return fetch_models(builder, Path(kiln), names)
    progress.note("`kiln` is not installed beside torchkiln, so a temporary copy is installed to fetch the models.")
    here = Environment(builder.recipe(environment.recipe.locks.cell))
    with builder.store.scratch() as scratch:
        install_into(builder, here, scratch / "runtime", kernel=False)
        return fetch_models(builder, scratch / "runtime/bin/kiln", names)
