"""Applies the plan to torch, and explains the device's failures. The rest of the trainer is the same on any device."""

import ctypes
import re
import resource
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.batch import Batch, seed_globals
from kiln.data.loader import Loader
from kiln.errors import InputError, KilnError
from kiln.plan import Plan, Variant
from kiln.system.checks.failures import explain_cuda_failure
from kiln.system.environment import wants_hub_kernels
from kiln.system.machine import Machine
from kiln.tasks.models.layers import avoid_cudnn_attention

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")
# What cuDNN says when no algorithm's workspace fits, and also when none suits the GPU.
_NO_ALGORITHM = re.compile(r"Unable to find a valid cuDNN algorithm|unable to find an engine")
_FROM_CUDA = re.compile(
    r"CUDA (\w+ )?error|CU[A-Z]+_STATUS_|cuDNN|Error \[CUDA\]|cudaGetDeviceCount|CUDA GPUs|NVIDIA driver"
    r"|GPU is lost|fallen off the bus"
)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step takes a page fault for each of its pages."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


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
def explaining_device_errors(current_micro_batch_size: Callable[[], int], machine: Machine) -> Iterator[None]:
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


def autocast(target: torch.device, variant: Variant) -> AbstractContextManager[Any]:
    dtype = _DTYPES.get(variant.precision)
    return torch.autocast(target.type, dtype, enabled=dtype is not None)


def to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _DTYPES.values() else tensor


def peak_memory_bytes() -> int:
    """Peak GPU memory if a GPU is in use, or else this process's peak RSS."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Device:
    def __init__(self, plan: Plan) -> None:
        """Also sets torch's process-wide switches."""
        self.plan = plan
        self.target = torch.device(plan.device.value)
        self._backend = getattr(torch, self.target.type)
        self._backend.set_device(self.target)
        torch.set_num_threads(plan.threads.value)
        if plan.deterministic.value != torch.are_deterministic_algorithms_enabled():  # setting it imports inductor
            torch.use_deterministic_algorithms(plan.deterministic.value)
        torch.backends.cudnn.benchmark = plan.cudnn_autotune.value
        # The old TF32 interface alone: every version has it, and mixing it with the new one breaks compile.
        torch.backends.cuda.matmul.allow_tf32 = plan.tf32.value
        torch.backends.cudnn.allow_tf32 = plan.tf32.value
        avoid_cudnn_attention()
        if plan.keep_memory.value:
            keep_freed_memory()
        self._copies = torch.cuda.Stream(self.target) if plan.pin_memory.value else None
        if plan.memory_fraction.value:
            torch.cuda.set_per_process_memory_fraction(plan.memory_fraction.value, self.target)

    def place(self, model: nn.Module, variant: Variant) -> nn.Module:
        model.to(self.target)
        for module in model.modules():
            # A model that was loaded before they were turned off would look for Hub kernels in train() and eval().
            if vars(module).get("_use_kernels") and not wants_hub_kernels():
                vars(module)["_use_kernels"] = False
        for weight in model.parameters():
            # Only bf16's autocast can mix bf16 with the rest. After a trial in fp32, going back loses nothing.
            if not weight.requires_grad and (weight.dtype == torch.bfloat16 or vars(weight).get("was_bf16")):
                weight.data = weight.data.to(torch.bfloat16 if variant.precision == "bf16" else torch.float32)
                vars(weight)["was_bf16"] = True
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = self.to_memory_format(tensor.data, variant)
        return model

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        if self.target.type == "cuda":
            torch.cuda.manual_seed(seed)

    def to_memory_format(self, tensor: Tensor, variant: Variant) -> Tensor:
        if tensor.ndim != 4:
            return tensor
        # Unlike contiguous(), to() also rewrites the ambiguous strides of 1 × 1 kernels.
        return tensor.to(memory_format=torch.channels_last if variant.channels_last else torch.contiguous_format)

    def autocast(self, variant: Variant) -> AbstractContextManager[Any]:
        return autocast(self.target, variant)

    def scaler(self, variant: Variant) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.target.type, enabled=variant.precision == "fp16")

    def loader(self) -> Loader:
        plan = self.plan
        piped = not plan.shared_memory.value
        return Loader(
            workers=plan.workers.value,
            prefetch=plan.prefetch.value,
            processes=plan.readers.value == "processes",
            piped=piped,
            stage=self.stage,
        )

    def stage(self, batch: Batch) -> Batch:
        """Called on the loader's thread."""
        if not self.plan.pin_memory.value:
            return batch
        self._backend.set_device(self.target)  # or a new thread would open a context on GPU 0
        if (new := batch.new_samples) and new.content is not None:
            batch = replace(batch, new_samples=replace(new, content=new.content.pin_memory()))
        return batch.map(Tensor.pin_memory)

    def upload(self, batch: Batch) -> Batch:
        """On a stream of its own, so that the copy overlaps the step before."""
        if batch.store:
            batch = batch.store.receive(batch)
        with torch.cuda.stream(self._copies) if self._copies else nullcontext():
            uploaded = batch.map(lambda tensor: tensor.to(self.target, non_blocking=True))
        if self._copies:
            torch.cuda.current_stream().wait_stream(self._copies)
            uploaded.map(_used_on_this_stream)
        return uploaded

    def download(self, scalar: Tensor) -> "AsyncScalar":
        return download(scalar)

    def synchronize(self) -> None:
        self._backend.synchronize()

    def release_cache(self) -> None:
        if self.target.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.target)


def _used_on_this_stream(tensor: Tensor) -> Tensor:
    tensor.record_stream(torch.cuda.current_stream())
    return tensor


def download(scalar: Tensor) -> "AsyncScalar":
    backend, copy = getattr(torch, scalar.device.type), scalar.to("cpu", non_blocking=True)
    copied = backend.Event()
    copied.record(backend.current_stream(scalar.device))
    return AsyncScalar(copy, copied)


class AsyncScalar:
    """A scalar that is being copied from the device without blocking."""

    def __init__(self, copy: Tensor, copied: Any) -> None:
        self._copy = copy
        self._copied = copied

    def is_ready(self) -> bool:
        return bool(self._copied.query())

    def wait(self) -> float:
        self._copied.synchronize()
        return self._copy.item()
