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

from torchkiln import progress
from torchkiln.autodl.api import Api
from torchkiln.autodl.instances import RUNNING, STARTING, Account, warning_of_bill
from torchkiln.autodl.pending_rental import PendingRental, report_pending_rentals
from torchkiln.autodl.renting import InstanceSpec, Rental
from torchkiln.cli.options import Json, TakesCommand, exit_on_signal, print_json, print_table
from torchkiln.clients.store import Store
from torchkiln.errors import BuilderError, InputError, MachineError

app = typer.Typer(help="Rent AutoDL's Pro instances. The token is AUTODL_TOKEN.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="An instance's name or id.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Regions = Annotated[list[str] | None, typer.Option("--region", metavar="ID[,ID…]", help="By default, all.")]

_INTERVAL_SECONDS = 30
_REGIONS = [
    *("westDC2", "westDC3", "beijingDC1", "beijingDC2", "beijingDC3", "beijingDC4"),
    *("neimengDC1", "neimengDC3", "foshanDC1", "chongqingDC1", "yangzhouDC1"),
]


@app.command()
def stock(regions: Regions = None, as_json: Json = False) -> None:
    """The free cards of each region's elastic pool, which are only a hint for Pro instances."""
    account = _account()
    rows: list[dict[str, object]] = []
    for region in _listed(regions) or _REGIONS:
        try:
            cards = account.insist(partial(account.api.post, "machine/region/gpu_stock", region_sign=region))
        except InputError as refusal:
            if not rows:
                raise
            progress.warn(f"{region}: {refusal.cause}")
            continue
        rows += [
            {"region": region, "gpu": gpu, "idle": counts["idle_gpu_num"], "total": counts["total_gpu_num"]}
            for entry in cards or ()
            for gpu, counts in entry.items()
        ]
    _show(rows, ("region", "gpu", "idle", "total"), as_json)


@app.command()
def up(
    name: Annotated[str, typer.Option(help="If there is an instance of this name, it is powered on.")],
    gpus: Annotated[list[str] | None, typer.Option("--gpu", metavar="ID[,ID…]", help="In order of choice.")] = None,
    image: Annotated[str | None, typer.Option(metavar="UUID", help="The image of a new instance.")] = None,
    regions: Regions = None,
    count: Annotated[int, typer.Option(min=1, max=4, help="Cards.")] = 1,
    disk: Annotated[int, typer.Option(min=0, max=500, metavar="GB", help="More system disk.")] = 0,
    cuda: Annotated[str, typer.Option(metavar="VERSION", help="The least that the driver must run.")] = "11.8",
    command: Annotated[str | None, typer.Option(help="Run at the start. It bills on if this fails.")] = None,
    max_price: Annotated[float | None, typer.Option(min=0, metavar="YUAN", help="An hour; if dearer, off.")] = None,
    interval: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="Between tries.")] = _INTERVAL_SECONDS,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after 90, 10m or 2h.")] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Wait for a free card, create or power on the instance, and print how to connect."""
    if not name.strip():
        raise InputError("--name is empty.", "give one, since it is how a second instance is prevented.")
    if not (version := re.fullmatch(r"(\d\d)\.?(\d)", cuda)):
        raise InputError(f"--cuda cannot be {cuda!r}.", "give a version such as 12.8.")
    spec = InstanceSpec(
        name=name.strip(),
        gpus=_listed(gpus),
        image=image,
        regions=_listed(regions),
        count=count,
        disk_gb=disk,
        cuda_from=int(version[1] + version[2]),
        command=command,
        max_price=max_price,
        timeout=_seconds(timeout),
    )
    rental = Rental(_account(interval), spec, pending := PendingRental(Store().root, spec.name))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, partial(_hang_up, rental))
    try:
        with pending.lock:
            instance, access = rental.up(lambda question: _confirm(question, yes))
    except Timeout:
        raise InputError(f"another `up` is at work on {spec.name!r}.", "wait for it, or end it.") from None
    if as_json:
        print_json(asdict(instance) | {"status": RUNNING} | asdict(access))
    else:
        price = "" if access.price is None else f", at ¥{access.price:g} an hour"
        print(f"{instance} is running{price}. Its password is on AutoDL's site.\n{access.ssh_command}")


@app.command("list")
def list_instances(as_json: Json = False) -> None:
    """The account's instances."""
    _show(list(map(asdict, _account().instances())), ("name", "status", "uuid"), as_json)


@app.command()
def images(as_json: Json = False) -> None:
    """The images that you have saved."""
    _show(_account().images(), ("name", "status", "image_uuid"), as_json)


@app.command(cls=TakesCommand)
def ssh(context: typer.Context, name: Name) -> None:
    """Connect to an instance, or run a command on it."""
    account = _account()
    if (instance := account.require(name)).status != RUNNING:
        raise InputError(f"{instance} is {instance.status}.", f"torchkiln autodl up --name {instance.uuid}")
    if not (program := shutil.which("ssh")):
        raise MachineError("`ssh` is not on PATH.", "install OpenSSH's client.")
    words = [*account.access(instance).ssh_words(), *context.meta["command"]]
    os.execve(program, words, {name: text for name, text in os.environ.items() if name != "AUTODL_TOKEN"})


@app.command()
def down(name: Name) -> None:
    """Power an instance off. Its disk stays."""
    with warning_of_bill(name):
        instance = (account := _account()).require(name)
    account.power_off(instance)
    print(f"{instance} is off")


@app.command()
def release(name: Name, yes: Yes = False) -> None:
    """Destroy an instance and its disk."""
    with warning_of_bill(name):
        instance = (account := _account()).require(name)
    _confirm(f"destroy {instance} and all its files?", yes)
    account.release(instance)
    print(f"{instance} is released")


@app.command("save-image")
def save_image(
    name: Name, image_name: Annotated[str, typer.Argument(help="The new image's name.")], yes: Yes = False
) -> None:
    """Power an instance off, and save its system disk as a private image."""
    account = _account()
    if (instance := account.require(name)).status in (RUNNING, STARTING):
        _confirm(f"power {instance} off, to save it?", yes)
    uuid = account.save_image(instance, image_name)
    print(f"{image_name} is being saved, as {uuid or 'an image whose id is on the site'}; {instance} stays off")


def _account(interval: float = _INTERVAL_SECONDS) -> Account:
    report_pending_rentals(Store().root)
    return Account(Api(), interval)


def _listed(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(word for value in values or () for word in re.findall(r"[^\s,，]+", value)))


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


def _hang_up(rental: Rental, number: int, frame: object) -> None:
    if not rental.outlive_terminal():
        exit_on_signal(number, frame)
    for stream in (1, 2):
        if stat.S_ISCHR(os.fstat(stream).st_mode):  # a terminal that is gone fails every write
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _show(rows: list[dict[str, object]], columns: tuple[str, ...], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    else:
        print_table(columns, [[str(row[column]) for column in columns] for row in rows])
