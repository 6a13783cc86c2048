"""Finds the file that holds a project's requirements, and reads each format into the form of a requirements file."""

import re
import shlex
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from torchkiln.clients.process import ClientError
from torchkiln.clients.pypi import is_pytorch_index, public_index, uv_export
from torchkiln.customize.requirements_file import NO_IMPORT, RequirementsFile, local_path
from torchkiln.errors import InputError
from torchkiln.files import UNDECODABLE, read_text
from torchkiln.matrix.table import read_toml

PYPROJECT = "pyproject.toml"
_PATTERNS = (
    *("uv.lock", "pylock.toml", PYPROJECT, "requirements.txt", "environment.y*ml", "pylock.*.toml"),
    *("requirements*.txt", "requirements/**/*.txt", "env*.y*ml", "conda*.y*ml", "setup.py"),
)
"""In the order of preference."""
_FROM_THE_CELL = ("torch", "torchvision", "torchaudio", "triton")
_FOR_ANOTHER_SYSTEM = r"(?m)^ *- .*# *\[(win(32|64)?|osx|not (linux|unix))\] *$"
"""conda-lock's selectors."""
_CORRECT_IT = "correct it, or name another file with --requirements."
_FOR_DEVELOPERS = r"(?i)(?<![a-z])(dev|tests?|docs?|lint|ci)(?![a-z])"


_Requirement = Annotated[str, AfterValidator(lambda text: str(Requirement(text)))]


class _Project(BaseModel):
    name: str = ""
    version: Annotated[str, AfterValidator(lambda text: str(Version(text)))] = "0"
    dynamic: list[str] = []
    dependencies: list[_Requirement] = []
    extras: dict[str, list[_Requirement]] = Field({}, alias="optional-dependencies")
    scripts: dict[str, str] = {}
    entry_points: dict[str, dict[str, str]] = Field({}, alias="entry-points")


class _Pyproject(BaseModel):
    project: _Project | None = None
    groups: dict[str, list[Any]] = Field({}, alias="dependency-groups")
    tool: dict[str, Any] = {}


def read_pyproject(path: Path) -> dict[str, Any]:
    """With the types checked: a string in place of a list would be read as one package for each letter."""
    try:
        _Pyproject.model_validate(document := read_toml(path))
    except ValidationError as error:
        first = error.errors()[0]
        key, reason = ".".join(map(str, first["loc"])), first["msg"].splitlines()[0].removeprefix("Value error, ")
        raise InputError(f"{path} cannot be read: {key}: {reason}.", _CORRECT_IT) from None
    return document


def find_requirements(root: Path) -> list[str]:
    """The files of the best kind that the project has."""
    for pattern in _PATTERNS:
        names = [path.relative_to(root).as_posix() for path in sorted(root.glob(pattern)) if _has_requirements(path)]
        if names := [name for name in names if not re.search(_FOR_DEVELOPERS, name)]:
            return names
    return []


def _has_requirements(path: Path) -> bool:
    if path.name == PYPROJECT:
        document = read_pyproject(path)
        if _needs_poetry(document):
            return not any(path.parent.glob("requirements*.txt"))
        project = document.get("project", {})
        is_dynamic = "dependencies" in project.get("dynamic", ())
        return bool(project.get("dependencies") or is_dynamic or "poetry" in document.get("tool", {}))
    if path.suffix in (".yml", ".yaml"):
        return bool(re.search(r"(?m)^dependencies *:", read_text(path)))
    return path.is_file()


def _needs_poetry(document: dict[str, Any]) -> bool:
    """Its own syntax is read by a build of the package, if there is one."""
    poetry, project = document.get("tool", {}).get("poetry"), document.get("project", {})
    if not isinstance(poetry, dict) or not poetry.get("dependencies") or project.get("dependencies"):
        return False
    return "build-system" not in document or poetry.get("package-mode") is False


def read_requirements(path: Path, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> RequirementsFile:
    reader = _reader_for(path.name)
    if (extras or groups) and reader not in (_read_pyproject, _read_uv_lock, _read_setup):
        raise InputError(f"{path} has no extras or groups.", f"drop them, or use {PYPROJECT} or uv.lock.")
    if not reader:
        return RequirementsFile.read(path)
    file = RequirementsFile()
    try:
        reader(file, path, extras, groups)
        SpecifierSet(file.python)
    except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        cause = f"{path} cannot be read: {reason}."
        raise InputError(cause, _CORRECT_IT) from None
    return file


def _reader_for(name: str) -> Callable[[RequirementsFile, Path, Sequence[str], Sequence[str]], None] | None:
    readers = {
        r"uv\.lock": _read_uv_lock,
        r"pylock(\..+)?\.toml": _read_pylock,
        r".*\.toml": _read_pyproject,
        r"setup\.(py|cfg)": _read_setup,
        r".*\.ya?ml": _read_environment,
    }
    return next((reader for pattern, reader in readers.items() if re.fullmatch(pattern, name)), None)


def _read_setup(file: RequirementsFile, path: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
    """Only a build can tell its requirements."""
    file.add(f".[{','.join(extras)}]" if extras else ".", path)


def _read_pyproject(file: RequirementsFile, path: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
    if _needs_poetry(document := read_pyproject(path)):
        fix = "run `poetry export --output requirements.txt`, and use that file."
        raise InputError(f"only Poetry can read the dependencies of {path}, since it builds no package.", fix)
    project, settings = document.get("project", {}), document.get("tool", {}).get("uv", {})
    file.python = project.get("requires-python", "")
    file.overrides += map(str, map(Requirement, settings.get("override-dependencies", ())))
    file.add("\n".join(settings.get("constraint-dependencies", ())), path, constrains=True)
    used = set[str]()
    for requirement in _listed(document, path, extras, groups):
        sources = _sources_for(requirement, settings, extras, groups)
        addressed = [source for source in sources if "index" not in source]
        for source in addressed:
            file.add(_from_source(requirement, source, settings, path), path)
        # Where no source's marker holds, it comes from the index.
        if all("marker" in source for source in addressed):
            file.add(str(requirement) + (f"  # {NO_IMPORT}" if any("path" in each for each in addressed) else ""), path)
        if canonicalize_name(requirement.name) not in _FROM_THE_CELL:
            used.update(source["index"] for source in sources if "index" in source)
    file.add("\n".join(_index_options(settings, used)), path)
    # As for uv, a project with no build system is a folder of scripts.
    is_package = "build-system" in document or path.with_name("setup.py").exists() or project.get("dynamic")
    if settings.get("package", is_package):
        _read_setup(file, path, extras, groups)


def _index_options(settings: dict[str, Any], used: set[str]) -> Iterator[str]:
    """uv's settings as pip's options."""
    if "index-url" in settings:
        yield f"--index-url={settings['index-url']}"
    for index in settings.get("index", ()):
        if not index.get("explicit") or index.get("name") in used:
            option = "index-url" if index.get("default") else "extra-index-url"
            yield f"--{'find-links' if index.get('format') == 'flat' else option}={shlex.quote(index['url'])}"
    for option in ("extra-index-url", "find-links"):
        yield from (f"--{option}={shlex.quote(url)}" for url in settings.get(option, ()))
    if settings.get("prerelease") == "allow":
        yield "--pre"


def _listed(document: dict[str, Any], path: Path, extras: Sequence[str], groups: Sequence[str]) -> list[Requirement]:
    """The dependencies that the file spells out. An extra may name the project itself, and a group another group."""
    project = document.get("project", {})
    tables = {"extra": project.get("optional-dependencies", {}), "group": document.get("dependency-groups", {})}
    is_static = project and "optional-dependencies" not in project.get("dynamic", ())
    seen = set[tuple[str, str]]()

    def of(kind: str, name: str) -> Iterator[Requirement]:
        known = {canonicalize_name(key): items for key, items in tables[kind].items()}
        if (key := canonicalize_name(name)) not in known and (kind == "group" or is_static):
            raise InputError(f"{path} has no {kind} {name!r}.", f"it has: {', '.join(known) or 'none'}.")
        if (kind, key) not in seen:
            seen.add((kind, key))
            yield from expanded(known.get(key, ()))

    def expanded(items: Sequence[Any]) -> Iterator[Requirement]:
        for item in items:
            if isinstance(item, dict):
                yield from of("group", item["include-group"])
            elif canonicalize_name((each := Requirement(item)).name) != canonicalize_name(project.get("name", "")):
                yield each
            else:
                yield from (found for extra in sorted(each.extras) for found in of("extra", extra))

    asked = [*(("extra", name) for name in extras), *(("group", name) for name in groups)]
    return [*expanded(project.get("dependencies", ())), *(found for each in asked for found in of(*each))]


def _sources_for(
    requirement: Requirement, settings: dict[str, Any], extras: Sequence[str], groups: Sequence[str]
) -> list[dict[str, Any]]:
    """Each may be for some platforms only, or for one extra or group."""
    by_name = {canonicalize_name(name): source for name, source in settings.get("sources", {}).items()}
    found = by_name.get(canonicalize_name(requirement.name), [])
    chosen = {"extra": set(map(canonicalize_name, extras)), "group": set(map(canonicalize_name, groups))}
    return [
        source
        for source in (found if isinstance(found, list) else [found])
        if all(canonicalize_name(source[kind]) in names for kind, names in chosen.items() if kind in source)
    ]


def _from_source(requirement: Requirement, source: dict[str, Any], settings: dict[str, Any], path: Path) -> str:
    """A requirement's line, with the address that `tool.uv.sources` gives it."""
    if "git" in source:
        reference = source.get("rev") or source.get("tag") or source.get("branch")
        address = f"git+{source['git'].removeprefix('git+')}" + (f"@{reference}" if reference else "")
    elif source.get("workspace"):
        members = (each for pattern in settings["workspace"]["members"] for each in path.parent.glob(pattern))
        names = {
            each: read_toml(each / PYPROJECT)["project"]["name"] for each in members if (each / PYPROJECT).exists()
        }
        folders = {canonicalize_name(name): each for each, name in names.items()}
        address = folders[canonicalize_name(requirement.name)].resolve().as_uri()
    elif "url" in source or "path" in source:
        address = source.get("url") or (path.parent / source["path"]).resolve().as_uri()
    else:
        return str(requirement)
    address += f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    markers = " and ".join(f"({marker})" for marker in (requirement.marker, source.get("marker")) if marker)
    return f"{requirement.name}{extras} @ {address}" + (f" ; {markers}" if markers else "")


def _read_uv_lock(file: RequirementsFile, path: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
    """With the project's own file, which may have gained a dependency since it was locked."""
    if not path.is_file():
        read_text(path)
    _read_pyproject(file, path.with_name(PYPROJECT), extras, groups)
    options = ["--no-default-groups", *(f"--extra={name}" for name in extras), *(f"--group={name}" for name in groups)]
    pinned = RequirementsFile()
    try:
        pinned.add(uv_export(path.parent, options), path)
    except ClientError as failure:
        raise InputError(f"uv cannot read {path}:\n{failure.tail()}", f"run `uv lock`, or use {PYPROJECT}.") from None
    file.lines[:0] = [replace(line, imports=False) for line in pinned.lines]
    # The lock has a repository's commit, where the project has its branch.
    locked = {canonicalize_name(each.name) for each in pinned.direct}
    gained = [each for each in file.direct if canonicalize_name(each.name) not in locked]
    remote = [replace(each, imports=False) for each in (*pinned.direct, *gained) if not local_path(each.address)]
    local = {each.address: each for each in (*pinned.direct, *file.direct) if local_path(each.address)}
    file.direct = [*remote, *local.values()]


def _read_pylock(file: RequirementsFile, path: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
    """Not its hashes: it often has only those of the platform that wrote it."""
    document = read_toml(path)
    file.python = document.get("requires-python", "")
    chosen = {"extras": (), "dependency_groups": document.get("default-groups", ())}
    if not (packages := document.get("packages")):
        raise ValueError("it has no packages")
    # Or a public package of the same name would take a private one's place.
    named = Counter(each["index"].rstrip("/") for each in packages if "index" in each)
    indexes = [url for url, _ in named.most_common() if not is_pytorch_index(url)]
    if indexes and public_index() not in indexes:
        file.index = indexes.pop(0)
    file.extra_indexes += [url for url in indexes if url != public_index()]
    for package in packages:
        if source := package.get("vcs") or package.get("directory") or package.get("archive"):
            address = source.get("url") or (path.parent / source["path"]).resolve().as_uri()
            address = f"{source['type']}+{address}@{source['commit-id']}" if "vcs" in package else address
            if below := source.get("subdirectory"):
                address += f"/{below}" if "directory" in package else f"#subdirectory={below}"
            line = f"{package['name']} @ {address}"
        else:
            line = f"{package['name']}=={package['version']}"
        # A requirement's marker cannot test for extras and groups, so those become tests that are always or never true.
        marker = re.sub(
            r"""["']([\w.-]+)["'] (not )?in (extras|dependency_groups)""",
            lambda test: f"os_name {'!=' if (test[1] in chosen[test[3]]) != bool(test[2]) else '=='} ''",
            package.get("marker", ""),
        )
        file.add(f"{line} ; {marker}" if marker else line, path)
    file.lines = [replace(line, imports=False) for line in file.lines]


def _read_environment(file: RequirementsFile, path: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
    # As text, or python=3.10 could become a number.
    document = yaml.load(re.sub(_FOR_ANOTHER_SYSTEM, "", read_text(path)), yaml.BaseLoader)
    if not isinstance(document, dict) or not isinstance(document.get("dependencies"), list):
        raise ValueError("it has no list of dependencies")
    for item in _for_linux(document["dependencies"]):
        lines = item["pip"] or [] if isinstance(item, dict) else [item]
        if not isinstance(lines, list):
            raise ValueError("`pip:` must be followed by a list")
        if not all(isinstance(line, str) and UNDECODABLE not in line for line in lines):
            raise ValueError("one of its dependencies is a list, or is not UTF-8")
        if isinstance(item, dict):
            # As conda's own manual has long spelled it.
            file.add("\n".join(re.sub(r"^-r +file:(?!//)", "-r ", line) for line in lines), path)
        elif item:
            name, versions = parse_conda_spec(item)
            if name == "python":
                file.python = re.sub(r"^==(\d+\.\d+)\b[^,]*$", r"==\1.*", versions)
            else:
                file.conda.append(item)


def _for_linux(items: list[Any]) -> Iterator[Any]:
    """mamba's selectors are written `sel(linux): NAME`."""
    for item in items:
        if isinstance(item, dict) and any(key.startswith("sel(") for key in item):
            yield from (spec for key, spec in item.items() if key in ("sel(linux)", "sel(unix)"))
        else:
            yield item


def parse_conda_spec(spec: str) -> tuple[str, str]:
    """The name, and the versions in pip's syntax. Its channel and its build say nothing about a wheel."""
    if not (found := re.fullmatch(r"(?a)(?:.*::)?(\w[\w.-]*+)(?<![_.-]) *([^[]*)(\[.*\])?", spec.strip())):
        raise ValueError(f"{spec!r} is not a conda package")
    in_brackets = re.search(r"""version *= *(?:["'](.*?)["']|([^],]+))""", found[3] or "")
    rest = re.sub(r"(?<=[<>=!~,|]) +| +(?=[,|])", "", in_brackets[1] or in_brackets[2] if in_brackets else found[2])
    # pip has no `or`, so of 1.2|1.3 it gets the last.
    parts = re.sub(r"(?<=[\w*])[ =].*", "", rest).rpartition("|")[2].split(",")
    try:
        return found[1].lower(), str(SpecifierSet(",".join(map(_pips_version, parts))))
    except ValueError:  # such as openssl's 1.1.1w
        return found[1].lower(), ""


def _pips_version(part: str) -> str:
    if fuzzy := re.fullmatch(r"=?(\d[\w.]*?)\.?\*?", part):
        return f"=={fuzzy[1]}.*" if re.fullmatch(r"[\d.]+", fuzzy[1]) else f"=={fuzzy[1]}"
    return re.sub(r"\.?\*$", ".*" if part.startswith(("==", "!=")) else "", part)


def build_system(folder: Path) -> dict[str, Any]:
    default = {"requires": ["setuptools", "wheel"], "build-backend": "setuptools.build_meta:__legacy__"}
    if not (file := folder / PYPROJECT).is_file():
        return default
    try:
        return default | tomllib.loads(file.read_text("utf-8")).get("build-system", {})
    except ValueError as error:
        raise ClientError(f"its {PYPROJECT} cannot be read: {error}") from None
