"""`torchkiln autodl`."""

import os
import re
import shutil
import signal
import stat
import sys
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer
from filelock import Timeout
from typer import Argument, Option

from torchkiln import progress
from torchkiln.autodl.api import RUNNING, STARTING, Account, Api, billing_warning
from torchkiln.autodl.rental import GPU_TYPES, InstanceSpec, PendingRental, Rental, report_pending_rentals
from torchkiln.cli.options import (
    Command,
    Group,
    Json,
    PassthroughCommand,
    Repeated,
    exit_on_signal,
    print_json,
    print_rows,
)
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError, MachineError
from torchkiln.matrix.mirrors import split_names

app = typer.Typer(
    cls=Group,
    help="Rent and manage AutoDL Pro instances.\n\nSet AUTODL_TOKEN to the developer token of your AutoDL account.",
    no_args_is_help=True,
)

Name = Annotated[str, Argument(metavar="NAME", help="Name or ID of the instance.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
Regions = Annotated[Repeated, Option("--region", metavar="ID[,ID…]", help="Regions, such as westDC2. Default: all.")]

_INTERVAL_SECONDS = 30
_REGIONS = [
    *("westDC2", "westDC3", "beijingDC1", "beijingDC2", "beijingDC3", "beijingDC4"),
    *("neimengDC1", "neimengDC3", "foshanDC1", "chongqingDC1", "yangzhouDC1"),
]


@app.command(cls=Command)
def stock(regions: Regions = None, as_json: Json = False) -> None:
    """Show the free GPUs in each region.

    The counts are those of AutoDL's elastic pool, so they are only a hint for Pro instances.
    """
    account = _account()
    rows: list[dict[str, object]] = []
    for region in split_names(regions) or _REGIONS:
        try:
            entries = account.with_retries(partial(account.api.post, "machine/region/gpu_stock", region_sign=region))
        except InputError as refusal:
            if not rows:
                raise
            progress.warn(f"{region}: {refusal.cause}")
            continue
        rows += [
            {"region": region, "gpu": gpu, "idle": counts["idle_gpu_num"], "total": counts["total_gpu_num"]}
            for entry in entries or ()
            for gpu, counts in entry.items()
        ]
    print_rows(rows, ("region", "gpu", "idle", "total"), as_json)


@app.command(cls=Command)
def up(
    name: Annotated[
        str, Option("--name", metavar="NAME", help="Name of the instance. If it exists, it is powered on, not created.")
    ],
    gpus: Annotated[
        Repeated,
        Option("--gpu", metavar="ID[,ID…]", help=f"GPU types, in order of preference: {', '.join(GPU_TYPES)}."),
    ] = None,
    image: Annotated[str | None, Option(metavar="UUID", help="AutoDL image for a new instance.")] = None,
    regions: Regions = None,
    count: Annotated[int, Option(min=1, max=4, metavar="N", help="Number of GPUs, from 1 to 4.")] = 1,
    disk: Annotated[int, Option(min=0, max=500, metavar="GB", help="Extra system disk, up to 500 GB.")] = 0,
    cuda: Annotated[str, Option(metavar="VERSION", help="Minimum CUDA version that the driver must support.")] = "11.8",
    command: Annotated[
        str | None,
        Option(
            "--command",
            metavar="COMMAND",
            help="Shell command to run when the instance starts. If it fails, the instance stays on and keeps billing.",
        ),
    ] = None,
    max_price: Annotated[
        float | None,
        Option(min=0, metavar="YUAN", help="Maximum price per hour. An instance that costs more is powered off."),
    ] = None,
    interval: Annotated[
        float, Option(min=0.01, metavar="SECONDS", help="Initial wait between attempts when no GPU is free.")
    ] = _INTERVAL_SECONDS,
    timeout: Annotated[
        str | None,
        Option(metavar="TIME", help="Stop waiting for a GPU after this long: 90s, 10m or 2h. Default: no limit."),
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Create or power on an instance, waiting for a free GPU.

    Prints the SSH command. The instance bills by the hour until `torchkiln autodl down`.

    \b
    Examples:
      torchkiln autodl up --name lab --gpu 4090D --image UUID --max-price 3
      torchkiln autodl up --name lab --timeout 2h
    """
    if not name.strip():
        raise InputError("--name is empty.", "give a name: it prevents renting the same instance twice.")
    if not (version := re.fullmatch(r"(\d\d)\.?(\d)", cuda)):
        raise InputError(f"--cuda cannot be {cuda!r}.", "give a version such as 12.8.")
    spec = InstanceSpec(
        name=name.strip(),
        gpus=split_names(gpus),
        image=image,
        regions=split_names(regions),
        count=count,
        disk_gb=disk,
        cuda_from=int(version[1] + version[2]),
        command=command,
        max_price=max_price,
        timeout=_seconds(timeout),
    )
    rental = Rental(_account(interval), spec, pending := PendingRental(Store().root, spec.name))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, partial(_on_hangup, rental))
    try:
        with pending.lock:
            instance, connection = rental.up(lambda question: _confirm(question, yes))
    except Timeout:
        raise InputError(f"another `up` is already running for {spec.name!r}.", "wait for it, or stop it.") from None
    if as_json:
        print_json(asdict(instance) | {"status": RUNNING} | asdict(connection))
    else:
        price = "" if connection.price is None else f", at ¥{connection.price:g} an hour"
        print(f"{instance} is running{price}. Its password is on AutoDL's site.\n{connection.ssh_command}")


@app.command("list", cls=Command)
def list_instances(as_json: Json = False) -> None:
    """List your instances."""
    print_rows(list(map(asdict, _account().instances())), ("name", "status", "uuid"), as_json)


@app.command(cls=Command)
def images(as_json: Json = False) -> None:
    """List your saved images."""
    print_rows(_account().images(), ("name", "status", "image_uuid"), as_json)


@app.command(cls=PassthroughCommand)
def ssh(context: typer.Context, name: Name) -> None:
    """Connect to an instance over SSH, or run a command on it."""
    account = _account()
    if (instance := account.require(name)).status != RUNNING:
        raise InputError(f"{instance} is {instance.status}.", f"torchkiln autodl up --name {instance.uuid}")
    if not (program := shutil.which("ssh")):
        raise MachineError("`ssh` is not on PATH.", "install OpenSSH's client.")
    words = [*account.connection(instance).ssh_arguments(), *context.meta["command"]]
    os.execve(program, words, {name: text for name, text in os.environ.items() if name != "AUTODL_TOKEN"})


@app.command(cls=Command)
def down(name: Name) -> None:
    """Power off an instance, and keep its disk."""
    with billing_warning(name):
        instance = (account := _account()).require(name)
    account.power_off(instance)
    print(f"{instance} is off")


@app.command(cls=Command)
def release(name: Name, yes: Yes = False) -> None:
    """Destroy an instance and its disk."""
    with billing_warning(name):
        instance = (account := _account()).require(name)
    _confirm(f"destroy {instance} and all its files?", yes)
    account.release(instance)
    print(f"{instance} is released")


@app.command("save-image", cls=Command)
def save_image(
    name: Name,
    image_name: Annotated[str, Argument(metavar="IMAGE_NAME", help="Name of the new image.")],
    yes: Yes = False,
) -> None:
    """Power off an instance, and save its system disk as an image."""
    account = _account()
    if (instance := account.require(name)).status in (RUNNING, STARTING):
        _confirm(f"power off {instance} to save its image?", yes)
    uuid = account.save_image(instance, image_name)
    print(
        f"{image_name} is being saved as {uuid or 'an image whose ID is in the AutoDL console'}; {instance} stays off"
    )


def _account(interval: float = _INTERVAL_SECONDS) -> Account:
    report_pending_rentals(Store().root)
    return Account(Api(), interval)


def _seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *([smh]?)", text.strip().lower())):
        raise InputError(f"--timeout cannot be {text!r}.", "give a time such as 90, 10m or 2h.")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def _confirm(question: str, yes: bool) -> None:
    if not yes:
        progress.note(f"{question} [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise BuilderError("nothing was done.", "answer y, or add --yes.")


def _on_hangup(rental: Rental, number: int, frame: object) -> None:
    if not rental.survives_hangup():
        exit_on_signal(number, frame)
    for stream in (1, 2):
        if stat.S_ISCHR(os.fstat(stream).st_mode):  # every write to a closed terminal fails
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
