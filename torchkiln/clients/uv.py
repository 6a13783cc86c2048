"""uv, as the resolver of wheels for a Python and a platform other than the host's."""

import json
import re
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uv

from torchkiln.clients import process
from torchkiln.clients.indexes import Indexes
from torchkiln.matrix.model import Platform

ALL = ":all:"
_CUDA_BUILDS = ("torch", "torchvision", "torchaudio")
_KNOWN_GLIBC_MINORS = (17, 28, *range(31, 41))


@dataclass(frozen=True)
class Target:
    python: str
    platform: Platform
    glibc: str

    @property
    def glibc_minor(self) -> int:
        return max(minor for minor in _KNOWN_GLIBC_MINORS if minor <= int(self.glibc.split(".")[1]))


class SourceOnlyError(Exception):
    """The versions that pip would take have no wheel for the target."""

    def __init__(self, pins: Sequence[str]) -> None:
        self.pins = pins


def run(arguments: Sequence[str | Path], indexes: Indexes, folder: Path) -> str:
    env = {"UV_PYTHON_DOWNLOADS": "never", "UV_SYSTEM_CERTS": "1"}
    if main := indexes.main_for_uv:
        env["UV_DEFAULT_INDEX"] = main
    if indexes.extra.indexes:
        env["UV_INDEX"] = " ".join(indexes.extra.indexes)
    if indexes.extra.find_links:
        env["UV_FIND_LINKS"] = ",".join(indexes.extra.find_links)
    if indexes.extra.trusted_hosts:
        env["UV_INSECURE_HOST"] = " ".join(indexes.extra.trusted_hosts)
    if indexes.extra.like_pip:
        env["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    if indexes.extra.prereleases:
        env["UV_PRERELEASE"] = "allow"
    return process.run([uv.find_uv_bin(), "--quiet", *arguments], cwd=folder, env=env)


def _compile(
    requirements: Sequence[str], target: Target, indexes: Indexes, folder: Path, output: str, *options: str
) -> str:
    project = f'[project]\nname = "the-image"\nversion = "0"\ndependencies = {json.dumps(list(requirements))}\n'
    if indexes.torch:
        # Only these: PyTorch's index also holds old copies of other packages.
        project += "[tool.uv.sources]\n" + "".join(f'{name} = {{ index = "torch" }}\n' for name in _CUDA_BUILDS)
        project += f'[[tool.uv.index]]\nname = "torch"\nurl = {json.dumps(indexes.torch)}\nexplicit = true\n'
        project += 'format = "flat"\n' if indexes.torch_flat else ""
    (folder / "pyproject.toml").write_text(project)
    for_target = [f"--python-version={target.python}"]
    for_target.append(f"--python-platform={target.platform}-manylinux_2_{target.glibc_minor}")
    run(["pip", "compile", "pyproject.toml", "--no-header", *for_target, *options, "-o", output], indexes, folder)
    return (folder / output).read_text()


def resolve(
    requirements: Sequence[str],
    constraints: Sequence[str],
    preferred: Sequence[str],
    target: Target,
    indexes: Indexes,
    folder: Path,
    only_binary: Sequence[str] = (ALL,),
) -> list[str]:
    """`name==version` for all that `requirements` need, keeping the `preferred` pins where they still fit."""
    (folder / "constraints.txt").write_text("\n".join(constraints))
    (folder / "pins.txt").write_text("\n".join(preferred))
    options = ["--no-annotate", "-c", "constraints.txt", *(f"--only-binary={name}" for name in only_binary)]
    if ALL not in only_binary:
        # With no build backend installed, uv fails and names the source distribution that it would build.
        run(["venv", "--no-project", f"--python={sys.executable}", "bare"], indexes, folder)
        options += ["--no-build-isolation", f"--python={folder}/bare"]
    try:
        pins = _compile(requirements, target, indexes, folder, "pins.txt", *options)
    except process.ClientFailure as failure:
        if source := re.search(r"Failed to (?:download and )?build\s+`([\w.-]+==[^`]+)`", failure.output):
            raise SourceOnlyError([source[1]]) from None
        raise
    return re.findall(r"^[\w.-]+==\S+", pins, re.MULTILINE)


def list_wheels(pins: Sequence[str], target: Target, indexes: Indexes, folder: Path) -> list[dict[str, Any]]:
    """The `packages` of a pylock.toml: the files that the index has for each pin."""
    options = ["--no-build-isolation", f"--python={folder}/bare"] if (folder / "bare").exists() else ["--no-build"]
    packages: list[dict[str, Any]] = tomllib.loads(
        _compile(pins, target, indexes, folder, "pylock.toml", "--no-deps", *options)
    ).get("packages", [])
    return packages
