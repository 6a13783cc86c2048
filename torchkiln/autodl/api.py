"""AutoDL's API, and the account's instances.

Only the response fields named here are ever shown, since the rest hold secrets.
"""

import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import requests

from torchkiln import progress
from torchkiln.errors import BuilderError, InputError

Value = TypeVar("Value")
RUNNING, STARTING, OFF, STOPPING = "running", "starting", "shutdown", "shutting_down"
_TRIES = 5
_STATUS_TIMEOUT_SECONDS = 900
_ADDRESS = "https://api.autodl.com/api/v1/dev/"
_TIMEOUT_SECONDS = 30
_PAGE_SIZE = 100
_TOKEN_FIX = "set AUTODL_TOKEN to the developer token in AutoDL's account settings."
_FIXES = {
    "RequestParameterIsWrong": "check the GPU type, region and image; `torchkiln autodl stock` lists the regions.",
    "RecordNotFoundError": "check the image ID or the instance ID.",
    "BadRequest": "this call needs an enterprise account.",
    "TORealName": "verify your identity on AutoDL's site.",
}


class NoReplyError(BuilderError):
    """No usable response came, so the call may or may not have taken effect."""


class NotFoundError(InputError):
    """AutoDL knows no such instance or image."""


class OutOfStockError(BuilderError):
    """No GPU of that type is free."""


class Api:
    def __init__(self) -> None:
        self._token = os.environ.get("AUTODL_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]+", self._token):
            raise InputError(f"AUTODL_TOKEN is {'malformed' if self._token else 'not set'}.", _TOKEN_FIX)
        self._address = (os.environ.get("AUTODL_API_URL") or _ADDRESS).strip().rstrip("/")
        if not re.match(r"https?://[^/]", self._address):
            raise InputError("AUTODL_API_URL is not a URL.", f"unset it, or set it to a URL such as {_ADDRESS}")
        if "/api/" not in self._address:
            self._address += "/api/v1/dev"

    def get(self, call: str, **query: str) -> Any:
        return self._request("GET", call, params=query)

    def post(self, call: str, **body: object) -> Any:
        return self._request("POST", call, json={name: value for name, value in body.items() if value is not None})

    def pages(self, call: str) -> Iterator[dict[str, Any]]:
        for index in count(1):
            page = self.post(call, page_index=index, page_size=_PAGE_SIZE) or {}
            yield from page.get("list") or ()
            if index >= (page.get("max_page") or 0):
                return

    def _request(self, method: str, call: str, **options: Any) -> Any:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = self._token  # as `auth`, or ~/.netrc would replace it
            return request

        try:
            url = f"{self._address}/{call}"
            reply = requests.request(method, url, auth=sign, timeout=_TIMEOUT_SECONDS, allow_redirects=False, **options)
            if reply.status_code in (401, 403):
                raise InputError("AutoDL refused the token.", _TOKEN_FIX)
            answer = reply.json()
            code = answer["code"]
        except (requests.RequestException, KeyError, TypeError) as error:
            cause = f"AutoDL did not respond to {call} ({type(error).__name__})."
            raise NoReplyError(cause, "check the network and AUTODL_API_URL, and try again.") from None
        if code != "Success":
            raise _error_for(call, str(code), str(answer.get("msg") or code).replace(self._token, "***"))
        return answer.get("data")


def _error_for(call: str, code: str, message: str) -> BuilderError:
    if "暂无库存" in message:
        return OutOfStockError(f"AutoDL has no free GPU: {message}", "try again later, or choose another GPU type.")
    if code == "ServerBusy":
        return NoReplyError(f"AutoDL is too busy for {call}: {message}", "try again.")
    if re.search("余额|欠费|balance", f"{code} {message}", re.IGNORECASE):
        return InputError(f"the AutoDL balance is too low: {message}", "top it up on AutoDL's site.")
    if re.search("auth|token|登录|令牌", f"{code} {message}", re.IGNORECASE):
        return InputError(f"AutoDL refused the token: {message}", _TOKEN_FIX)
    cause = f"AutoDL refused {call} with {code}: {message}"
    # The server may have failed after the call took effect.
    if code == "InternalError":
        return NoReplyError(cause, "try again.")
    kind = NotFoundError if code == "RecordNotFoundError" else InputError
    return kind(cause, _FIXES.get(code, "fix that, and try again."))


@dataclass(frozen=True)
class Instance:
    uuid: str
    name: str
    status: str

    def __str__(self) -> str:
        return f"{self.name} ({self.uuid})" if self.name else self.uuid


@dataclass(frozen=True)
class Connection:
    ssh_command: str
    price: float | None
    """Yuan per hour."""

    def ssh_arguments(self) -> list[str]:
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
        kind = (
            BuilderError if isinstance(error, NoReplyError) else type(error)
        )  # already retried, so do not retry again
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
        def attempt() -> str:
            try:
                return str(self.api.get("instance/pro/status", instance_uuid=instance.uuid))
            except NotFoundError as error:  # a new instance may not be visible to every endpoint yet
                raise NoReplyError(error.cause, error.fix) from None

        return self.with_retries(attempt)

    def connection(self, instance: Instance) -> Connection:
        snapshot = self.with_retries(lambda: self.api.get("instance/pro/snapshot", instance_uuid=instance.uuid)) or {}
        price = snapshot.get("payg_price")
        return Connection(snapshot.get("ssh_command") or "", None if price is None else price / 1000)

    def wait_for(self, instance: Instance, *wanted: str) -> str:
        deadline, shown = time.monotonic() + _STATUS_TIMEOUT_SECONDS, None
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
        def attempt() -> None:
            # Check the status first, since the previous attempt may have worked.
            if self.wait_for(instance, RUNNING, STOPPING, OFF) == RUNNING:
                self.api.post("instance/pro/power_off", instance_uuid=instance.uuid)

        with billing_warning(str(instance)):
            self.with_retries(attempt)
            self.wait_for(instance, OFF)

    def release(self, instance: Instance) -> None:
        def attempt() -> None:
            if self.named(instance.uuid):
                self.api.post("instance/pro/release", instance_uuid=instance.uuid)

        if instance.status in (RUNNING, STARTING, STOPPING):
            self.power_off(instance)
        self.with_retries(attempt)

    def images(self) -> list[dict[str, object]]:
        rows = self.with_retries(lambda: list(self.api.pages("instance/pro/image/private/list")))
        return [{key: row.get(key) for key in ("name", "status", "image_uuid")} for row in rows]

    def save_image(self, instance: Instance, name: str) -> str | None:
        """Returns the image ID. Never retried, since that could save two images."""
        self.power_off(instance)
        try:
            saved = self.api.post("instance/pro/image/save", instance_uuid=instance.uuid, image_name=name)
        except NoReplyError as error:
            raise BuilderError(error.cause, "if `torchkiln autodl images` does not show it, try again.") from None
        return saved.get("image_uuid") if isinstance(saved, dict) else saved

    def with_retries(self, call: Callable[[], Value]) -> Value:
        """Retry with exponential backoff. Only for idempotent calls."""
        for attempt in range(_TRIES - 1):
            try:
                return call()
            except NoReplyError:
                time.sleep(min(self.interval, 1) * 2**attempt)
        return call()
