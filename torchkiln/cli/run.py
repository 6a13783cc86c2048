"""The commands that put an image to use: `run`, `runs`, `spec` and `install`."""

import os
import re
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, get_args

import typer
from typer import Argument, Option

from torchkiln import progress
from torchkiln.cli.options import (
    CellOrDefault,
    CellOrPicked,
    Flavor,
    Json,
    Mirror,
    Repeated,
    RequirementsOption,
    load_project,
    make_builder,
    print_json,
)
from torchkiln.clients import daemon
from torchkiln.clients.registry import Crane
from torchkiln.clients.store import Store
from torchkiln.customize.requirements import Requirements, tag_suffix
from torchkiln.errors import InputError, MachineError
from torchkiln.files import read_text
from torchkiln.image.builder import Builder
from torchkiln.image.oci import BlobCache
from torchkiln.image.push import Pusher, parse_registry
from torchkiln.image.recipe import Recipe
from torchkiln.image.records import read_pushed, record_pushed
from torchkiln.install import Environment, bundle_into, check_bundle_path, fetch_models, install_into, models_for_bundle
from torchkiln.launch import Job, Launcher, RunOptions, job_spec, run_command, write_env_file
from torchkiln.matrix.gpus import detect_gpus, pick_cell
from torchkiln.matrix.mirrors import split_names
from torchkiln.matrix.model import BASE_FLAVOR, Cell, Matrix, Platform
from torchkiln.matrix.project import host_platform
from torchkiln.provenance import GIT_STATE, describe_image, image_like, write_git_state
from torchkiln.remote.job import Job as RemoteJob
from torchkiln.remote.run import RemoteRun, attach
from torchkiln.remote.ssh import Host
from torchkiln.render import image_mirrors

_HOST_HELP = "USER@HOST, a name from ~/.ssh/config, a line such as 'ssh -p 22 root@HOST', or an AutoDL instance."
_JOB_STATES = {
    "running": "is running",
    "ended": "has ended, and `torchkiln runs pull` brings its result home",
    "lost": "was killed, as by a restart of the machine",
    "none": "has ended, and its result is at home",
}
_LAUNCHERS = ", ".join(get_args(Launcher))


def run(
    context: typer.Context,
    cell: CellOrPicked = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    volume: Annotated[
        Repeated, Option("--volume", "-v", metavar="SOURCE:TARGET", help="Mount a folder, as Docker does. Repeatable.")
    ] = None,
    env: Annotated[
        Repeated, Option("--env", "-e", metavar="NAME[=VALUE]", help="Set or pass on a variable. Repeatable.")
    ] = None,
    env_file: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Read variables from a file, one a line. Repeatable.")
    ] = None,
    publish: Annotated[
        Repeated, Option("--publish", "-p", metavar="PORT:PORT", help="Publish a port, as Docker does. Repeatable.")
    ] = None,
    like: Annotated[
        Path | None, Option(metavar="RUN", help="Use the image that this run folder was made with.")
    ] = None,
    host: Annotated[str | None, Option("--host", metavar="HOST", help=f"Run there instead. {_HOST_HELP}")] = None,
    registry: Annotated[
        str | None,
        Option(
            metavar="HOST/NAMESPACE", help="With --host: push the image there, and run it if the machine has Docker."
        ),
    ] = None,
    model: Annotated[
        Repeated,
        Option(metavar="NAME", help="With --host: a model for your script, in case the machine reaches no hub."),
    ] = None,
    mirror: Mirror = None,
) -> None:
    """Run a command in a container, or on a machine over SSH.

    COMMAND runs as your user, with the GPUs, your model cache, and the current folder mounted at /workspace. The image
    is built if needed.

    With --host, the environment is installed there, the current folder is sent, and the result comes home. The same
    command attaches again.

    \b
    Examples:
      torchkiln run -- train --data pets
      torchkiln run -v /mnt/data:/data -e WANDB_API_KEY -- train train.py
      torchkiln run --host root@gpu.example.com -- train --data pets
      torchkiln run --like runs/pets-resnet18 -- bash
    """
    if cell and not cell[0].isdigit():
        raise InputError(f"there is no cell {cell!r}.", f"a command goes after `--`: torchkiln run -- {cell}")
    if like and (cell or requirements or flavor != BASE_FLAVOR):
        raise InputError("--like chooses the image.", "drop the cell, --flavor and --requirements.")
    builder, command = make_builder(context, mirror), context.meta["command"]
    own = RunOptions(volume or (), env or (), env_file or (), publish or ())
    if host is not None:
        if volume or publish or like:
            raise InputError("--volume, --publish and --like do not go with --host.", "drop them.")
        image_for = partial(_pushed_image, builder, parse_registry(registry)) if registry else None
        arguments = (command, own.variables(), cell, flavor, requirements, model or (), image_for, own.env_files)
        raise typer.Exit(RemoteRun(builder, Host.parse(host), *arguments).run())
    if registry or model:
        raise InputError("--registry and --model need --host.", "add it, or drop them.")
    if hub := builder.mirrors.addresses("models")[0]:
        os.environ.setdefault("HF_ENDPOINT", hub)
    # Checked first, so that an error here does not come after minutes of building.
    docker_run = run_command(builder.project.matrix.run, command, own)
    image, tag = (
        image_like(like, builder) if like else (built := _built_image(builder, cell, flavor, requirements), built)
    )
    variables = describe_image(image, tag, builder.project) | own.variables()
    if state := write_git_state(Path.cwd(), builder.store):
        docker_run += RunOptions([f"{state}:{GIT_STATE}:ro"]).volume_options()
    sys.stdout.flush()
    os.execv(docker_run[0], [*docker_run, f"--env-file={write_env_file(variables)}", image, *command])


def _built_image(builder: Builder, cell: str | None, flavor: str, requirements: Path | None) -> str:
    matrix = builder.project.matrix
    if cell is None and matrix.run.gpus:
        gpus, driver = detect_gpus()
        picked, reason = pick_cell(matrix, gpus, driver, host_platform())
        cell = picked.name
        if gpus:
            progress.note(f"using {cell}: {reason}")
    recipe = builder.recipe(matrix.cell(cell), flavor, requirements)
    if not builder.find_built(recipe):  # unlike `build`, this accepts an existing off-lock image
        builder.build(recipe)
    return recipe.tag


def _pushed_image(builder: Builder, registry: str, recipe: Recipe) -> str:
    """An image that is pushed already needs no Docker here."""
    for pushed in reversed(read_pushed(builder.project)):
        if pushed.inputs == recipe.final_step.digest and pushed.reference.startswith(f"{registry}/"):
            return pushed.by_digest
    if recipe.locks.platform != host_platform():
        fix = "push it from such a machine, or drop --registry."
        raise InputError(f"the image for {recipe.locks.platform} is not pushed, and cannot be built here.", fix)
    built = builder.find_built(recipe) or builder.build(recipe)
    pushed = Pusher(Crane(builder.tool("crane")), BlobCache(builder.store)).push(recipe, built.image_id, registry)
    record_pushed(builder.project, pushed)
    return pushed.by_digest


def runs(
    host: Annotated[str, Option("--host", metavar="HOST", help=_HOST_HELP)],
    action: Annotated[
        Literal["list", "logs", "stop", "pull"],
        Argument(metavar="[ACTION]", help="One of list, logs, stop and pull. Default: list."),
    ] = "list",
    as_json: Json = False,
) -> None:
    """List, follow, stop or pull this folder's runs on a machine.

    logs follows the current run, and stop lets it save a checkpoint. Both then bring the result home, as pull does.
    pull also restores results that you have deleted here.

    \b
    Examples:
      torchkiln runs --host root@gpu.example.com
      torchkiln runs stop --host root@gpu.example.com
    """
    if as_json and action != "list":
        raise InputError(f"{action} has no JSON to print.", "drop --json.")
    job = RemoteJob.open(Host.parse(host), Path.cwd(), Store())
    if not job.name:
        fix = f"use the folder and the computer that started it. Every run there is below {job.machine.base}/projects."
        raise InputError(f"this folder has had no run on {job.host.name}.", fix)
    if action == "list":
        progress.note(f"the last command of this folder {_JOB_STATES[job.state]}")
        raise typer.Exit(job.enter(["kiln", "runs", "list", ".", *["--json"] * as_json]))
    if action == "stop":
        job.stop()
    status = job.bring_home(restores=True) if action == "pull" else attach(job)
    raise typer.Exit(status if action == "logs" else 0)


def spec(
    context: typer.Context,
    launcher: Annotated[
        Launcher, Option("--for", case_sensitive=False, metavar="PLATFORM", help=f"Platform to run on: {_LAUNCHERS}.")
    ],
    cell: CellOrDefault = None,
    flavor: Annotated[
        str | None, Option(metavar="NAME", help="Flavor of the image. Default: runtime, or dev for SCNet.")
    ] = None,
    requirements: RequirementsOption = None,
    gpus: Annotated[
        int | None, Option(min=0, metavar="N", help="Number of GPUs. Default: run.gpus in the matrix.")
    ] = None,
) -> None:
    """Print a job spec for Docker, Kubernetes, Slurm and others.

    The job runs COMMAND, by default `train`, with the matrix's run settings.

    \b
    Examples:
      torchkiln spec --for kubernetes --gpus 4 -- train --data pets > job.yaml
      torchkiln spec --for slurm > job.sh
    """
    project = load_project(context)
    matrix = project.matrix
    flavor = flavor or ("dev" if launcher == "scnet" else BASE_FLAVOR)
    packages = {*matrix.flavor(BASE_FLAVOR).apt, *matrix.flavor(flavor).apt}
    if launcher == "scnet" and not {"openssh-server", "sudo"} <= packages:
        raise InputError(f"SCNet needs sshd and sudo, which the {flavor} flavor lacks.", "use --flavor dev.")
    if custom := Requirements.of(project, requirements):
        read_text(custom.path)  # raises if it is missing
    image = tag = matrix.tag(matrix.cell(cell), flavor) + tag_suffix(project, requirements)
    if records := [record for record in read_pushed(project) if record.tag == tag]:
        record = ([record for record in records if record.platform == host_platform()] or records)[-1]
        image = record.by_digest
        # The pushed image is usable even if the local locks are missing or stale.
        with suppress(InputError):
            recipe = make_builder(context, None, locked=True).recipe(matrix.cell(cell), flavor, requirements)
            if record.platform == host_platform() and recipe.final_step.digest != record.inputs:
                progress.warn(f"{record.reference} was pushed before the latest local changes.")
    elif launcher not in ("docker", "podman", "compose"):
        progress.warn(f"{tag} is only a local name. Push it and run `spec` again, to refer to it by digest.")
    settings = matrix.run if gpus is None else matrix.run.model_copy(update={"gpus": gpus})
    name = re.sub(r"[._]", "-", matrix.image.name)
    engine = None
    with suppress(MachineError):
        engine = daemon.engine() if launcher == "compose" else None
    print(job_spec(Job(name, image, tuple(context.meta["command"] or ["train"]), settings, engine), launcher), end="")


def install(
    context: typer.Context,
    cell: CellOrPicked = None,
    prefix: Annotated[Path | None, Option(metavar="DIR", help="Folder to install into.")] = None,
    bundle: Annotated[
        Path | None, Option(metavar="FILE", help="Write an offline installer for another machine instead.")
    ] = None,
    flavor: Flavor = BASE_FLAVOR,
    requirements: RequirementsOption = None,
    model: Annotated[Repeated, Option(metavar="NAME", help="Pretrained model to download too. Repeatable.")] = None,
    kernel: Annotated[bool, Option(help="Register a Jupyter kernel. Default: on.")] = True,
    platform: Annotated[
        Platform | None,
        Option(metavar="ARCH", help="CPU architecture of the bundle: x86_64 or aarch64. Default: x86_64."),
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
    builder = make_builder(context, mirror)
    if prefix and builder.store.root.is_relative_to(_absolute(prefix)):
        raise InputError(f"the downloads would go into {prefix}.", "give --prefix a folder of its own.")
    matrix = builder.project.matrix
    target = (platform or "x86_64") if bundle else host_platform()
    # An empty cell name is an error: "$(torchkiln pick …)" expands to it when `pick` fails.
    chosen = _detect_cell(matrix, target) if cell is None else matrix.cell(cell)
    recipe = builder.recipe(chosen, flavor, requirements, target)
    custom = Requirements.of(builder.project, requirements)
    workspace = custom.workspace if custom and prefix else None
    environment = Environment(recipe, mirror=_installed_mirror(matrix, mirror or []), workspace=workspace)
    if recipe.programs:
        progress.warn(f"only an image gets {', '.join(recipe.named_programs)}: install them on the machine yourself.")
    if bundle:
        check_bundle_path(file := _absolute(bundle))
        bundle_into(builder, environment, file, models_for_bundle(builder, environment, model or []), kernel=kernel)
        size = file.stat().st_size
        report: dict[str, object] = {"bundle": str(file), "bytes": size}
        message = f"{file} is {progress.size(size)}. Upload it, and run: sh {shlex.quote(file.name)} --prefix DIR"
    elif prefix:
        install_into(builder, environment, folder := _absolute(prefix), kernel=kernel)
        fetch_models(builder, folder / "bin/kiln", model or [])
        report = {"prefix": str(folder), "activate": str(folder / "bin/activate")}
        message = f"the downloads in {builder.store.root} may be deleted"
    if as_json:
        print_json({"cell": environment.name, **report})
    else:
        print(message)


def _detect_cell(matrix: Matrix, platform: Platform) -> Cell:
    gpus, driver = detect_gpus()
    picked, reason = pick_cell(matrix, gpus, driver, platform)
    progress.note(f"using {picked.name}: {reason}")
    if not gpus:
        progress.warn("this cell may not support your GPU: check with `torchkiln pick --gpu NAME --driver VERSION`.")
    return picked


def _installed_mirror(matrix: Matrix, asked: list[str]) -> str | None:
    """The mirror profile for the installed environment. Only the manifest's qualify: they hold no credentials."""
    names = split_names(map(str.lower, asked))
    known = next((name for name in names if name in image_mirrors(matrix)), matrix.image.mirror)
    return known or ("" if asked else None)


def _absolute(path: Path) -> Path:
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111  (pathlib's raises for an unknown ~user)
