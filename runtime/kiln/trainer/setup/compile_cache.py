"""Keeps compiled code with the run, for a restart in a new container; and the time that it took, for other runs."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln.system.environment.scratch import can_run_code

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class CompileTime:
    """How long this workload first took to compile on this machine. Later compilations may hit a cache."""

    def __init__(self, cache: Path, conditions: dict[str, Any]) -> None:
        key = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()[:32]
        self._path = cache / f"compile-seconds-{key}"

    def read(self) -> float | None:
        with suppress(OSError, ValueError):
            return float(self._path.read_text())
        return None

    def record(self, seconds: float | None) -> None:
        if seconds and self.read() is None:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(f"{seconds:.1f}")


def keep_compiled_code_in(folder: Path) -> None:
    """Unless the user has set a cache folder. torch sets the variable too, to its own default."""
    name = Path(os.environ.get(_VARIABLE, "torchinductor_")).name
    if name.startswith(("torchinductor_", folder.name)) and can_run_code(folder):
        from torch._inductor.codecache import cache_dir

        os.environ[_VARIABLE] = str(folder.absolute())
        getattr(cache_dir, "cache_clear", lambda: None)()  # older versions remember it
