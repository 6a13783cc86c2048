"""The account's instances. Only the response fields named here are ever shown, since the rest hold secrets."""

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
    """Yuan per hour."""

    def ssh_words(self) -> list[str]:
        """The SSH command's arguments. The text from AutoDL is validated, never run as is."""
        match shlex.split(self.ssh_command):
            case ["ssh", "-p", port, target] if port.isdecimal():
                return ["ssh", "-p", port, "--", target]
        raise BuilderError(f"AutoDL's SSH command has an unknown form: {self.ssh_command!r}.", "run it yourself.")


@contextmanager
def billing_warning(name: str) -> Iterator[None]:
    """Wraps the steps of a power-off: if one fails, the error warns that the instance may still be billing."""
    try:
        yield
    except BuilderError as error:
        cause = f"{name} MAY STILL BE ON, AND BILLING: {error.cause}"
        kind = BuilderError if isinstance(error, NoReply) else type(error)  # already retried, so do not retry again
        raise kind(cause, f"{error.fix} Or power it off on AutoDL's site now.") from None


class Account:
    def __init__(self, api: Api, interval: float) -> None:
        self.api, self.interval = api, interval

    def instances(self) -> list[Instance]:
        rows = self.with_retries(lambda: list(self.api.pages("instance/pro/list")))
        return list({row["uuid"]: Instance(row["uuid"], row.get("name") or "", row["status"]) for row in rows}.values())

    def named(self, name: str) -> Instance | None:
        """Find an instance by name or ID."""
        found = [instance for instance in self.instances() if name in (instance.name, instance.uuid)]
        if len(found) > 1:
            ids = ", ".join(instance.uuid for instance in found)
            raise InputError(f"{len(found)} instances are called {name}.", f"give one of their IDs: {ids}.")
        return next(iter(found), None)

    def require(self, name: str) -> Instance:
        if instance := self.named(name):
            return instance
        raise InputError(f"there is no instance {name!r}.", "`torchkiln autodl list` lists them.")

    def status(self, instance: Instance) -> str:
        def ask() -> str:
            try:
                return str(self.api.get("instance/pro/status", instance_uuid=instance.uuid))
            except NotFound as error:  # a new instance may not be visible to every endpoint yet
                raise NoReply(error.cause, error.fix) from None

        return self.with_retries(ask)

    def access(self, instance: Instance) -> Access:
        snapshot = self.with_retries(lambda: self.api.get("instance/pro/snapshot", instance_uuid=instance.uuid)) or {}
        price = snapshot.get("payg_price")
        return Access(snapshot.get("ssh_command") or "", None if price is None else price / 1000)

    def wait_for(self, instance: Instance, *wanted: str) -> str:
        deadline, shown = time.monotonic() + _SECONDS_TO_CHANGE, None
        while (status := self.status(instance)) not in wanted:
            if time.monotonic() > deadline:
                raise BuilderError(f"{instance} is still {status} after 15 minutes.", "check it on AutoDL's site.")
            if "fail" in status or (status == OFF and shown not in (None, OFF)):
                raise BuilderError(f"{instance} has become {status}.", "check it on AutoDL's site.")
            if status != shown:
                progress.note(f"{instance} is {(shown := status)}")
            time.sleep(min(self.interval, 3))
        return status

    def power_off(self, instance: Instance) -> None:
        def ask() -> None:
            # Check the status first, since the previous attempt may have worked.
            if self.wait_for(instance, RUNNING, GOING_OFF, OFF) == RUNNING:
                self.api.post("instance/pro/power_off", instance_uuid=instance.uuid)

        with billing_warning(str(instance)):
            self.with_retries(ask)
            self.wait_for(instance, OFF)

    def release(self, instance: Instance) -> None:
        def ask() -> None:
            if self.named(instance.uuid):
                self.api.post("instance/pro/release", instance_uuid=instance.uuid)

        if instance.status in (RUNNING, STARTING, GOING_OFF):
            self.power_off(instance)
        self.with_retries(ask)

    def images(self) -> list[dict[str, object]]:
        rows = self.with_retries(lambda: list(self.api.pages("instance/pro/image/private/list")))
        return [{key: row.get(key) for key in ("name", "status", "image_uuid")} for row in rows]

    def save_image(self, instance: Instance, name: str) -> str | None:
        """Returns the image ID. Never retried, since that could save two images."""
        self.power_off(instance)
        try:
            saved = self.api.post("instance/pro/image/save", instance_uuid=instance.uuid, image_name=name)
        except NoReply as error:
            raise BuilderError(error.cause, "if `torchkiln autodl images` does not show it, try again.") from None
        return saved.get("image_uuid") if isinstance(saved, dict) else saved

    def with_retries(self, call: Callable[[], Value]) -> Value:
        """Retry with exponential backoff. Only for idempotent calls."""
        for attempt in range(_TRIES - 1):
            try:
                return call()
            except NoReply:
                time.sleep(min(self.interval, 1) * 2**attempt)
        return call()
