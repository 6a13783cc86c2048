"""The account's instances. Of a reply, only what is named here is ever shown, since the rest holds secrets."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torchkiln import progress
from torchkiln.autodl.api import Api, NoReply, NotFound
from torchkiln.errors import BuilderError, InputError

Value = TypeVar("Value")

RUNNING, STARTING, OFF, GOING_OFF = "running", "starting", "shutdown", "shutting_down"
_TRIES = 5
_SECONDS_TO_CHANGE = 900


@dataclass(frozen=True)
class Instance:
    uuid: str
    name: str
    status: str

    def __str__(self) -> str:
        return f"{self.name} ({self.uuid})" if self.name else self.uuid


@dataclass(frozen=True)
class Access:
    ssh_command: str
    price: float | None
    """Yuan an hour."""

    def ssh_words(self) -> list[str]:
        """The service's text is never run as it is."""
        match shlex.split(self.ssh_command):
            case ["ssh", "-p", port, target] if port.isdecimal():
                return ["ssh", "-p", port, "--", target]
        raise BuilderError(f"AutoDL's SSH command has an unknown form: {self.ssh_command!r}.", "run it yourself.")


@contextmanager
def billing_warning(name: str) -> Iterator[None]:
    """Around whatever must work for an instance to be powered off."""
    try:
        yield
    except BuilderError as error:
        cause = f"{name} MAY STILL BE ON, AND BILLING: {error.cause}"
        kind = BuilderError if isinstance(error, NoReply) else type(error)  # it has been tried often enough
        raise kind(cause, f"{error.fix} Or power it off on AutoDL's site now.") from None


class Account:
    def __init__(self, api: Api, interval: float) -> None:
        self.api, self.interval = api, interval

    def instances(self) -> list[Instance]:
        rows = self.insist(lambda: list(self.api.pages("instance/pro/list")))
        return list({row["uuid"]: Instance(row["uuid"], row.get("name") or "", row["status"]) for row in rows}.values())

    def named(self, name: str) -> Instance | None:
        """By its name or its id."""
        found = [instance for instance in self.instances() if name in (instance.name, instance.uuid)]
        if len(found) > 1:
            ids = ", ".join(instance.uuid for instance in found)
            raise InputError(f"{len(found)} instances are called {name}.", f"give one's id: {ids}.")
        return next(iter(found), None)

    def require(self, name: str) -> Instance:
        if instance := self.named(name):
            return instance
        raise InputError(f"there is no instance {name!r}.", "`torchkiln autodl list` names them.")

    def status(self, instance: Instance) -> str:
        def ask() -> str:
            try:
                return str(self.api.get("instance/pro/status", instance_uuid=instance.uuid))
            except NotFound as error:  # a new one may not be known everywhere yet
                raise NoReply(error.cause, error.fix) from None

        return self.insist(ask)

    def access(self, instance: Instance) -> Access:
        snapshot = self.insist(lambda: self.api.get("instance/pro/snapshot", instance_uuid=instance.uuid)) or {}
        price = snapshot.get("payg_price")
        return Access(snapshot.get("ssh_command") or "", None if price is None else price / 1000)

    def wait_for(self, instance: Instance, *wanted: str) -> str:
        deadline, shown = time.monotonic() + _SECONDS_TO_CHANGE, None
        while (status := self.status(instance)) not in wanted:
            if time.monotonic() > deadline:
                raise BuilderError(f"{instance} is still {status} after 15 minutes.", "look at it on AutoDL's site.")
            if "fail" in status or (status == OFF and shown not in (None, OFF)):
                raise BuilderError(f"{instance} has become {status}.", "look at it on AutoDL's site.")
            if status != shown:
                progress.note(f"{instance} is {(shown := status)}")
            time.sleep(min(self.interval, 3))
        return status

    def power_off(self, instance: Instance) -> None:
        def ask() -> None:
            # Each try looks first, since the one before may have worked.
            if self.wait_for(instance, RUNNING, GOING_OFF, OFF) == RUNNING:
                self.api.post("instance/pro/power_off", instance_uuid=instance.uuid)

        with billing_warning(str(instance)):
            self.insist(ask)
            self.wait_for(instance, OFF)

    def release(self, instance: Instance) -> None:
        def ask() -> None:
            if self.named(instance.uuid):
                self.api.post("instance/pro/release", instance_uuid=instance.uuid)

        if instance.status in (RUNNING, STARTING, GOING_OFF):
            self.power_off(instance)
        self.insist(ask)

    def images(self) -> list[dict[str, object]]:
        rows = self.insist(lambda: list(self.api.pages("instance/pro/image/private/list")))
        return [{key: row.get(key) for key in ("name", "status", "image_uuid")} for row in rows]

    def save_image(self, instance: Instance, name: str) -> str | None:
        """Returns its id. It is not tried twice, which could make two."""
        self.power_off(instance)
        try:
            saved = self.api.post("instance/pro/image/save", instance_uuid=instance.uuid, image_name=name)
        except NoReply as silence:
            raise BuilderError(silence.cause, "if `torchkiln autodl images` does not show it, try again.") from None
        return saved.get("image_uuid") if isinstance(saved, dict) else saved

    def insist(self, call: Callable[[], Value]) -> Value:
        """For a call that does no harm when it is made twice."""
        for attempt in range(_TRIES - 1):
            try:
                return call()
            except NoReply:
                time.sleep(min(self.interval, 1) * 2**attempt)
        return call()
