"""Failures of training that the user can mend, put in the user's terms."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from kiln.checks.cuda_failures import explain_cuda_failure
from kiln.engine.logbook import Logbook
from kiln.errors import InputError, KilnError
from kiln.machine import Machine

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")
# What cuDNN says when no algorithm's workspace fits, and also when none suits the card.
_NO_ALGORITHM = re.compile(r"Unable to find a valid cuDNN algorithm|unable to find an engine")
_FROM_CUDA = re.compile(
    r"CUDA (\w+ )?error|CU[A-Z]+_STATUS_|cuDNN|Error \[CUDA\]|cudaGetDeviceCount|CUDA GPUs|NVIDIA driver"
    r"|GPU is lost|fallen off the bus"
)


def masks_of(model: nn.Module) -> set[str]:
    """The buffers that are infinite by design, such as attention masks. Ask before training."""
    return {name for name, buffer in model.named_buffers() if buffer.is_floating_point() and buffer.isinf().any()}


def require_progress(model: nn.Module, log: Logbook, masks: set[str]) -> None:
    if not log.samples:
        raise InputError("no training sample could be read.", "see the warnings above for the causes.")
    # The fp16 scaler shields the weights from an overflow, but not batch norm's running statistics.
    buffers = [buffer for name, buffer in model.named_buffers() if buffer.is_floating_point() and name not in masks]
    for what, tensors in (("weights", list(model.parameters())), ("running statistics", buffers)):
        if tensors and not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise _diverged(log, f"some {what} are not finite")


def require_finite_validation(log: Logbook) -> None:
    if not math.isfinite(log.metrics.get("loss", 0)):
        raise _diverged(log, "the validation loss is not finite")


def _diverged(log: Logbook, sign: str) -> KilnError:
    return KilnError(f"training diverged: after step {log.steps} {sign}.", "lower --lr, or try --precision fp32.")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explained(micro_batch_size: int, machine: Machine) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        smaller = f"add --micro-batch-size {micro_batch_size // 2}, which keeps the batch size."
        use_less = smaller if micro_batch_size > 1 else "use a smaller --image-size or model."
        if is_out_of_memory(error):
            raise KilnError(f"memory ran out with {micro_batch_size} samples at once.", use_less) from None
        if _NO_ALGORITHM.search(str(error)):
            cause = f"cuDNN found no algorithm for {micro_batch_size} samples at once, most likely for lack of memory."
            raise KilnError(cause, f"{use_less} Failing that, try --precision fp32.") from None
        if "more than 1 value per channel" in str(error):
            cause = "this model's batch norm cannot train on one sample at a time at this image size."
            raise InputError(
                cause, "raise --batch-size, and --micro-batch-size if you gave it, to 3 or more."
            ) from None
        if "does not have a deterministic implementation" in str(error):
            cause = f"this model uses {str(error).split()[0]}, which has no deterministic kernel."
            raise InputError(cause, "drop --deterministic, or choose another model.") from None
        if _FROM_CUDA.search(str(error)):
            cause, fix = explain_cuda_failure(str(error), machine)
            raise KilnError(f"CUDA failed during training: {cause}.", fix) from None
        raise
