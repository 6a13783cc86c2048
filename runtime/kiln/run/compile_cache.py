"""Keeps compiled code with the run, so that a restart in a new container does not compile again."""

import os
from pathlib import Path

from kiln.environment.scratch import can_run_code

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def keep_compiled_code_in(folder: Path) -> None:
    """Unless the user has named a place. torch sets the variable too, to its own default."""
    name = Path(os.environ.get(_VARIABLE, "torchinductor_")).name
    if name.startswith(("torchinductor_", folder.name)) and can_run_code(folder):
        from torch._inductor.codecache import cache_dir

        os.environ[_VARIABLE] = str(folder.absolute())
        getattr(cache_dir, "cache_clear", lambda: None)()  # older versions remember it
