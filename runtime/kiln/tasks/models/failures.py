"""Turns an exception in a library's model code into a short error."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from kiln.errors import InputError, KilnError

_MODEL_CODE = re.compile(r"/(transformers|timm|peft|torchvision/models|torch/autograd)/")


@contextmanager
def explaining_model_errors(name: str) -> Iterator[None]:
    """For the built-in tasks. In a user's task, the traceback is what helps."""
    try:
        yield
    except (KilnError, OSError, MemoryError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _MODEL_CODE.search(frame.filename)]
        if not frames:
            raise
        said = " ".join(str(error).split())[:300].rstrip(".")
        place = f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].lineno}"
        cause = f"{name} cannot be trained: {type(error).__name__} in {place}{': ' * bool(said)}{said}."
        raise InputError(cause, "choose another model, or call this one from a --task of your own.") from None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ").splitlines()[0][:300]
