"""Makes the environment a kernel of whichever Jupyter this user runs."""

from __future__ import annotations

import hashlib
import json
import os
from importlib.machinery import PathFinder
from pathlib import Path

from payload import PREFIX, say
from wheels import SITE

_LAUNCH = (
    "import runpy, site, sys; site.addsitedir(sys.argv.pop(1));"
    "runpy.run_module('ipykernel_launcher', run_name='__main__')"
)


def register_kernel(cell: str, activate: Path, extra: Path) -> None:
    """`extra` holds ipykernel where the environment does not."""
    if not PathFinder.find_spec("ipykernel", [str(PREFIX / SITE), str(extra / SITE)]):
        say("no Jupyter kernel is registered, since this has no ipykernel; --requirements can add it.")
        return
    shared = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))  # noqa: PTH111  (never raises)
    name = f"torchkiln-{cell}-{hashlib.sha256(os.fsencode(PREFIX)).hexdigest()[:6]}"
    folder = Path(os.environ.get("JUPYTER_DATA_DIR") or shared / "jupyter", "kernels", name)
    start = ["/bin/sh", "-c", '. "$0" && exec python -c "$@"', str(activate), _LAUNCH, str(extra / SITE)]
    spec = {
        "argv": [*start, "-f", "{connection_file}"],
        "display_name": f"torchkiln {cell} ({PREFIX.name})",
        "language": "python",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "kernel.json").write_text(json.dumps(spec, indent=1))
    except OSError as error:
        say(f"warning: no Jupyter kernel is registered: cannot write {folder}: {error.strerror}.")
        say("fix:     set JUPYTER_DATA_DIR to a folder that you may write, and run this again.")
    else:
        say(f"Jupyter has the kernel {spec['display_name']!r}.")
