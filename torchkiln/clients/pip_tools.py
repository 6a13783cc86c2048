"""pip-compile, for teams that must resolve with it. It only resolves for the Python that it runs on."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from torchkiln.clients import conda, pip, process, uv
from torchkiln.clients.indexes import Indexes
from torchkiln.clients.store import Store
from torchkiln.matrix.project import host_platform


def interpreter(python: str, indexes: Indexes, channel: str | None, store: Store) -> Path:
    if python == f"{sys.version_info.major}.{sys.version_info.minor}" and importlib.util.find_spec("piptools"):
        return Path(sys.executable)
    prefix = store.folder("pip-tools") / python
    if not (prefix / "bin/pip-compile").exists():
        conda.install(conda.solve([f"python={python}"], host_platform(), channel, store), prefix, store)
        uv.run(["pip", "install", "--python", prefix / "bin/python", "pip-tools"], indexes, prefix)
    return prefix / "bin/python"


def resolve(
    requirements: Sequence[str],
    constraints: Sequence[str],
    preferred: Sequence[str],
    python: Path,
    indexes: Indexes,
    folder: Path,
) -> list[str]:
    for name, lines in (("wanted.in", requirements), ("constraints.txt", constraints), ("pins.txt", preferred)):
        (folder / name).write_text("\n".join(lines))
    options = ["--quiet", "--no-config", "--allow-unsafe", "--strip-extras", "--pip-args=--only-binary=:all:"]
    # Run in `folder`: in a checkout, our build.py would shadow the `build` that pip-tools imports.
    process.run(
        [python, "-m", "piptools", "compile", *options, "-c", "constraints.txt", "-o", "pins.txt", "wanted.in"],
        cwd=folder,
        env=pip.environment(indexes) | {"TMPDIR": str(folder), "PYTHONPATH": ""},
    )
    return re.findall(r"^[\w.-]+==\S+", (folder / "pins.txt").read_text(), re.MULTILINE)
