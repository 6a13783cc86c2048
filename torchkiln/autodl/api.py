"""The client of AutoDL's API, which turns its error codes into errors with a fix."""

import os
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import requests

from torchkiln.errors import BuilderError, InputError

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


class NoReply(BuilderError):
    """No usable response came, so the call may or may not have taken effect."""


class NotFound(InputError):
    pass


class OutOfStock(BuilderError):
    pass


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
            raise NoReply(cause, "check the network and AUTODL_API_URL, and try again.") from None
        if code != "Success":
            raise _error_for(call, str(code), str(answer.get("msg") or code).replace(self._token, "***"))
        return answer.get("data")


def _error_for(call: str, code: str, message: str) -> BuilderError:
    if "暂无库存" in message:
        return OutOfStock(f"AutoDL has no free GPU: {message}", "try again later, or choose another GPU type.")
    if code == "ServerBusy":
        return NoReply(f"AutoDL is too busy for {call}: {message}", "try again.")
    if re.search("余额|欠费|balance", f"{code} {message}", re.IGNORECASE):
        return InputError(f"the AutoDL balance is too low: {message}", "top it up on AutoDL's site.")
    if re.search("auth|token|登录|令牌", f"{code} {message}", re.IGNORECASE):
        return InputError(f"AutoDL refused the token: {message}", _TOKEN_FIX)
    cause = f"AutoDL refused {call} with {code}: {message}"
    # The server may have failed after the call took effect.
    if code == "InternalError":
        return NoReply(cause, "try again.")
    return (NotFound if code == "RecordNotFoundError" else InputError)(
        cause, _FIXES.get(code, "fix that, and try again.")
    )
