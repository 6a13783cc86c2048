"""`torchkiln spec`."""

import re
from contextlib import suppress
from typing import Annotated

import typer

from torchkiln import progress
from torchkiln.cli.options import CellOrDefault, RequirementsOption, builder_of, project_of
from torchkiln.clients import daemon
from torchkiln.customize.requirements import Requirements, variant
from torchkiln.errors import InputError, MachineError
from torchkiln.files import read_text
from torchkiln.image import pushed
from torchkiln.launch.specs import Job, Site, write
from torchkiln.matrix.model import BASE_FLAVOR
from torchkiln.matrix.project import host_platform


def spec(
    context: typer.Context,
    site: Annotated[
        Site,
        typer.Option("--for", case_sensitive=False, metavar="PLATFORM", help=f"Platform to run on: {', '.join(Site)}."),
    ],
    cell: CellOrDefault = None,
    flavor: Annotated[
        str | None,
        typer.Option(
            "--flavor", "--flavour", metavar="NAME", help="Flavor of the image. Default: runtime, or dev for SCNet."
        ),
    ] = None,
    requirements: RequirementsOption = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Number of GPUs. Default: run.gpus in the matrix.")
    ] = None,
) -> None:
    """Print a job spec for Docker, Kubernetes, Slurm and others.

    The job runs COMMAND, by default `train`, with the matrix's run settings.

    \b
    Examples:
      torchkiln spec --for kubernetes --gpus 4 -- train --data pets > job.yaml
      torchkiln spec --for slurm > job.sh
    """
    project = project_of(context)
    matrix = project.matrix
    flavor = flavor or ("dev" if site is Site.SCNET else BASE_FLAVOR)
    packages = {*matrix.flavor(BASE_FLAVOR).apt, *matrix.flavor(flavor).apt}
    if site is Site.SCNET and not {"openssh-server", "sudo"} <= packages:
        raise InputError(f"SCNet needs sshd and sudo, which the {flavor} flavor lacks.", "use --flavor dev.")
    if own := Requirements.of(project, requirements):
        read_text(own.path)
    image = tag = matrix.tag(matrix.cell(cell), flavor) + variant(project, requirements)
    if records := [record for record in pushed.read(project) if record.tag == tag]:
        record = ([record for record in records if record.platform == host_platform()] or records)[-1]
        image = record.by_digest
        # The pushed image is usable even if the local locks are missing or stale.
        with suppress(InputError):
            recipe = builder_of(context, None, locked=True).recipe(matrix.cell(cell), flavor, requirements)
            if record.platform == host_platform() and recipe.last.digest != record.inputs:
                progress.warn(f"{record.reference} was pushed before the latest local changes.")
    elif site not in (Site.DOCKER, Site.PODMAN, Site.COMPOSE):
        progress.warn(f"{tag} is only a local name. Push it and run `spec` again, to refer to it by digest.")
    settings = matrix.run if gpus is None else matrix.run.model_copy(update={"gpus": gpus})
    name = re.sub(r"[._]", "-", matrix.image.name)
    engine = None
    with suppress(MachineError):
        engine = daemon.engine() if site is Site.COMPOSE else None
    print(write(Job(name, image, tuple(context.meta["command"] or ["train"]), settings, engine), site), end="")
