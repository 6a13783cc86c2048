"""On the PYTHONPATH of a user's script. When that imports torch, sets the global flags and attaches `kiln.scripts`.

The script may run on any Python, with or without the runtime.
"""

import importlib.machinery
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_HOOKED = {
    "torch",
    "torch.utils.tensorboard.writer",
    "tensorboardX.writer",
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
}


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


def _attach(module: Any) -> None:
    is_asked_for = os.environ.get("KILN_TUNING")
    if not (
        is_asked_for or os.environ.get("KILN_CALLBACK_FILE") or "watch-shapes" in os.environ.get("KILN_SWITCHES", "")
    ):
        return
    try:
        version = sys.modules["torch"].__version__
        if tuple(map(int, version.split(".")[:2])) < (2, 4):
            raise ImportError(f"that needs torch 2.4 or later, and this is {version}")
        from kiln.scripts.hooks import after_import

        after_import(module)
    except Exception as error:
        if module.__name__ == "torch" and (is_asked_for or os.environ.get("KILN_CALLBACK_FILE")):
            print(f"note: this script's steps are neither recorded nor tuned: {error}.", file=sys.stderr)


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> "ModuleSpec | None":
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOOKED else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_attach(module: Any) -> None:
            execute(module)
            if name == "torch":
                _set_switches(module)
            _attach(module)

        spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterImport())
_run_shadowed_sitecustomize()
