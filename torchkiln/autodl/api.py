"""AutoDL's calls, and what its refusals mean."""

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
    "RequestParameterIsWrong": "check the card, region and image; `torchkiln autodl stock` lists the regions.",
    "RecordNotFoundError": "check the image's or the instance's id.",
    "BadRequest": "this call needs an enterprise account.",
    "TORealName": "verify your identity on AutoDL's site.",
}


class NoReply(BuilderError):
    """The call may or may not have been carried out."""


class NotFound(InputError):
    pass


class OutOfStock(BuilderError):
    pass


class Api:
    def __init__(self) -> None:
        self._token = os.environ.get("AUTODL_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]+", self._token):
            raise InputError(f"AUTODL_TOKEN is {'not one word' if self._token else 'not set'}.", _TOKEN_FIX)
        self._address = (os.environ.get("AUTODL_API_URL") or _ADDRESS).strip().rstrip("/")
        if not re.match(r"https?://[^/]", self._address):
            raise InputError("AUTODL_API_URL is not an address.", f"unset it, or give one such as {_ADDRESS}")
        if "/api/" not in self._address:
            self._address += "/api/v1/dev"

    def get(self, call: str, **query: str) -> Any:
        return self._ask("GET", call, params=query)

    def post(self, call: str, **body: object) -> Any:
        return self._ask("POST", call, json={name: value for name, value in body.items() if value is not None})

    def pages(self, call: str) -> Iterator[dict[str, Any]]:
        for index in count(1):
            page = self.post(call, page_index=index, page_size=_PAGE_SIZE) or {}
            yield from page.get("list") or ()
            if index >= (page.get("max_page") or 0):
                return

    def _ask(self, method: str, call: str, **options: Any) -> Any:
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
            cause = f"AutoDL gave no answer to {call} ({type(error).__name__})."
            raise NoReply(cause, "check the network and AUTODL_API_URL, and try again.") from None
        if code != "Success":
            raise _refusal(call, str(code), str(answer.get("msg") or code).replace(self._token, "***"))
        return answer.get("data")


def _refusal(call: str, code: str, message: str) -> BuilderError:
    if "暂无库存" in message:
        return OutOfStock(f"AutoDL has no free card: {message}", "try later, or another card.")
    if code == "ServerBusy":
        return NoReply(f"AutoDL is too busy for {call}: {message}", "try again.")
    if re.search("余额|欠费|balance", f"{code} {message}", re.IGNORECASE):
        return InputError(f"the AutoDL balance is too low: {message}", "top it up on AutoDL's site.")
    if re.search("auth|token|登录|令牌", f"{code} {message}", re.IGNORECASE):
        return InputError(f"AutoDL refused the token: {message}", _TOKEN_FIX)
    cause = f"AutoDL refused {call} with {code}: {message}"
    # Its own fault may have struck after the work was done.
    if code == "InternalError":
        return NoReply(cause, "try again.")
    return (NotFound if code == "RecordNotFoundError" else InputError)(cause, _FIXES.get(code, "mend that."))
