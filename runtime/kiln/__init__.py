"""The runtime inside torchkiln's images. Importing it imports no torch; using one of its names does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kiln.version import __version__ as __version__

if TYPE_CHECKING:
    from kiln.api import Defaults, Resumable, SamplePreview, Task, fit, get_plan, loader, log, prepare, scaler

__all__ = ["Defaults", "Resumable", "SamplePreview", "Task", "fit", "get_plan", "loader", "log", "prepare", "scaler"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kiln' has no attribute {name!r}")
    return getattr(import_module("kiln.api"), name)
