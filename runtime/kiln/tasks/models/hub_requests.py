"""Requests to the Hugging Face hub or a mirror of it, and what their failures mean."""

import errno
import re
from pathlib import Path
from typing import Any

from kiln.errors import InputError, KilnError
from kiln.utils.phases import phase

_TIMEOUT_SECONDS = 10
_MIRROR = "set HF_ENDPOINT to a mirror that this machine reaches, such as https://hf-mirror.com"
_OTHERWISE = "or run `kiln fetch MODEL --to DIR` on a machine that has a network, and train with --model DIR."
_REFUSALS = (401, 403, 404)
"""For an unknown model, the hub returns 401, and mirrors return 403 or 404."""


def look(repository: str, method: str, url: str) -> Any:
    """Probes the hub with one request, since a download would retry for minutes. Raises for a gated model."""
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers

    if hub.constants.HF_HUB_OFFLINE:
        fix = f"unset it (HF_ENDPOINT selects a mirror); {_OTHERWISE}"
        raise InputError(f"{repository} is not in the model cache, and HF_HUB_OFFLINE is set.", fix)
    try:
        answer = hub.get_session().request(method, url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # the types depend on which HTTP library this version of the client uses
        cause = f"{repository} is not in the model cache, and {_address()} cannot be reached ({type(error).__name__})."
        raise KilnError(cause, f"{_MIRROR}; {_OTHERWISE}") from None
    if answer.headers.get("X-Error-Code") == "GatedRepo":
        raise _gated(repository)
    return answer


def list_files(repository: str) -> set[str]:
    import huggingface_hub as hub

    answer = look(repository, "GET", f"{hub.constants.ENDPOINT}/api/models/{repository}")
    if answer.status_code in _REFUSALS:
        fix = "check the name, as in distilbert/distilgpt2; a private model needs HF_TOKEN, and a mirror may lack it."
        raise InputError(f"there is no model {repository!r} at {_address()} (HTTP {answer.status_code}).", fix)
    try:
        return {file["rfilename"] for file in answer.json()["siblings"]}
    except (ValueError, KeyError, TypeError):
        cause = f"{_address()} does not list the files of {repository} as a hub would (HTTP {answer.status_code})."
        raise KilnError(cause, f"{_MIRROR}; {_OTHERWISE}") from None


def download(repository: str, filename: str) -> Path:
    """Downloads one file into the hub cache."""
    import huggingface_hub as hub

    try:
        with phase(f"downloading {filename} of {repository}"):
            return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:
        raise _failed_download(error, repository, filename) from None


def _failed_download(error: Exception, repository: str, filename: str) -> KilnError:
    what = f"{filename} of {repository} from {_address()}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
        fix = "point HF_HOME at a writable folder with free space."
        return KilnError(f"cannot store {what} in the model cache: {error.strerror}.", fix)
    answers = [getattr(link, "response", None) for link in (error, error.__cause__)]
    answer = next((answer for answer in answers if answer is not None), None)
    if answer is not None and answer.status_code in (401, 403):  # a mirror may drop the header that says why
        return _gated(repository)
    why = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
    return KilnError(f"cannot download {what} ({why}).", f"{_MIRROR}; {_OTHERWISE}")


def _gated(repository: str) -> InputError:
    fix = (
        "accept the model's terms on its page, and set HF_TOKEN to a token of that account. "
        "If it is an open model, set HF_ENDPOINT to a mirror that has it."
    )
    return InputError(f"{_address()} refuses the files of {repository}: it is gated or private.", fix)


def _address() -> str:
    """The hub's endpoint, without credentials."""
    import huggingface_hub as hub

    return re.sub(r"//[^/]*@", "//", hub.constants.ENDPOINT)
