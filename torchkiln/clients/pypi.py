"""Python package indexes: uv or pip-tools resolves, pip downloads wheels, and unearth downloads source."""

import functools
import importlib.util
import json
import logging
import os
import re
import ssl
import subprocess
import sys
import tarfile
import threading
import tomllib
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2
import unearth
import uv
from packaging import tags
from packaging.utils import parse_wheel_filename
from unearth.fetchers import PyPIClient

from torchkiln.clients import conda, process
from torchkiln.clients.process import ClientError
from torchkiln.clients.store import Store
from torchkiln.lockfile import Wheel
from torchkiln.matrix.mirrors import PYTORCH_INDEX, Mirrors, expand_variables
from torchkiln.matrix.model import Cell, Platform
from torchkiln.matrix.project import host_platform

_PIP = (sys.executable, "-m", "pip")
_ONE_PACKAGE = ("--no-deps", "--no-cache-dir", "--ignore-requires-python")
_NON_INTERACTIVE = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PYTHONUNBUFFERED": "1"}
_ASKING_PIP = threading.Lock()
"""So that resolutions which start together start one pip."""
ALL_PACKAGES = ":all:"
_CUDA_BUILDS = ("torch", "torchvision", "torchaudio")
_KNOWN_GLIBC_MINORS = (17, 28, *range(31, 41))
_DOWNLOAD_ERRORS = (unearth.UnpackError, unearth.URLError, unearth.VCSBackendError, httpx2.HTTPError, OSError)
_ARCHIVE_ERRORS = (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class ExtraSources:
    """Extra indexes and links, from the matrix or a requirements file."""

    indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    main: str | None = None
    """Replaces the default index, but not the index of a --mirror."""
    trusted_hosts: tuple[str, ...] = ()
    search_all: bool = False
    """Search later indexes when the first one that has a package has no matching version."""
    prereleases: bool = False
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Indexes:
    """The indexes to use with one mirror profile."""

    main: str | None
    extra: ExtraSources
    torch: str | None = None
    """Only for cells whose torch comes from PyTorch's own index."""
    torch_flat: bool = False

    @property
    def is_one(self) -> bool:
        """With several, uv's cache cannot stand in: offline, it would skip a private index that it has no copy of."""
        return not self.extra.indexes and all(url.startswith("file:") for url in self.extra.find_links)

    @property
    def main_for_uv(self) -> str | None:
        """The index that uv resolves from. Source distributions must be downloaded from the same one."""
        with _ASKING_PIP:
            return (
                self.main or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or configured_index()
            )

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.main or "the default index", self.torch)))


def indexes_for(mirrors: Mirrors, extra: ExtraSources, cell: Cell | None) -> list[Indexes]:
    extra = replace(
        extra,
        indexes=tuple(map(expand_variables, extra.indexes)),
        find_links=tuple(map(expand_variables, extra.find_links)),
    )
    found = []
    for profile in mirrors.profiles:
        torch = None
        if cell and cell.index == "pytorch":
            torch = expand_variables(profile.torch or PYTORCH_INDEX).replace("{cuda}", cell.cuda_tag)
        main = profile.pip or extra.main
        found.append(Indexes(main and expand_variables(main), extra, torch, profile.torch_flat))
    return list(dict.fromkeys(found))


@functools.cache
def public_index() -> str:
    return str(unearth.PackageFinder().sources[0]["url"]).rstrip("/")


def is_pytorch_index(url: str) -> bool:
    return url.startswith(PYTORCH_INDEX.removesuffix("/{cuda}"))


@functools.cache
def configured_index() -> str | None:
    """The index that this machine's pip is set to. uv does not read pip's configuration."""
    listing = subprocess.run([*_PIP, "config", "list"], capture_output=True, text=True).stdout
    settings = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    keys = (f"{section}.index-url" for section in (":env:", "download", "install", "global"))
    return next((settings[key].strip("'") for key in keys if key in settings), None)


def _run_pip(command: Sequence[str | Path], indexes: Indexes, folder: Path, **options: Any) -> None:
    """URLs go in environment variables, since a command line would show their credentials to every user."""
    extra, links = list(indexes.extra.indexes), list(indexes.extra.find_links)
    if indexes.torch:
        (links if indexes.torch_flat else extra).append(indexes.torch)
    settings = {
        "PIP_INDEX_URL": indexes.main,
        # An empty value would leave the machine's own extra indexes in force.
        "PIP_EXTRA_INDEX_URL": " ".join(extra) or indexes.main,
        "PIP_FIND_LINKS": " ".join(links),
        "PIP_TRUSTED_HOST": " ".join(indexes.extra.trusted_hosts),
        "TMPDIR": str(folder),
    }
    env = _NON_INTERACTIVE | {name: value for name, value in settings.items() if value} | options.pop("env", {})
    process.run(command, cwd=folder, env=env, **options)


def pip_download(
    wheels: Iterable[Wheel], python: str, indexes: Indexes, folder: Path, on_bytes: Callable[[int], None]
) -> None:
    """Fetch `wheels` into `folder`. A wheel whose hash is not known yet has an empty one."""
    lines, platforms = [], set()
    for wheel in wheels:
        lines.append(f"{wheel.name}==={wheel.version}" + (f" --hash=sha256:{wheel.sha256}" if wheel.sha256 else ""))
        platforms |= {f"--platform={tag.platform}" for tag in parse_wheel_filename(wheel.filename)[3]}
    (folder / "wanted.txt").write_text("\n".join(lines))
    seen = 0

    def on_line(line: str) -> bool:
        nonlocal seen
        if match := re.match(r"Progress (\d+) of", line):
            on_bytes(max(int(match[1]) - seen, 0))
            seen = int(match[1])
        return bool(match)

    target = ["--only-binary=:all:", "--implementation=cp", f"--python-version={python}", *sorted(platforms)]
    options = [*_ONE_PACKAGE, *target, "--progress-bar=raw", "--resume-retries=30", "--retries=2"]
    _run_pip([*_PIP, "download", *options, "--dest=.", "--requirement=wanted.txt"], indexes, folder, on_line=on_line)


def download_wheel(url: str, hashes: Iterable[str], python: str, indexes: Indexes, folder: Path) -> Path:
    filename = unquote(urlsplit(url).path.rpartition("/")[2])
    platforms = [f"--platform={tag.platform}" for tag in parse_wheel_filename(filename)[3]]
    (folder / "wanted.txt").write_text(url + "".join(f" --hash=sha256:{sha256}" for sha256 in hashes))
    options = [f"--python-version={python}", *platforms, "--dest=.", "--requirement=wanted.txt", *_ONE_PACKAGE]
    _run_pip([*_PIP, "download", *options], indexes, folder)
    return next(folder.glob("*.whl"))


def build_wheel(
    project: Path, config_settings: Iterable[str], build_pins: Iterable[str], indexes: Indexes, folder: Path
) -> Path:
    """On this machine, in an isolated environment."""
    (folder / "build-pins.txt").write_text("\n".join(build_pins))
    options = ["--wheel", "--force-pep517", "--no-sources", "--no-config", "--build-constraints=build-pins.txt"]
    options += [f"--python={sys.executable}", *(f"--config-setting={setting}" for setting in config_settings)]
    _run_uv(["build", project, *options, "--out-dir=."], indexes, folder, quiet=False)
    return next(folder.glob("*.whl"))


@dataclass(frozen=True)
class Target:
    """The Python and the system that wheels are resolved for."""

    python: str
    platform: Platform
    glibc: str

    @property
    def glibc_minor(self) -> int:
        return max(minor for minor in _KNOWN_GLIBC_MINORS if minor <= int(self.glibc.split(".")[1]))

    @functools.cached_property
    def _tag_ranks(self) -> dict[tags.Tag, int]:
        """The tags that the image's Python supports, best first, as pip would rank them there."""
        platforms = []
        for minor in range(self.glibc_minor, 4, -1):
            platforms.append(f"manylinux_2_{minor}_{self.platform}")
            if old_name := {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}.get(minor):
                platforms.append(f"{old_name}_{self.platform}")
        platforms.append(f"linux_{self.platform}")
        version = tuple(map(int, self.python.split(".")))
        name = "cp" + self.python.replace(".", "")
        ordered = [*tags.cpython_tags(version, [name], platforms), *tags.compatible_tags(version, name, platforms)]
        return {tag: rank for rank, tag in reversed(list(enumerate(ordered)))}

    def rank(self, filename: str) -> int | None:
        """Lower is better. None if the wheel does not fit."""
        ranks = self._tag_ranks
        return min((ranks[tag] for tag in parse_wheel_filename(filename)[3] if tag in ranks), default=None)


class SourceOnlyError(Exception):
    """The versions that pip would take have no wheel for the target."""

    def __init__(self, pins: Sequence[str]) -> None:
        self.pins = pins


def _run_uv(arguments: Sequence[str | Path], indexes: Indexes, folder: Path, *, quiet: bool = True) -> str:
    settings = {
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_SYSTEM_CERTS": "1",
        "UV_DEFAULT_INDEX": indexes.main_for_uv,
        "UV_INDEX": " ".join(indexes.extra.indexes),
        "UV_FIND_LINKS": ",".join(indexes.extra.find_links),
        "UV_INSECURE_HOST": " ".join(indexes.extra.trusted_hosts),
        "UV_INDEX_STRATEGY": "unsafe-first-match" if indexes.extra.search_all else None,
        "UV_PRERELEASE": "allow" if indexes.extra.prereleases else None,
    }
    env = {name: value for name, value in settings.items() if value}
    return process.run([uv.find_uv_bin(), *(["--quiet"] if quiet else []), *arguments], cwd=folder, env=env)


def uv_export(folder: Path, options: Sequence[str]) -> str:
    """The uv.lock of the project in `folder`, as requirements. It needs no network, and changes no file."""
    command = ["export", "--frozen", "--offline", "--no-header", "--no-annotate", "--no-emit-project", *options]
    return process.run([uv.find_uv_bin(), "--quiet", *command, "--output-file=/dev/stdout"], cwd=folder)


def _uv_compile(
    requirements: Sequence[str], target: Target, indexes: Indexes, folder: Path, output: str, *options: str
) -> str:
    project = f'[project]\nname = "the-image"\nversion = "0"\ndependencies = {json.dumps(list(requirements))}\n'
    project += f"[tool.uv]\noverride-dependencies = {json.dumps(list(indexes.extra.overrides))}\n"
    if indexes.torch:
        # Only these: PyTorch's index also holds old copies of other packages.
        project += "[tool.uv.sources]\n" + "".join(f'{name} = {{ index = "torch" }}\n' for name in _CUDA_BUILDS)
        project += f'[[tool.uv.index]]\nname = "torch"\nurl = {json.dumps(indexes.torch)}\nexplicit = true\n'
        project += 'format = "flat"\n' if indexes.torch_flat else ""
    (folder / "pyproject.toml").write_text(project)
    # Or uv would search the machine for that version, and start each of pyenv's shims.
    python = folder / "bare" if "--no-build-isolation" in options else sys.executable
    for_target = [f"--python={python}", f"--python-version={target.python}"]
    for_target.append(f"--python-platform={target.platform}-manylinux_2_{target.glibc_minor}")
    _run_uv(["pip", "compile", "pyproject.toml", "--no-header", *for_target, *options, "-o", output], indexes, folder)
    return (folder / output).read_text()


def uv_resolve(
    requirements: Sequence[str], target: Target, indexes: Indexes, folder: Path, only_binary: Sequence[str]
) -> list[str]:
    """`name==version` for all that `requirements` need. `folder` has constraints.txt, and pins.txt to prefer."""
    options = ["--no-annotate", "-c", "constraints.txt", *(f"--only-binary={name}" for name in only_binary)]
    if ALL_PACKAGES not in only_binary:
        # With no build backend installed, uv fails and names the source distribution that it would build.
        _run_uv(["venv", "--no-project", f"--python={sys.executable}", "bare"], indexes, folder)
        options.append("--no-build-isolation")
    try:
        pins = _uv_compile(requirements, target, indexes, folder, "pins.txt", *options)
    except ClientError as failure:
        if source := re.search(r"Failed to (?:download and )?build\s+`([\w.-]+==[^`]+)`", failure.output):
            raise SourceOnlyError([source[1]]) from None
        raise
    return _pins_in(pins)


def uv_confirm(
    requirements: Sequence[str], pins: Collection[str], target: Target, indexes: Indexes, folder: Path
) -> list[str] | None:
    """Like `uv_resolve` with no network, where constraints.txt has `pins` and those leave nothing to choose."""
    options = ["--no-annotate", "-c", "constraints.txt", f"--only-binary={ALL_PACKAGES}", "--offline"]
    if pins and indexes.is_one:
        with suppress(ClientError):
            found = _pins_in(_uv_compile(requirements, target, indexes, folder, "confirmed.txt", *options))
            return found if set(found) <= set(pins) else None
    return None


def _pins_in(text: str) -> list[str]:
    """A wheel that was given by its URL is listed so."""
    by_url = (parse_wheel_filename(unquote(name)) for name in re.findall(r"(?m)^[\w.-]+ @ \S*/(\S+\.whl)", text))
    return [*re.findall(r"(?m)^[\w.-]+==\S+", text), *(f"{name}=={version}" for name, version, _, _ in by_url)]


def list_wheels(
    pins: Sequence[str], target: Target, indexes: Indexes, folder: Path, *, just_resolved: bool = False
) -> list[dict[str, Any]]:
    """The `packages` of a pylock.toml: the files that the index has for each pin."""

    def packages(*more: str) -> list[dict[str, Any]]:
        pylock = _uv_compile(pins, target, indexes, folder, "pylock.toml", "--no-deps", builds, *more)
        return tomllib.loads(pylock).get("packages", [])

    builds = "--no-build-isolation" if (folder / "bare").exists() else "--no-build"
    if just_resolved and indexes.is_one:  # or uv would ask most mirrors for each page again
        with suppress(ClientError):
            return packages("--offline")
    return packages()


def compatible_files(package: dict[str, Any], target: Target) -> dict[str, dict[str, Any]]:
    """Of one of those packages, the wheels that the target supports, by file name."""
    files = {
        file.get("name") or unquote(urlsplit(file.get("url") or file["path"]).path).rpartition("/")[2]: file
        for file in package.get("wheels", [])
    }
    return {name: files[name] for name in sorted(files) if target.rank(name) is not None}


def pip_tools_python(python: str, indexes: Indexes, channel: str | None, store: Store) -> Path:
    if python == f"{sys.version_info.major}.{sys.version_info.minor}" and importlib.util.find_spec("piptools"):
        return Path(sys.executable)
    prefix = store.folder("pip-tools") / python
    if not (prefix / "bin/pip-compile").exists():
        conda.install(conda.solve([f"python={python}"], host_platform(), channel, store), prefix, store)
        _run_uv(["pip", "install", "--python", prefix / "bin/python", "pip-tools"], indexes, prefix)
    return prefix / "bin/python"


def pip_tools_resolve(requirements: Sequence[str], python: Path, indexes: Indexes, folder: Path) -> list[str]:
    """Like `uv_resolve`, for teams that must use pip-compile. It only resolves for the Python that it runs on."""
    (folder / "wanted.in").write_text("\n".join(requirements))
    options = ["--quiet", "--no-config", "--allow-unsafe", "--strip-extras", "--pip-args=--only-binary=:all:"]
    options += ["-c", "constraints.txt", "-o", "pins.txt"]
    # Run in `folder`: in a checkout, our build.py would shadow the `build` that pip-tools imports.
    _run_pip([python, "-m", "piptools", "compile", *options, "wanted.in"], indexes, folder, env={"PYTHONPATH": ""})
    return _pins_in((folder / "pins.txt").read_text())


# Its warnings would show URLs with their tokens.
logging.getLogger("unearth").addHandler(logging.NullHandler())


def session_for(indexes: Indexes) -> PyPIClient:
    """With the indexes' credentials, and the system's certificates, as pip and uv use."""
    session = PyPIClient(verify=ssl.create_default_context(), timeout=60)
    session.auth = unearth.auth.MultiDomainBasicAuth(prompting=False, index_urls=_index_urls(indexes))
    return session


def download_source(source: str, hashes: Sequence[str], indexes: Indexes, to: Path) -> Path:
    """Unpack a URL or a pin into `to`, and return the folder to build. pip cannot download source without building."""
    urls = _index_urls(indexes)
    with session_for(indexes) as session:
        try:
            if "://" not in source and not indexes.extra.search_all:
                urls = [_first_index_with(source.partition("==")[0], urls, session)]
            finder = unearth.PackageFinder(
                session,  # type: ignore[arg-type]  # unearth's own client does not fit its protocol
                index_urls=urls,
                find_links=indexes.extra.find_links,
                trusted_hosts=indexes.extra.trusted_hosts,
                ignore_compatibility=True,
                no_binary=[":all:"],
                respect_source_order=True,
            )
            if "://" in source:
                link = unearth.Link(source)
            elif best := finder.find_best_match(source, allow_yanked=True, allow_prereleases=True).best:
                link = best.link
            else:
                raise ClientError(f"{' and '.join(urls)} has no wheel for this image, and no source distribution")
            folder = finder.download_and_unpack(link, to, to.parent, {"sha256": list(hashes)} if hashes else None)
        except _DOWNLOAD_ERRORS as error:
            raise ClientError(str(error).strip() or "the repository has no such branch, tag or commit") from None
        except _ARCHIVE_ERRORS as error:
            raise ClientError(f"it is damaged, or not an archive: {error}") from None
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise ClientError(f"there is no pyproject.toml or setup.py in its folder `{folder.relative_to(to)}`")
    return folder


def _index_urls(indexes: Indexes) -> list[str]:
    """The indexes that uv resolved from, in uv's order."""
    urls = [*(indexes.extra.indexes or os.environ.get("UV_INDEX", "").split())]
    urls.append(indexes.main_for_uv or public_index())
    return [re.sub(r"^[\w-]+=", "", url) for url in urls]


def _first_index_with(name: str, urls: Sequence[str], session: PyPIClient) -> str:
    """unearth skips an index that fails, and would then download a public package in place of a private one."""
    for url in urls[:-1]:
        if (answer := session.get(f"{url.rstrip('/')}/{name}/", follow_redirects=True)).status_code != 404:
            answer.raise_for_status()
            return url
    return urls[-1]
