"""Resolving wheels: first the versions, then the one file for each."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename

from torchkiln import progress
from torchkiln.clients import pip, pip_tools, uv
from torchkiln.clients.indexes import Indexes, indexes_for
from torchkiln.clients.process import ClientFailure
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError
from torchkiln.lock.attempts import first_answer
from torchkiln.lock.entries import Wheel
from torchkiln.lock.file import Lock
from torchkiln.lock.requests import WheelRequest
from torchkiln.matrix.mirrors import Mirrors
from torchkiln.matrix.project import host_platform


class Resolver(StrEnum):
    UV = "uv"
    PIP_TOOLS = "pip-tools"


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
    resolver: Resolver = Resolver.UV,
    only_binary: Sequence[str] = (uv.ALL,),
) -> Lock[Wheel]:
    """The wheels in `keep` stay, file and hash, wherever their versions still fit.

    For a package outside `only_binary`, this may raise SourceOnlyError.
    """
    kept = {wheel.pin: wheel for wheel in keep}
    problem = (request.requirements, request.constraints, list(kept))
    ranks = _tag_ranks(request.target)

    def files_of(pins: list[str], indexes: Indexes, folder: Path) -> tuple[list[Wheel], list[dict[str, Any]]]:
        wheels = [kept[pin] for pin in pins if pin in kept and _rank(kept[pin].filename, ranks) is not None]
        new = sorted(set(pins) - {wheel.pin for wheel in wheels})
        packages = uv.list_wheels(new, request.target, indexes, folder) if new else []
        sources = [f"{each['name']}=={each['version']}" for each in packages if not _usable(each, ranks)]
        if sources and uv.ALL not in only_binary:
            raise uv.SourceOnlyError(sources)
        return wheels, packages

    def ask(indexes: Indexes) -> tuple[Wheel, ...]:
        with store.scratch() as folder:
            if resolver is Resolver.PIP_TOOLS and request.target.platform == host_platform():
                if uv.ALL not in only_binary:  # only uv detects a source-only package without building it
                    files_of(uv.resolve(*problem, request.target, indexes, folder, only_binary), indexes, folder)
                python = pip_tools.interpreter(request.target.python, indexes, mirrors.addresses("conda")[0], store)
                pins = pip_tools.resolve(*problem, python, indexes, folder)
            else:
                pins = uv.resolve(*problem, request.target, indexes, folder, only_binary)
            wheels, packages = files_of(pins, indexes, folder)
        return (*wheels, *(_choose(package, ranks, request.target, indexes, store) for package in packages))

    try:
        return Lock(request.inputs, first_answer(indexes_for(mirrors, request.sources, request.cell), ask))
    except ClientFailure as failure:
        what = request.cell.name if request.cell else ", ".join(request.requirements)
        if "No solution found" in failure.output or "ResolutionImpossible" in failure.output:
            raise UnsatisfiableError(
                f"no set of wheels fits {what} on Python {request.target.python}, {request.target.platform}:\n"
                + failure.tail(12),
                "loosen or remove the requirement named above.",
                failure.output,
            ) from None
        raise BuilderError(
            f"cannot resolve {what}:\n{failure.tail()}", "check the network and any credentials, or use --mirror."
        ) from None


def _tag_ranks(target: uv.Target) -> dict[tags.Tag, int]:
    """The tags that the image's Python supports, best first, as pip would rank them there."""
    platforms = []
    for minor in range(target.glibc_minor, 4, -1):
        platforms.append(f"manylinux_2_{minor}_{target.platform}")
        if old_name := {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}.get(minor):
            platforms.append(f"{old_name}_{target.platform}")
    platforms.append(f"linux_{target.platform}")
    version = tuple(map(int, target.python.split(".")))
    name = "cp" + target.python.replace(".", "")
    ordered = [*tags.cpython_tags(version, [name], platforms), *tags.compatible_tags(version, name, platforms)]
    return {tag: rank for rank, tag in reversed(list(enumerate(ordered)))}


def _rank(filename: str, ranks: dict[tags.Tag, int]) -> int | None:
    return min((ranks[tag] for tag in parse_wheel_filename(filename)[3] if tag in ranks), default=None)


def _usable(package: dict[str, Any], ranks: dict[tags.Tag, int]) -> dict[str, dict[str, Any]]:
    """The package's wheels that the target supports, by file name."""
    files = {
        file.get("name") or unquote(urlsplit(file.get("url") or file["path"]).path).rpartition("/")[2]: file
        for file in package.get("wheels", [])
    }
    return {name: files[name] for name in sorted(files) if _rank(name, ranks) is not None}


def _choose(
    package: dict[str, Any], ranks: dict[tags.Tag, int], target: uv.Target, indexes: Indexes, store: Store
) -> Wheel:
    if not (files := _usable(package, ranks)):
        raise ClientFailure(f"{package['name']} has no wheel for Python {target.python} on {target.platform}")
    filename = max(files, key=lambda name: (-(_rank(name, ranks) or 0), parse_wheel_filename(name)[2]))
    sha256, size = files[filename].get("hashes", {}).get("sha256"), files[filename].get("size", 0)
    if not sha256:
        with progress.task(f"download {filename} to hash it"), store.scratch() as folder:
            pip.download([(filename, None)], python=target.python, indexes=indexes, folder=folder)
            (file,) = folder.glob("*.whl")
            filename, size = file.name, file.stat().st_size
            sha256 = store.add(file)
    name, version, _, _ = parse_wheel_filename(filename)
    return Wheel(name, str(version), filename, size, sha256)
