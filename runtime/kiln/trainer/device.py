"""Applies the plan to torch. The rest of the engine runs the same code on every device."""

import resource
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.loading.batch import Batch
from kiln.data.loading.loader import Loader
from kiln.data.loading.seeds import seed_globals
from kiln.plan import Plan, Variant
from kiln.system.environment import wants_hub_kernels
from kiln.tasks.text.attention import avoid_cudnn_attention
from kiln.trainer.host_memory import keep_freed_memory

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(target: torch.device, variant: Variant) -> AbstractContextManager[Any]:
    dtype = _DTYPES.get(variant.precision)
    return torch.autocast(target.type, dtype, enabled=dtype is not None)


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
        copy = scalar.to("cpu", non_blocking=True)
        copied = self._backend.Event()
        copied.record()
        return AsyncScalar(copy, copied)

    def synchronize(self) -> None:
        self._backend.synchronize()

    def fork_rng(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[] if self.target.type == "cpu" else [self.target])

    def release_cache(self) -> None:
        if self.target.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.target)


def _used_on_this_stream(tensor: Tensor) -> Tensor:
    tensor.record_stream(torch.cuda.current_stream())
    return tensor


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
