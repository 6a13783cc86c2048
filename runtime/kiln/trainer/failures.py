"""Turns training failures that the user can fix into a cause and a fix."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from kiln.errors import InputError, KilnError
from kiln.system.checks.cuda_failures import explain_cuda_failure
from kiln.system.machine import Machine

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")
# What cuDNN says when no algorithm's workspace fits, and also when none suits the GPU.
_NO_ALGORITHM = re.compile(r"Unable to find a valid cuDNN algorithm|unable to find an engine")
_FROM_CUDA = re.compile(
    r"CUDA (\w+ )?error|CU[A-Z]+_STATUS_|cuDNN|Error \[CUDA\]|cudaGetDeviceCount|CUDA GPUs|NVIDIA driver"
    r"|GPU is lost|fallen off the bus"
)


def masks_of(model: nn.Module) -> set[str]:
    """The buffers that are infinite by design, such as attention masks. Call it before training."""
    return {name for name, buffer in model.named_buffers() if buffer.is_floating_point() and buffer.isinf().any()}


def not_finite_in(model: nn.Module, masks: set[str]) -> str | None:
    """On a sharded model, this rank's part alone."""
    # The fp16 scaler shields the weights from an overflow, but not batch norm's running statistics.
    buffers = [buffer for name, buffer in model.named_buffers() if buffer.is_floating_point() and name not in masks]
    trained = [getattr(weight, "_local_tensor", weight) for weight in model.parameters() if weight.requires_grad]
    for what, tensors in (("weights", trained), ("running statistics", buffers)):
        # A sum is one quick pass, and is not finite if any term is not.
        if tensors and not torch.stack([tensor.detach().sum().float() for tensor in tensors]).isfinite().all():
            return f"some {what} are not finite"
    return None


def diverged(step: int, sign: str, precision: str) -> KilnError:
    fix = "lower --lr with --fresh, or resume from the last good checkpoint with --precision fp32."
    if precision == "fp32":
        fix = "lower --lr or set --max-grad-norm, with --fresh; if it recurs, look for NaN in the data and the loss."
    return KilnError(f"training diverged: at step {step} {sign}.", fix)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def is_from_cuda(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_FROM_CUDA.search(str(error))) and not is_out_of_memory(error)


def needs_plain_layout(error: Exception) -> bool:
    return "view size is not compatible" in str(error)


def needs_two_samples(error: Exception) -> bool:
    return "more than 1 value per channel" in str(error)


@contextmanager
def explained(current_micro_batch_size: Callable[[], int], machine: Machine) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        micro_batch_size = current_micro_batch_size()
        smaller = (
            f"add --micro-batch-size {micro_batch_size // 2}, which keeps the batch size by gradient accumulation."
        )
        use_less = smaller if micro_batch_size > 1 else "use a smaller --image-size, --max-length or model, or --lora."
        if is_out_of_memory(error):
            raise KilnError(f"memory ran out with a micro-batch size of {micro_batch_size}.", use_less) from None
        if _NO_ALGORITHM.search(str(error)):
            cause = f"cuDNN found no algorithm for micro-batches of {micro_batch_size}, probably for lack of memory."
            raise KilnError(cause, f"{use_less} Failing that, try --precision fp32.") from None
        if needs_two_samples(error):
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
