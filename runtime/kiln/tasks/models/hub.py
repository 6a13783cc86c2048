"""Gets a file of the Hugging Face hub: from the cache with no request, or else after a quick look at the hub."""

import errno
import re

from kiln.errors import InputError, KilnError

_ANSWER_SECONDS = 10
_MIRROR = "set HF_ENDPOINT to a mirror that this machine reaches, such as https://hf-mirror.com"
_OTHERWISE = "or point HF_HOME at a cache that has the model, or add --no-pretrained."


def fetch(repository: str, filename: str) -> str:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return cached
    if hub.constants.HF_HUB_OFFLINE:
        fix = f"unset it (HF_ENDPOINT names a mirror), {_OTHERWISE}"
        raise InputError(f"{repository} is not in the model cache, and HF_HUB_OFFLINE is set.", fix)
    shown = re.sub(r"//[^/]*@", "//", hub.constants.ENDPOINT)  # without a password
    try:
        # One request, where a download would retry for minutes. Any answer will do.
        answer = hub.get_session().head(hub.hf_hub_url(repository, filename), timeout=_ANSWER_SECONDS)
    except Exception as error:  # the types depend on which HTTP library this version of the client uses
        cause = f"{repository} is not in the model cache, and {shown} cannot be reached ({type(error).__name__})."
        raise KilnError(cause, f"{_MIRROR}; {_OTHERWISE}") from None
    try:
        return hub.hf_hub_download(repository, filename)
    except Exception as error:
        raise _failed_download(error, f"{repository} from {shown}", answer.status_code) from None


def _failed_download(error: Exception, what: str, status: int) -> KilnError:
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
        fix = "point HF_HOME at a writable folder with free space."
        return KilnError(f"cannot store {what} in the model cache: {error.strerror}.", fix)
    why = f"HTTP {status}" if status >= 400 else type(error).__name__
    return KilnError(f"cannot download {what} ({why}).", f"{_MIRROR}; {_OTHERWISE}")
