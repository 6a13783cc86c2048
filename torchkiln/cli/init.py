"""`torchkiln init`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from torchkiln.cli.options import CELL_HELP
from torchkiln.customize.init_matrix import init_matrix
from torchkiln.errors import InputError
from torchkiln.matrix.project import MATRIX

Several = list[str] | None


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Root of your repository. Default: the current folder.")
    ] = Path(),
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Name of the images. Default: the folder's name.")
    ] = None,
    cell: Annotated[
        Several, typer.Option("--cell", metavar="CELL", help=f"{CELL_HELP} Repeatable; the first becomes the default.")
    ] = None,
    apt: Annotated[Several, typer.Option(metavar="PACKAGE", help="System package to install. Repeatable.")] = None,
    requirements: Annotated[
        str | None, typer.Option(metavar="FILE", help="A pip requirements file to install in every image.")
    ] = None,
    code: Annotated[
        Several, typer.Option(metavar="PATH", help="File or folder to copy into the image. Repeatable.")
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="Debian or Ubuntu base image to build on.")] = None,
    index: Annotated[
        Several, typer.Option(metavar="URL", help="Private Python index. Write a secret as ${VARIABLE}. Repeatable.")
    ] = None,
) -> None:
    """Create a matrix for custom images in your own repository.

    Writes images/matrix.toml, with its lock files and Dockerfiles. Paths are relative to the repository's root.

    \b
    Example:
      torchkiln init --requirements requirements.txt --code src --apt ffmpeg
    """
    root = folder.resolve()
    name = name or "-".join(re.findall(r"[a-z0-9]+", root.name.lower())) or "images"
    image = {"name": name, "requirements": requirements, "code": code, "base": base, "indexes": index}
    for path in filter(None, [requirements, *(code or ())]):
        if not (root / path).exists() or not (root / path).resolve().is_relative_to(root):
            raise InputError(f"{path} is not in {root}.", "give its path from the repository's root.")
    if any(re.search(r"[?&#](?!\w+=\$\{\w+\}(&|$))", address) for address in index or ()):
        raise InputError(
            "an --index URL has a query string, which may hold a token that would be committed with the matrix.",
            "write its value as a variable, in single quotes: 'https://host/simple?token=${TOKEN}'",
        )
    init_matrix(root, image, _words(cell), _words(apt))
    print(f"Wrote {root / MATRIX}, with its locks and Dockerfiles.")
    print("Next, in that folder: `torchkiln lock && torchkiln build`. Commit images/ and lockfiles/.")


def _words(values: Several) -> list[str]:
    return [word for value in values or () for word in value.replace(",", " ").split()]
