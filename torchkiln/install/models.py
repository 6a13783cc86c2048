"""Models for an install. The runtime fetches them, since it knows which files each one needs."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from torchkiln import progress
from torchkiln.image.builder import Builder
from torchkiln.install.environment import Environment
from torchkiln.install.installing import install_into, run_visibly


def fetch_models(builder: Builder, kiln: Path, names: Sequence[str]) -> dict[str, Path]:
    """Download models. Returns their files by path below `hub` (Hugging Face's cache) or `torch` (torch's)."""
    hub = builder.mirrors.addresses("models")[0]
    files: dict[str, Path] = {}
    for name in names:
        with progress.task(f"fetch {name}"):
            environ = ({"HF_ENDPOINT": hub} if hub else {}) | dict(os.environ)
            fetched = json.loads(run_visibly([kiln, "fetch", "--json", "--", name], environ))
        folder = Path(fetched["folder"])
        own = [folder / file for file in fetched["files"]]
        if folder.parent.name == "snapshots":
            own.append(folder.parents[1] / "refs/main")
            files |= {f"hub/{file.relative_to(folder.parents[2])}": file for file in own}
        else:
            files |= {f"torch/{file.relative_to(folder.parents[1])}": file for file in own}
    return files


def models_for_bundle(builder: Builder, environment: Environment, names: Sequence[str]) -> dict[str, Path]:
    if not names:
        return {}
    if kiln := shutil.which("kiln", path=str(Path(sys.executable).parent)):
        return fetch_models(builder, Path(kiln), names)
    progress.note("`kiln` is not installed beside torchkiln, so a temporary copy is installed to fetch the models.")
    here = Environment(builder.recipe(environment.recipe.locks.cell))
    with builder.store.scratch() as scratch:
        install_into(builder, here, scratch / "runtime", kernel=False)
        return fetch_models(builder, scratch / "runtime/bin/kiln", names)
