"""Downloads on the machine itself, from the index that answers best. Each file must have its locked hash."""

from __future__ import annotations

import hashlib
import html
import http.client
import os
import queue
import re
import ssl
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urljoin
from urllib.request import urlopen

from payload import WORK, Failure, NeedsUpload, Payload, say

_SECONDS_TO_ANSWER = 10
_SYSTEM_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


def choose_index(plan: dict[str, Any], payload: Payload, wanted: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Also unpacks uv, whose download is the race. None if there is nothing to download."""
    assert payload.store
    uv, index = plan["uv"], None
    if wanted or not payload.has(uv["sha256"]):
        results: queue.Queue[tuple[dict[str, Any], bytes | None]] = queue.Queue()
        for each in plan["indexes"]:
            threading.Thread(
                target=lambda it: results.put((it, _download(it["pip"], uv))), args=(each,), daemon=True
            ).start()
        index, content = next((found for _ in plan["indexes"] if (found := results.get())[1]), (None, None))
        if not content:
            raise NeedsUpload([each["sha256"] for each in (uv, *wanted) if not payload.has(each["sha256"])])
        (payload.store / uv["sha256"]).write_bytes(content)
    payload.put(uv["sha256"], WORK / uv["path"])
    with zipfile.ZipFile(WORK / uv["path"]) as wheel:
        (WORK / "uv").write_bytes(wheel.read(f"uv-{uv['version']}.data/scripts/uv"))
    (WORK / "uv").chmod(0o755)
    return index if wanted else None


def _download(index: str, wheel: dict[str, Any]) -> bytes | None:
    context = ssl.create_default_context()
    if _SYSTEM_CERTIFICATES.exists():  # this Python brings its own, and a mirror may have a company's
        context.load_verify_locations(_SYSTEM_CERTIFICATES)
    try:
        with urlopen(f"{index.rstrip('/')}/{wheel['name']}/", timeout=_SECONDS_TO_ANSWER, context=context) as page:
            links = re.findall(r"""href=["']([^"'#]+)""", page.read().decode(errors="replace"))
            link = next(link for link in links if link.endswith(wheel["path"]))
        with urlopen(urljoin(page.url, html.unescape(link)), timeout=_SECONDS_TO_ANSWER, context=context) as reply:
            content: bytes = reply.read()
    except (OSError, StopIteration, ValueError, http.client.HTTPException):
        return None
    return content if hashlib.sha256(content).hexdigest() == wheel["sha256"] else None


def download_into(options: list[str], wheels: list[dict[str, Any]], index: dict[str, Any], cache: Path) -> None:
    """uv unpacks each wheel as it arrives. Its cache keeps them for the next try."""
    say(
        f"download {len(wheels)} wheels, {sum(wheel['size'] for wheel in wheels) / 1e9:.2f} GB, from {index['pip']} ..."
    )
    lines = (f"{wheel['name']}=={wheel['version']} --hash=sha256:{wheel['sha256']}\n" for wheel in wheels)
    (WORK / "wanted.txt").write_text("".join(lines))
    sources = [f"--default-index={index['pip']}", "--index-strategy=unsafe-best-match"]  # the hashes make it safe
    if index["torch"]:
        sources.append(f"--{'find-links' if index['torch_flat'] else 'index'}={index['torch']}")
    command = [str(WORK / "uv"), "pip", "install", "--quiet", "--no-config", "--no-build", "--require-hashes"]
    command += [
        *options,
        *sources,
        f"--cache-dir={cache}",
        f"--python={sys.executable}",
        "-r",
        str(WORK / "wanted.txt"),
    ]
    environ = {name: value for name, value in os.environ.items() if re.search(r"(?i)_proxy$|^SSL_CERT", name)}
    if _SYSTEM_CERTIFICATES.exists():
        environ["UV_SYSTEM_CERTS"] = "1"
    done = subprocess.run(command, env=environ | {"UV_NO_INSTALLER_METADATA": "1"}, capture_output=True, text=True)
    if not done.returncode:
        return
    if "No space left" in done.stderr:
        raise Failure("the disk is full.", "free some space, and run this again.", 3)
    named = [
        wheel for wheel in wheels if re.search(rf"(?<![\w-]){re.escape(wheel['name'])}(==| was not found)", done.stderr)
    ]
    reason = done.stderr.strip().splitlines()[-1].strip()
    say(f"the index does not give {named[0]['path'] if named else 'the wheels'}: {reason}")
    raise NeedsUpload([wheel["sha256"] for wheel in named or wheels])
