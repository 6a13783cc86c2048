"""Failures of training that the user can mend, put in the user's terms."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from kiln.engine.logbook import Logbook
from kiln.errors import InputError, KilnError


def require_progress(model: nn.Module, log: Logbook) -> None:
    if not log.samples:
        raise InputError("no training sample could be read.", "see the warnings above for the causes.")
    if not torch.stack([parameter.isfinite().all() for parameter in model.parameters()]).all():
        cause = f"training diverged: after step {log.steps} some weights are not finite."
        raise KilnError(cause, "lower --lr, or try --precision fp32.")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextmanager
def explained(micro_batch_size: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if is_out_of_memory(error):
            smaller = f"add --micro-batch-size {micro_batch_size // 2}, which keeps the batch size"
            fix = f"{smaller}." if micro_batch_size > 1 else "use a smaller --image-size or model."
            raise KilnError(f"memory ran out with {micro_batch_size} samples at once.", fix) from None
        if "more than 1 value per channel" in str(error):
            cause = "this model's batch norm cannot train on one sample at a time at this image size."
            raise InputError(
                cause, "raise --batch-size, and --micro-batch-size if you gave it, to 3 or more."
            ) from None
        if "does not have a deterministic implementation" in str(error):
            cause = f"this model uses {str(error).split()[0]}, which has no deterministic kernel."
            raise InputError(cause, "drop --deterministic, or choose another model.") from None
        raise
