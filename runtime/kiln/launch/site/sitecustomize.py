"""Sets torch's global flags when a user's script imports torch, so the script can override them. On its PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any


def _set_switches(torch: Any) -> None:
    switches = os.environ.get("KILN_SWITCHES", "").split()
    if "tf32" in switches:
        torch.backends.cuda.matmul.allow_tf32 = True
        if hasattr(torch._C, "_set_fp32_precision_setter"):
            _yield_to_fp32_precision(torch)
    if "no-tf32" in switches:
        torch.backends.cudnn.allow_tf32 = False
    if "cudnn-autotune" in switches:
        torch.backends.cudnn.benchmark = True
    if "deterministic" in switches:
        torch.use_deterministic_algorithms(True)


def _yield_to_fp32_precision(torch: Any) -> None:
    """Undoes allow_tf32 if the script sets `fp32_precision` to something else: torch rejects a mix of the two APIs.

    Using `fp32_precision` from the start would break every library that still reads allow_tf32.
    """
    set_precision, precision_of = torch._C._set_fp32_precision_setter, torch._C._get_fp32_precision_getter

    def set_after_undoing(backend: str, operator: str, precision: str) -> None:
        is_of_matmul = backend in ("generic", "cuda") and operator in ("all", "matmul")
        if is_of_matmul and precision not in ("tf32", precision_of(backend, operator)):
            torch._C._set_fp32_precision_setter = set_precision
            torch.backends.cuda.matmul.allow_tf32 = False
            set_precision("cuda", "matmul", "none")
        set_precision(backend, operator, precision)

    torch._C._set_fp32_precision_setter = set_after_undoing


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_set(module: Any) -> None:
            execute(module)
            _set_switches(module)

        spec.loader.exec_module = execute_and_set  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterTorch())
_run_shadowed_sitecustomize()
