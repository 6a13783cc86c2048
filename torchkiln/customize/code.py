"""The repository's own files that go into the image."""

import os
from pathlib import Path

from torchkiln import progress
from torchkiln.clients import process
from torchkiln.errors import InputError
from torchkiln.matrix.project import Project

LARGEST_CODE_BYTES = 500_000_000


def code_files(project: Project) -> dict[str, bytes]:
    """File contents by relative path. Only files that git tracks, so that a stray `.env` or dataset stays out."""
    found: list[Path] = []
    for name in project.matrix.image.code:
        path = Path(os.path.normpath(project.root / name))
        if not path.exists() or not path.is_relative_to(project.root):
            raise InputError(f"image.code names {name}, which is not in {project.root}.", "fix it in the matrix.")
        tracked = [file for file in _tracked(project.root, path) if file.exists()]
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
    if (size := sum(file.stat().st_size for file in set(found))) > LARGEST_CODE_BYTES:
        raise InputError(
            f"image.code is {progress.size(size)}, over the limit of {progress.size(LARGEST_CODE_BYTES)}.",
            "mount data and weights instead, with run.mounts.",
        )
    return {file.relative_to(project.root).as_posix(): file.read_bytes() for file in sorted(found)}


def _tracked(root: Path, path: Path) -> list[Path]:
    try:
        listing = process.run(
            ["git", "--literal-pathspecs", "ls-files", "--recurse-submodules", "-z", "--", path], cwd=root
        )
    except (process.ClientFailure, FileNotFoundError) as error:
        raise InputError(
            f"image.code takes the files that git tracks, and git cannot list them: {error}",
            "install git, and run `git init` and `git add` in the repository.",
        ) from None
    return [root / name for name in listing.split("\0") if name]
