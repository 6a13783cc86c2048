"""Makes large imports quicker."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def importing() -> Iterator[None]:
    """torch, timm and Transformers make a million objects that live on, and the collector would keep scanning them.

    What is alive at the end is never scanned again, so this is for a command's own process.
    """
    before = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*before)


@atexit.register
def _unfreeze_triton() -> None:
    """Triton's newer bindings print each of their objects that was never collected as a leak. This costs one scan."""
    bindings = getattr(sys.modules.get("triton._C.libtriton"), "ir", None)
    if type(getattr(bindings, "builder", None)).__module__ == "nanobind":
        gc.unfreeze()
