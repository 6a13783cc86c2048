"""Downloads a dataset's files from the Hugging Face hub, into the hub's own cache. Imports no torch."""

import errno
import glob
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from kiln.data import folders, tables
from kiln.data.archives import ARCHIVE_SUFFIXES
from kiln.data.cache import locked
from kiln.data.discovery import require_one_subset
from kiln.errors import InputError, KilnError, print_stderr
from kiln.run_files import read_json
from kiln.settings.address import HubAddress
from kiln.system.checks.finding import Finding
from kiln.utils.phases import phase

_TIMEOUT_SECONDS = 10
_SUFFIXES = (*(suffix for suffix in tables.SUFFIXES if suffix != ".md"), *folders.SUFFIXES, *ARCHIVE_SUFFIXES)
_MIRROR = "set HF_ENDPOINT to a mirror that this machine reaches, such as https://hf-mirror.com."


def downloaded(address: HubAddress, cache: Path, *, refresh: bool = True) -> Path:
    """The file or folder at that address. Without `refresh`, or without the hub, an earlier download will do."""
    if not find_spec("huggingface_hub"):
        raise InputError("hf:// needs huggingface-hub, which is not installed.", "pip install huggingface-hub")
    note = cache / f"hub-{hashlib.sha256(address.encode()).hexdigest()[:16]}.json"
    with locked(cache, f"{note.stem}.lock"):
        earlier = Path(path) if (path := read_json(note).get("path")) and Path(path).exists() else None
        if earlier and not refresh:
            return earlier
        try:
            found = _download(address)
        except KilnError as error:
            if not earlier or isinstance(error, InputError):
                raise
            print_stderr(Finding("data", "warning", error.cause, "the copy on this machine is used."))
            return earlier
        note.write_text(json.dumps({"path": str(found)}))
        return found


def _download(address: HubAddress) -> Path:
    import huggingface_hub as hub

    repository, revision, inside = address.parts
    try:
        info = hub.HfApi(hub.constants.ENDPOINT).dataset_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
        names = _data_files(address, [file.rfilename for file in info.siblings or ()])
        below = f"{glob.escape(inside)}/" if inside else ""
        patterns = [glob.escape(inside)] if inside in names else [f"{below}*{Path(name).suffix}" for name in names]
        options = {"repo_type": "dataset", "revision": info.sha, "allow_patterns": sorted(set(patterns))}
        # It lets its downloads end before it passes on an exception, so a stop signal must find this thread elsewhere.
        pool = ThreadPoolExecutor(1)
        download = pool.submit(lambda: hub.snapshot_download(repository, **options))  # type: ignore[call-overload]
        pool.shutdown(wait=False)
        with phase(f"downloading {address}"):
            return Path(download.result(), inside)
    except KilnError:
        raise
    except Exception as error:  # the types depend on which HTTP library this version of the client uses
        raise _explain(error, address, re.sub(r"//[^/]*@", "//", hub.constants.ENDPOINT)) from None


def _data_files(address: HubAddress, listed: list[str]) -> list[str]:
    inside = address.parts[2]
    below = [name for name in listed if not inside or f"{name}/".startswith(f"{inside}/")]
    if not below:
        tops = ", ".join(sorted({name.partition("/")[0] for name in listed})[:10])
        raise InputError(f"there is nothing at {address}.", f"check the path; the dataset has {tops}.")
    if not (names := [name for name in below if name.lower().endswith(_SUFFIXES) or name == inside]):
        cause = f"{address} has no files that can be read, only such as {below[-1]}."
        raise InputError(cause, "add @refs/convert/parquet after the dataset's name, for the hub's Parquet copy.")
    require_one_subset(address, [Path(name).relative_to(inside) for name in names])
    return names


def _explain(error: Exception, address: HubAddress, endpoint: str) -> KilnError:
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
        fix = "point HF_HOME at a writable folder with free space."
        return KilnError(f"cannot store {address} in the hub's cache: {error.strerror}.", fix)
    answers = (getattr(link, "response", None) for link in (error, error.__cause__))
    status = next((answer.status_code for answer in answers if answer is not None), None)
    if status in (401, 403, 404):
        fix = "check its name and revision; a gated or private dataset needs HF_TOKEN, and a mirror may lack it."
        return InputError(f"{endpoint} does not give {address} (HTTP {status}).", fix)
    if type(error).__name__ == "OfflineModeIsEnabled":
        return KilnError(f"cannot download {address}: HF_HUB_OFFLINE is set.", "unset it.")
    why = f"HTTP {status}" if status else type(error).__name__
    return KilnError(f"cannot download {address} from {endpoint} ({why}).", _MIRROR)
