"""Importing installed packages. Metadata can be content while a binary wants another numpy, or a missing library."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Collection
from importlib import metadata

# Importing pip changes how setuptools loads, and functorch is a deprecated alias. The rest are packaging slips.
_NEVER = {"pip", "functorch", "test", "tests", "doc", "docs", "example", "examples", "benchmark", "benchmarks", "setup"}
_NEEDS_A_GPU = r"libcuda\.so|libnvidia-|NVIDIA driver|CUDA driver|No CUDA GPUs|active drivers|NVML"


def modules(names: Collection[str]) -> dict[str, str]:
    """The package of each of their top-level modules."""
    found = {}
    for dist in metadata.distributions():
        if (name := re.sub(r"[-_.]+", "-", dist.metadata["Name"]).lower()) in names:
            record = dist.read_text("RECORD") or ""
            own = set(re.findall(r"^([A-Za-z]\w*)/__init__\.py,", record, re.MULTILINE)) - _NEVER
            files = set(re.findall(r"^([A-Za-z]\w*)(?:\.py|[\w.-]*\.so),", record, re.MULTILINE)) - _NEVER
            own = own or files
            # Beside the one of its own name, a package's other modules are seldom meant to be imported alone.
            named = {module for module in own if module.lower() == name.replace("-", "_")}
            found.update(dict.fromkeys(sorted(named or own), name))
    return found


def failure(module: str) -> tuple[str, bool] | None:
    """What went wrong, and whether a GPU would mend it."""
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        text = " ".join(f"import {module}: {type(error).__name__}: {error}".split())[:600]
        return text, bool(re.search(_NEEDS_A_GPU, text))
    return None


if __name__ == "__main__":
    for module, package in sorted(modules(sys.argv[1:]).items()):
        # First, since an import may end the process.
        print(f"\n@importing {package} import {module}", flush=True)
        text, needs_gpu = failure(module) or ("", False)
        print(f"\n@{'gpu' if needs_gpu else 'failed' if text else 'ok'} {package} {text}", flush=True)
