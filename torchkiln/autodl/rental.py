"""`up`: waits for a free GPU, and leaves exactly one running instance with the given name."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln import progress
from torchkiln.autodl.api import (
    OFF,
    RUNNING,
    STARTING,
    STOPPING,
    Account,
    Connection,
    Instance,
    NoReplyError,
    OutOfStockError,
)
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import sha256_bytes, write_text

GPU_TYPES = ("h800", "v-48g", "pro6000-p", "v-32g-p", "v-48g-350w", "5090-p", "4090D")
_BACKOFF_FACTOR, _MAX_BACKOFF = 1.5, 4
_POLLS_AFTER_NO_REPLY = 6
_NO_GPU = ("no GPU is free", "raise --timeout, or give more GPU types or regions.")
_SECONDS_TO_APPEAR = 300


class PendingRental:
    """Marker files that survive a killed `up`."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.notice = folder / f"autodl-{sha256_bytes(os.fsencode(name))[:16]}.untold"
        """Tells the next command that an instance may be billing."""
        self.create_marker = self.notice.with_suffix(".asked")
        """Exists while a create request has no answer."""
        self.lock = _lock_of(self.notice)
        """Held while `up` runs for this instance name."""

    def seconds_until_create_expires(self) -> float:
        """How much longer an unanswered create request may still produce an instance."""
        try:
            return max(0, _SECONDS_TO_APPEAR - abs(time.time() - self.create_marker.stat().st_mtime))
        except FileNotFoundError:
            return 0


def report_pending_rentals(folder: Path) -> None:
    for path in folder.glob("autodl-*.untold"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path):
            progress.warn(f"an earlier `up` was interrupted: {path.read_text(encoding='utf-8')}")
            path.unlink()


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), timeout=0)


@dataclass(frozen=True, kw_only=True)
class InstanceSpec:
    name: str
    gpus: list[str]
    image: str | None
    regions: list[str]
    count: int
    disk_gb: int
    cuda_from: int
    command: str | None
    max_price: float | None
    timeout: float | None


class Rental:
    def __init__(self, account: Account, spec: InstanceSpec, pending: PendingRental) -> None:
        self._account, self._spec, self._pending = account, spec, pending
        self._was_running = self._hung_up = False
        self._instance: Instance | None = None
        self._may_bill = False
        self._last_failure = _NO_GPU
        """Why the last attempt got no instance, and the fix."""

    def up(self, confirm: Callable[[str], None]) -> tuple[Instance, Connection]:
        try:
            instance = self._start(confirm)
            self._pending.create_marker.unlink(missing_ok=True)
            self._account.wait_for(instance, RUNNING)
            connection = self._account.connection(instance)
            self._require_affordable(instance, connection, confirm)
        except BaseException:
            if self._may_bill:
                progress.warn(self._billing_notice())
            self._update_pending_notice()
            raise
        self._update_pending_notice()
        return instance, connection

    def survives_hangup(self) -> bool:
        """Whether to continue after a hangup: an instance that may be billing still needs its price checked."""
        self._hung_up = True
        return self._may_bill

    def _update_pending_notice(self) -> None:
        if self._hung_up and self._may_bill:
            write_text(self._pending.notice, self._billing_notice())
        else:
            self._pending.notice.unlink(missing_ok=True)

    def _start(self, confirm: Callable[[str], None]) -> Instance:
        account, spec = self._account, self._spec
        self._instance = account.named(spec.name)
        if self._instance and (spec.gpus or spec.image):
            progress.note(f"{self._instance} exists and keeps its GPU and image; to change them, use another --name")
        if self._instance and self._instance.status not in (OFF, STOPPING):
            if spec.command:
                progress.warn("the instance is already on, so --command is not run.")
            self._may_bill = self._was_running = True
            return self._instance
        if not self._instance and not (spec.gpus and spec.image):
            raise InputError(f"there is no instance {spec.name!r} to power on.", "to create it, add --gpu and --image.")
        if self._instance:
            self._refuse_known_price(self._instance)
        wallet = account.with_retries(lambda: account.api.post("wallet/balance")) or {}
        if "assets" in wallet and wallet["assets"] <= 0 and not wallet.get("voucher_balance"):
            raise InputError("the AutoDL balance is empty.", "top it up on AutoDL's site.")
        if unknown := [gpu for gpu in spec.gpus if gpu not in GPU_TYPES]:
            progress.warn(
                f"{', '.join(unknown)} may never be available: the known GPU types are {', '.join(GPU_TYPES)}."
            )
        what = f"power on {self._instance}" if self._instance else f"rent {spec.count} × {' or '.join(spec.gpus)}"
        confirm(f"{what}? It bills by the hour until `torchkiln autodl down`")
        for _ in self._attempts():
            self._last_failure = _NO_GPU
            try:
                if found := self._power_on(self._instance) if self._instance else self._create():
                    return found
            except NoReplyError as error:  # from a call that is safe to repeat
                self._last_failure = (error.cause.rstrip("."), error.fix)
        cause, fix = self._last_failure
        rented = "" if self._may_bill else "; nothing was rented"
        raise BuilderError(f"after {spec.timeout:g} s, {cause}{rented}.", fix)

    def _attempts(self) -> Iterator[None]:
        began, pause, timeout = time.monotonic(), self._account.interval, self._spec.timeout
        yield
        while (waited := time.monotonic() - began) < (float("inf") if timeout is None else timeout):
            delay = pause if timeout is None else min(pause, timeout - waited)
            progress.note(f"after {waited:.0f} s, {self._last_failure[0]}; retrying in {delay:.0f} s")
            time.sleep(delay)
            pause = min(pause * _BACKOFF_FACTOR, self._account.interval * _MAX_BACKOFF)
            yield

    def _power_on(self, instance: Instance) -> Instance | None:
        account, spec = self._account, self._spec

        def attempt() -> None:
            if account.wait_for(instance, OFF, STARTING, RUNNING) == OFF:
                body = {"instance_uuid": instance.uuid, "payload": "gpu", "start_command": spec.command}
                self._post_billable("instance/pro/power_on", body)

        try:
            account.with_retries(attempt)
        except OutOfStockError:
            return None
        self._may_bill = True
        return instance

    def _create(self) -> Instance | None:
        spec = self._spec
        # Someone may have created it while this command waited.
        if made := self._account.named(spec.name):
            self._instance = made
            return self._power_on(made)
        if seconds := self._pending.seconds_until_create_expires():
            cause = f"the instance that an earlier `up` requested may still appear within {seconds:.0f} s"
            self._last_failure = (cause, "raise --timeout, or see `torchkiln autodl list`.")
            return None
        for gpu in spec.gpus:
            body = {
                "gpu_spec_uuid": gpu,
                "req_gpu_amount": spec.count,
                "image_uuid": spec.image,
                "cuda_v_from": spec.cuda_from,
                "expand_system_disk_by_gb": spec.disk_gb,
                "data_center_list": spec.regions or None,
                "instance_name": spec.name,
                "start_command": spec.command,
            }
            self._pending.create_marker.touch()
            try:
                if not isinstance(uuid := self._post_billable("instance/pro/create", body), str):
                    raise NoReplyError("AutoDL returned no instance ID.", "")
                self._instance = Instance(uuid, spec.name, STARTING)
            except OutOfStockError:
                continue
            except NoReplyError as error:
                self._instance = self._poll_for_instance(error)
            progress.note(f"created {self._instance}, which bills from now on")
            return self._instance
        return None

    def _poll_for_instance(self, error: NoReplyError) -> Instance:
        """The create request is never repeated: the first may still arrive, which would rent two instances."""
        for attempt in range(_POLLS_AFTER_NO_REPLY):
            time.sleep(min(self._account.interval, 1) * 2**attempt)
            with suppress(NoReplyError):  # it must not trigger another create request
                if instance := self._account.named(self._spec.name):
                    return instance
        fix = "run the same command again: it waits a few minutes for the instance to appear, then creates it."
        raise BuilderError(f"{error.cause} No instance {self._spec.name!r} has appeared since.", fix)

    def _post_billable(self, call: str, body: Mapping[str, object]) -> object:
        before, self._may_bill = self._may_bill, True  # first, since an interrupt can come at any time
        write_text(self._pending.notice, self._billing_notice())
        try:
            return self._account.api.post(call, **body)
        except (InputError, OutOfStockError):
            self._pending.create_marker.unlink(missing_ok=True)
            self._may_bill = before
            if not before:
                self._update_pending_notice()
                if self._hung_up:
                    raise BuilderError("the terminal was closed.", "run it under nohup.") from None
            raise

    def _refuse_known_price(self, instance: Instance) -> None:
        """Apply --max-price before powering on, if AutoDL reports the price of an instance that is off."""
        max_price, price = self._spec.max_price, None
        with suppress(BuilderError):
            price = None if max_price is None else self._account.connection(instance).price
        if max_price is not None and price is not None and price > max_price:
            cause = f"{instance} costs ¥{price:g} an hour, over --max-price {max_price:g}, so it stays off."
            raise BuilderError(cause, _fix_for_price(instance))

    def _require_affordable(self, instance: Instance, connection: Connection, confirm: Callable[[str], None]) -> None:
        max_price = self._spec.max_price
        if max_price is None or (connection.price is not None and connection.price <= max_price):
            return
        price = "an unknown price" if connection.price is None else f"¥{connection.price:g} an hour"
        if self._was_running:
            confirm(f"{instance} is already on, and costs {price}. Power it off, stopping whatever runs on it?")
        self._account.power_off(instance)
        self._may_bill = False
        cause = f"{instance} costs {price}, over --max-price {max_price:g}, so it was powered off."
        raise BuilderError(cause, _fix_for_price(instance))

    def _billing_notice(self) -> str:
        billing = "billing" if self._spec.max_price is None else "billing, perhaps over --max-price"
        if self._instance:
            return f"{self._instance} may be {billing}. To power it off: torchkiln autodl down {self._instance.uuid}"
        return f"an instance {self._spec.name!r} may have been created, and be {billing}. See `torchkiln autodl list`."


def _fix_for_price(instance: Instance) -> str:
    return f"raise --max-price, or destroy it: torchkiln autodl release {instance.uuid}"
