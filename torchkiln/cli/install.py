"""`torchkiln install`."""

import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import typer

from torchkiln import progress
from torchkiln.cli.options import CellOrPicked, Flavor, Json, Mirror, RequirementsOption, builder_of, print_json
from torchkiln.errors import InputError
from torchkiln.install.environment import Environment
from torchkiln.install.installing import bundle_into, install_into, require_bundle_place
from torchkiln.install.models import fetch_models, models_for_bundle
from torchkiln.launch.gpus import machine_gpus
from torchkiln.matrix.gpus import pick
from torchkiln.matrix.mirrors import profile_names
from torchkiln.matrix.model import BASE_FLAVOR, Matrix, Platform
from torchkiln.matrix.project import host_platform
from torchkiln.render.dockerfiles import image_mirrors


class Processor(StrEnum):
    X86_64 = "x86_64"
    AARCH64 = "aarch64"


def install(
    context: typer.Context,
    cell: CellOrPicked = None,
    prefix: Annotated[Path | None, typer.Option(metavar="DIR", help="Folder to install into.")] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an offline installer for another machine instead.")
    ] = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Pretrained model to download too. Repeatable.")
    ] = None,
    kernel: Annotated[bool, typer.Option(help="Register a Jupyter kernel. Default: on.")] = True,
    platform: Annotated[
        Processor | None,
        typer.Option(metavar="ARCH", help="CPU architecture of the bundle: x86_64 or aarch64. Default: x86_64."),
    ] = None,
    mirror: Mirror = None,
    as_json: Json = False,
) -> None:
    """Install an image's environment in a folder, without Docker.

    Needs no root. Run it again to finish an interrupted install, or to update one.

    \b
    Examples:
      torchkiln install --prefix ~/kiln
      torchkiln install 2.10.0-cuda12.8 --bundle kiln.sh --model resnet18
    """
    if bool(prefix) == bool(bundle):
        fix = "--prefix DIR installs here; --bundle FILE writes an installer, to run as `sh FILE --prefix DIR`."
        raise InputError("give one of --prefix and --bundle.", fix)
    if platform and prefix:
        raise InputError("--platform only applies to --bundle.", "remove it: --prefix installs for this machine.")
    builder = builder_of(context, mirror)
    if prefix and builder.store.root.is_relative_to(_absolute(prefix)):
        raise InputError(f"the downloads would go into {prefix}.", "give --prefix a folder of its own.")
    matrix = builder.project.matrix
    target = cast(Platform, str(platform or Processor.X86_64)) if bundle else host_platform()
    # An empty cell name is an error: "$(torchkiln pick …)" expands to it when `pick` fails.
    recipe = builder.recipe(
        matrix.cell(_picked(matrix, target) if cell is None else cell), flavor, requirements, target
    )
    environment = Environment(recipe, mirror=_mirror_inside(matrix, mirror or []))
    if bundle:
        require_bundle_place(file := _absolute(bundle))
        bundle_into(builder, environment, file, models_for_bundle(builder, environment, model or []), kernel=kernel)
        size = file.stat().st_size
        report: dict[str, object] = {"bundle": str(file), "bytes": size}
        words = f"{file} is {progress.size(size)}. Upload it, and run: sh {shlex.quote(file.name)} --prefix DIR"
    elif prefix:
        install_into(builder, environment, folder := _absolute(prefix), kernel=kernel)
        fetch_models(builder, folder / "bin/kiln", model or [])
        report = {"prefix": str(folder), "activate": str(folder / "bin/activate")}
        words = f"the downloads in {builder.store.root} may be deleted"
    if as_json:
        print_json({"cell": environment.name, **report})
    else:
        print(words)


def _picked(matrix: Matrix, platform: Platform) -> str:
    gpus, driver = machine_gpus()
    picked = pick(matrix, gpus, driver, platform)
    progress.note(f"using {picked.cell.name}: {picked.reason}")
    if not gpus:
        progress.warn("this cell may not support your GPU: check with `torchkiln pick --gpu NAME --driver VERSION`.")
    return picked.cell.name


def _mirror_inside(matrix: Matrix, asked: list[str]) -> str | None:
    """The mirror profile for the installed environment. Only the manifest's qualify: they hold no credentials."""
    known = next((name for name in profile_names(asked) if name in image_mirrors(matrix)), matrix.image.mirror)
    return known or ("" if asked else None)


def _absolute(path: Path) -> Path:
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111  (pathlib's raises for an unknown ~user)
