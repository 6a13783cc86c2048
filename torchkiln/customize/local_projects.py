"""A project in a local folder, such as `-e .`. Pure Python is linked, so that an edit needs no new lock or image."""

import base64
import csv
import hashlib
import io
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchkiln.clients import process
from torchkiln.customize.project_files import PYPROJECT, read_pyproject
from torchkiln.customize.requirements_file import BUILD_FILES
from torchkiln.files import sha256_bytes, sha256_json

COMPILED_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".f90"}
WORKSPACE_VARIABLE = "TORCHKILN_WORKSPACE"
OUR_FILES = re.compile(
    r"images/(matrix\.toml|(expected|digests)\.json|\d[^/]*/(Dockerfile\.[^/]+|run\.json))|sbom/.*\.cdx\.json"
    r"|(lockfiles|.*\.locks)/.*|\.github/workflows/torchkiln\.yml"
)
"""They are committed after the lock and the build, and must change neither."""
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".pxd", ".pxi"}
_SOURCE_SUFFIXES = COMPILED_SUFFIXES | _HEADER_SUFFIXES | {".py", ".rs", ".toml", ".cfg", ".cmake", ".in"}
_SOURCE_NAMES = ("CMakeLists.txt", "meson.build", "Cargo.lock")
_COMPILES = rb"ext[_-]modules|rust_extensions|maturin|scikit.build|mesonpy"
_LINK = (
    f"import os, sys; sys.path += [os.path.normpath(os.path.join(top, part)) for top in "
    f"(os.environ.get('{WORKSPACE_VARIABLE}', '/workspace'), os.environ.get('TORCHKILN_PREFIX', '') + '/opt/app') "
    "for part in {}]\n"
)
"""The mounted working tree comes first, and then the copy that `image.code` makes."""


def is_compiled(folder: Path) -> bool:
    return any(re.search(_COMPILES, file.read_bytes()) for file in _build_files(folder))


def folder_digest(folder: Path) -> str:
    """Of all that decides its wheel. Line endings depend on the checkout."""
    files = _build_files(folder)
    if is_compiled(folder):
        files = _sources(folder)
    if not static_metadata(folder):
        files += sorted([*folder.glob("requirements*.txt"), *folder.glob("requirements/*.txt")])
    contents = {file.relative_to(folder).as_posix(): file.read_bytes().replace(b"\r\n", b"\n") for file in files}
    return sha256_json({name: sha256_bytes(data) for name, data in contents.items()})


def _sources(folder: Path) -> list[Path]:
    """The wheel holds its packages' data too, such as configs."""
    files = [file for file in project_files(folder) if not OUR_FILES.fullmatch(file.relative_to(folder).as_posix())]
    packages = {file.parent for file in files if file.name == "__init__.py"} - {folder}
    return [
        file
        for file in files
        if file.suffix in _SOURCE_SUFFIXES
        or file.name in _SOURCE_NAMES
        or (packages.intersection(file.parents) and file.suffix not in (".pyc", ".so", ".o"))
    ]


def _build_files(folder: Path) -> list[Path]:
    return [folder / name for name in BUILD_FILES if (folder / name).is_file()]


def project_files(folder: Path) -> list[Path]:
    """Those that git tracks, if it tracks the project: datasets and runs may lie beside them."""
    try:
        names = process.run(["git", "ls-files", "--recurse-submodules", "-z"], cwd=folder).split("\0")
    except (process.ClientError, FileNotFoundError):
        names = []
    files = [folder / name for name in names if name]
    if not set(_build_files(folder)) <= set(files):
        files = [
            file for file in folder.rglob("*") if not re.search(r"(^|/)\.|\.locks/", str(file.relative_to(folder)))
        ]
    return sorted(file for file in files if file.is_file())


def copy_project(folder: Path, to: Path) -> Path:
    """A build would litter the folder itself."""
    for file in project_files(folder):
        (copy := to / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    if (folder / ".git").is_dir():  # for a version that comes from its tags
        (to / ".git").symlink_to(folder / ".git")
    return to


def static_metadata(folder: Path) -> dict[str, str] | None:
    """METADATA and entry_points.txt, if pyproject.toml has all that they need. That spares a build."""
    project = read_pyproject(folder / PYPROJECT).get("project", {}) if (folder / PYPROJECT).is_file() else {}
    if not {"name", "version"} <= project.keys() or set(project.get("dynamic", ())) - {"readme", "description"}:
        return None
    requires = list(project.get("dependencies", ()))
    for extra, items in project.get("optional-dependencies", {}).items():
        for each in map(Requirement, items):
            condition, each.marker = f"({each.marker}) and " if each.marker else "", None
            requires.append(f'{each} ; {condition}extra == "{canonicalize_name(extra)}"')
    groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
    sections = (f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in items.items()) for name, items in groups.items())
    metadata = _metadata(project["name"], project["version"], requires, project.get("optional-dependencies", {}))
    return {"METADATA": metadata, "entry_points.txt": "".join(sections)}


def built_metadata(wheel: Path) -> dict[str, str]:
    with zipfile.ZipFile(wheel) as archive:
        files = {Path(name).name: name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/[^/]+", name)}
        found = parse_email(archive.read(files["METADATA"]))[0]
        scripts = archive.read(files["entry_points.txt"]).decode() if "entry_points.txt" in files else ""
    metadata = _metadata(
        found["name"], found["version"], found.get("requires_dist", ()), found.get("provides_extra", ())
    )
    return {"METADATA": metadata, "entry_points.txt": scripts}


def _metadata(name: str, version: str, requires: Iterable[str], extras: Iterable[str]) -> str:
    lines = ["Metadata-Version: 2.3", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {canonicalize_name(extra)}" for extra in extras]
    # Where one comes from is for the project's own lines to say.
    lines += [f"Requires-Dist: {re.sub(r' *@ *[^ ]+', '', text, count=1)}" for text in requires]
    return "\n".join(lines) + "\n"


def write_link(folder: Path, workspace: Path, metadata: Mapping[str, str], built: Path | None, to: Path) -> Path:
    """A wheel with the project's metadata and scripts, which puts the folders of its packages on `sys.path`."""
    found = parse_email(metadata["METADATA"])[0]
    module, version = canonicalize_name(found["name"]).replace("-", "_"), Version(found["version"])
    roots = [(folder / root).relative_to(workspace).as_posix() for root in _import_roots(folder, module, built)]
    files = {f"{module}-{version}.dist-info/{name}": text.encode() for name, text in metadata.items()}
    files[f"{module}-{version}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"__editable__.{module}.pth"] = _LINK.format(ascii(roots)).encode()
    return _write_wheel(
        to / f"{module}-{version}-py3-none-any.whl", {name: (data, False) for name, data in files.items()}
    )


def _import_roots(folder: Path, module: str, built: Path | None) -> list[str]:
    modules = [f"{module}/__init__.py"]
    if built:
        with zipfile.ZipFile(built) as archive:
            modules = list({name.split("/")[0]: name for name in archive.namelist() if name.endswith(".py")}.values())
    candidates = [".", *sorted(each.name for each in folder.iterdir() if each.is_dir() and each.name != "build")]
    roots = {next((root for root in candidates if (folder / root / name).is_file()), "") for name in modules} - {""}
    has_src_layout = (folder / "src").is_dir() and not (folder / "src/__init__.py").exists()
    return sorted(roots) or ["src" if has_src_layout else "."]


def normalized(wheel: Path, to: Path) -> Path:
    """The same files with no trace of the build's time, order, umask or zlib, so that each build has one hash."""
    with zipfile.ZipFile(wheel) as archive:
        members = [each for each in archive.infolist() if not each.is_dir()]
        files = {each.filename: (archive.read(each), bool(each.external_attr >> 16 & 0o100)) for each in members}
    return _write_wheel(to / wheel.name, files)


def _write_wheel(path: Path, files: Mapping[str, tuple[bytes, bool]]) -> Path:
    """`files` has each one's content, and whether it is executable."""
    record = (
        next(name for name in files if re.fullmatch(r"[^/]+\.dist-info/WHEEL", name)).removesuffix("WHEEL") + "RECORD"
    )
    files, listing = {name: files[name] for name in sorted(files) if name != record}, io.StringIO()
    rows = csv.writer(listing, lineterminator="\n")
    for name, (data, _) in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.writerow([name, f"sha256={digest}", len(data)])
    rows.writerow([record, "", ""])
    with zipfile.ZipFile(path, "w") as archive:
        for name, (data, is_executable) in (*files.items(), (record, (listing.getvalue().encode(), False))):
            member = zipfile.ZipInfo(name, (2024, 1, 1, 0, 0, 0))
            member.create_system, member.external_attr = 3, (0o100755 if is_executable else 0o100644) << 16
            archive.writestr(member, data)
    return path
