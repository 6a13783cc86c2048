"""A small matrix of small wheels, on the real base and the real Python.

`torch` here is a few lines under that name: the builder never looks inside a wheel.
"""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import tomllib

from tests.support.commands import CHECKOUT, torchkiln
from tests.support.web import Site
from tests.support.wheels import make_sdist, make_wheel, write_pages
from torchkiln.clients.conda import SUBDIRS
from torchkiln.clients.store import Store
from torchkiln.fetch import off_lock_path
from torchkiln.files import sha256_file
from torchkiln.lock.requests import collect_locks, read_current, tool_request
from torchkiln.lockfile import Deb, read_lock
from torchkiln.matrix.project import Project, host_platform

NAME = "torchkiln-test"
NEW, OLD = "2.1.0-cuda12.1", "2.0.0-cuda11.7"
TAG = f"{NAME}:{NEW}-runtime"
_REAL = tomllib.loads((CHECKOUT / "images/matrix.toml").read_text())
MATRIX = f"""\
[image]
name = "{NAME}"
default_cell = "{NEW}"

[flavors.runtime]
apt = {json.dumps(_REAL["flavors"]["runtime"]["apt"])}
requirements = ["tiny"]

[layers]
cuda = ["nvidia-*"]
torch = ["torch", "torchvision"]

[[slim]]
files = ["nvidia_cublas/*.a"]
action = "remove"
why = "only a linker reads it"

[run]
shm_size = "256m"
ulimits = {{ nofile = 4321 }}

[[cells]]
torch = "2.1.0"
torchvision = "0.16.0"
cuda = "12.1"
python = "3.12"
min_driver = "525.60.13"
architectures = ["7.0", "8.0", "9.0"]

[[cells]]
torch = "2.0.0"
torchvision = "0.15.0"
cuda = "11.7"
python = "3.12"
min_driver = "450.80.02"
architectures = ["3.7", "7.0", "8.0"]
"""
_RUNTIME = """\
[build-system]
requires = ["flit-core"]
build-backend = "flit_core.buildapi"
[project]
name = "torchkiln-runtime"
version = "0"
description = "stands in for the runtime, which needs the real torch"
dependencies = []
[project.scripts]
kiln-entry = "kiln:enter"
[tool.flit.module]
name = "kiln"
"""
_ENTRY = "import os, sys\n\ndef enter():\n    os.execvp(sys.argv[1], sys.argv[1:])\n"


def fill_index(folder):
    # Incompressible, so that a download of it can be broken off in the middle.
    ballast = random.Random(0).randbytes(300_000)
    make_wheel(folder, "nvidia-cublas", "1.0", files={"nvidia_cublas/libstatic.a": ballast})
    for torch, vision in (("2.1.0", "0.16.0"), ("2.0.0", "0.15.0")):
        make_wheel(folder, "torch", torch, requires=["nvidia-cublas", "helper"])
        make_wheel(folder, "torchvision", vision, requires=[f"torch=={torch}"])
    make_wheel(folder, "helper", "1.0")
    make_wheel(
        folder,
        "tiny",
        "1.0",
        files={"tiny/cli.py": "def main():\n    print('tiny')\n"},
        scripts={"tiny": "tiny.cli:main"},
    )
    write_pages(folder)


def profile(name, url, **keys):
    """A profile that sends every client to `url`."""
    places = {"pip": "simple", "apt": "debian", "apt_security": "security", "ubuntu": "ubuntu", "conda": "conda"}
    keys = {key: f"{url}/{path}" for key, path in places.items()} | {"torch": f"{url}/{{cuda}}/simple"} | keys
    return f"\n[mirrors.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


@dataclass
class Small:
    root: Path
    cache: Path
    site: Site

    @classmethod
    def create(cls, folder, site):
        """Unlocked but for the base, Python and the tools, whose locks and files are the real ones."""
        small = cls(folder / "project", folder / "cache/torchkiln", site)
        for name in ("system", "python", "tools"):
            shutil.copytree(CHECKOUT / "lockfiles" / name, small.root / "lockfiles" / name)
        small.write("images/matrix.toml", MATRIX + profile("local", site.url))
        small.write("runtime/pyproject.toml", _RUNTIME)
        small.write("runtime/kiln/__init__.py", _ENTRY)
        small.store.files.mkdir(parents=True)
        real, project = Store(), Project.load(CHECKOUT)
        locks = collect_locks(project, project.matrix.cell(), "runtime", host_platform())
        system = locks.system
        if off_lock_path(system, real).exists():
            # The archive has dropped a locked package, and `fetch` took the current ones.
            shutil.copyfile(off_lock_path(system, real), small.root / f"lockfiles/system/runtime-{locks.platform}.txt")
            system = read_lock(off_lock_path(system, real), Deb)
        entries = [entry for lock in (system, locks.python, locks.micromamba, locks.uv) for entry in lock.entries]
        for name in ("crane", "cosign"):
            lock = read_current(tool_request(project, name, host_platform()))
            entries += [entry for entry in lock.entries if entry.name == name]
        for entry in entries:
            assert real.has(entry.sha256), "the tests download nothing: run `make test-ci`, which fetches first"
            small.store.path(entry.sha256).symlink_to(real.path(entry.sha256))
        return small

    def copy(self, to, name):
        """The same project, index and downloads, for images of another name."""
        other = Small(shutil.copytree(self.root, to / "project"), self.cache, self.site)
        other.edit(f'name = "{NAME}"', f'name = "{NAME}-{name}"')
        return other

    @property
    def store(self):
        return Store(self.cache)

    @property
    def env(self):
        return {"TORCHKILN_CACHE": str(self.cache), "TORCHKILN_MIRROR": "local", "UV_CACHE_DIR": str(self.cache / "uv")}

    def __call__(self, *arguments, env=None, **options):
        options = {"cwd": self.root} | options
        return torchkiln("--matrix", self.root, *arguments, env=self.env | (env or {}), **options)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def edit(self, old, new, name="images/matrix.toml"):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new, 1))

    def append(self, text):
        self.write("images/matrix.toml", (self.root / "images/matrix.toml").read_text() + text)

    def lock_file(self, cell=NEW):
        return self.root / "lockfiles" / cell / f"runtime-{host_platform()}.txt"

    def locks(self, cell=NEW):
        project = Project.load(self.root)
        return collect_locks(project, project.matrix.cell(cell), "runtime", host_platform())

    def publish(self, name, version, **options):
        wheel = make_wheel(self.site.root, name, version, **options)
        write_pages(self.site.root)
        return wheel

    def publish_source(self, name, version, files):
        """An sdist, beside whatever wheels the index has of it."""
        make_sdist(self.site.root, name, version, files)
        write_pages(self.site.root)

    def serve_conda(self, *, python):
        """A channel that lists these versions of Python. The files are stand-ins, good only for downloading."""
        subdir, packages = SUBDIRS[host_platform()], {}
        channel = self.site.root / "conda"
        for name in (subdir, "noarch"):
            (channel / name).mkdir(parents=True)
        for version in python:
            file = channel / subdir / f"python-{version}-0.conda"
            file.write_text(version)
            record = {"name": "python", "version": version, "build": "0", "build_number": 0, "subdir": subdir}
            packages[file.name] = record | {"depends": [], "sha256": sha256_file(file), "size": len(version)}
        (channel / subdir / "repodata.json").write_text(json.dumps({"packages.conda": packages}))
        (channel / "noarch/repodata.json").write_text("{}")
