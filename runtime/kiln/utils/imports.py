"""Makes large imports quicker."""

import gc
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
