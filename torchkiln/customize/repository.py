"""The user's repository: the matrix that `init` creates in it, and its code that goes into the image."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from torchkiln import progress
from torchkiln.clients import process
from torchkiln.errors import InputError
from torchkiln.files import write_text
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import BUILT_IN_ROOT, MATRIX_FILE, Project
from torchkiln.render import write_rendered


def init_matrix(root: Path, image: Mapping[str, Any], cells: Sequence[str], apt: Sequence[str]) -> Project:
    """`image` holds keys of `[image]`. The built-in locks are copied too, so that the first pins are tested ones."""
    if (root / MATRIX_FILE).exists():
        raise InputError(f"{root / MATRIX_FILE} already exists.", "edit it, or remove it to start again.")
    shipped = Project.load(BUILT_IN_ROOT)
    chosen = [shipped.matrix.cell(name) for name in dict.fromkeys(cells)] or [shipped.matrix.cell()]
    document: Any = tomlkit.parse((BUILT_IN_ROOT / MATRIX_FILE).read_text("utf-8"))
    document["image"].update({key: value for key, value in image.items() if value}, default_cell=chosen[0].name)
    packages = document["flavors"][BASE_FLAVOR]["apt"]
    packages.extend(name for name in dict.fromkeys(apt) if name not in packages)
    for position in reversed(range(len(shipped.matrix.cells))):
        if shipped.matrix.cells[position] not in chosen:
            del document["cells"][position]
    # Validate before anything is written, so that a bad value leaves nothing behind.
    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, "matrix.toml"), tomlkit.dumps(document))
        try:
            Project.load(Path(folder, "matrix.toml"))
        except InputError as error:
            raise InputError("these values cannot be used:\n" + error.cause.partition("\n")[2], "fix them.") from None
    write_text(root / MATRIX_FILE, tomlkit.dumps(document))
    pythons = [f"python/{cell.python}-*" for cell in chosen]
    compilers = [f"nvcc/{cell.cuda}-*" for cell in chosen]
    for pattern in ("system/*", "tools/*", *pythons, *compilers, *(f"{cell.name}/*" for cell in chosen)):
        for lock in shipped.lockfiles.glob(pattern):
            if not (copy := root / lock.relative_to(BUILT_IN_ROOT)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(lock, copy)
    project = Project.load(root)
    write_rendered(project)
    return project


_MAX_CODE_BYTES = 500_000_000


def code_files(project: Project) -> dict[str, bytes]:
    """File contents by relative path. Only files that git tracks, so that a stray `.env` or dataset stays out."""
    found: list[Path] = []
    for name in project.matrix.image.code:
        path = Path(os.path.normpath(project.root / name))
        if not path.exists() or not path.is_relative_to(project.root):
            raise InputError(f"image.code names {name}, which is not in {project.root}.", "fix it in the matrix.")
        tracked = [file for file in _tracked_files(project.root, path) if file.exists()]
        if not tracked:
            raise InputError(
                f"git tracks no file of {name}, and only tracked files are copied.", f"run `git add {name}`."
            )
        found += tracked
    for file in found:
        if file.is_dir():
            raise InputError(
                f"{file} is a link to a folder, or a submodule that is not checked out.",
                "replace the link with a copy, or run `git submodule update --init`.",
            )
        if not file.resolve().is_relative_to(project.root):
            raise InputError(f"{file} is a link to a file outside the repository.", "replace it with a copy.")
    if (size := sum(file.stat().st_size for file in set(found))) > _MAX_CODE_BYTES:
        raise InputError(
            f"image.code is {progress.size(size)}, over the limit of {progress.size(_MAX_CODE_BYTES)}.",
            "mount data and weights instead, with run.mounts.",
        )
    return {file.relative_to(project.root).as_posix(): file.read_bytes() for file in sorted(found)}


def _tracked_files(root: Path, path: Path) -> list[Path]:
    try:
        listing = process.run(
            ["git", "--literal-pathspecs", "ls-files", "--recurse-submodules", "-z", "--", path], cwd=root
        )
    except (process.ClientError, FileNotFoundError) as error:
        raise InputError(
            f"image.code takes the files that git tracks, and git cannot list them: {error}",
            "install git, and run `git init` and `git add` in the repository.",
        ) from None
    return [root / name for name in listing.split("\0") if name]
