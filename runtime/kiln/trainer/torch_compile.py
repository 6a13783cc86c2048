"""torch.compile for a training step, block by block where it can, and its cache in the run folder."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from kiln.errors import print_stderr
from kiln.system.environment import can_run_code
from kiln.tasks import Task
from kiln.tasks.models.layers import first_line
from kiln.tasks.task import blocks_of, with_protected_buffers

_MAX_RECOMPILATIONS = 64
"""Blocks of one class share one limit, and differ in their sizes."""

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class CompiledParts:
    """What a training step calls. The model itself stays eager, for validation and saving."""

    def __init__(self, task: Task, model: nn.Module, wrapped: nn.Module, *, mode: str | None, ragged: bool) -> None:
        """`wrapped` is the model in its DDP wrapper, if any. With no `mode`, nothing is compiled."""
        self.model, self.loss = wrapped, task.loss
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        if mode is None:
            return
        parts = parts_to_compile(model, mode, ragged=ragged)
        if task.compile_loss:
            self.loss = torch.compile(task.loss, **compile_options(mode, ragged=ragged))
        if model in parts:
            self.model = cast(nn.Module, torch.compile(wrapped, **parts[model]))
            return
        self._forwards = {part: torch.compile(part.forward, **options) for part, options in parts.items()}
        for part, forward in self._forwards.items():
            if next(part.buffers(), None) is not None:  # Transformers' checkpointing runs the compiled code again
                self._forwards[part] = with_protected_buffers(part, forward)
        if hasattr(model, "unshard"):
            self._fall_back_to_eager()

    def _fall_back_to_eager(self) -> None:
        """No trial has compiled a model that FSDP has sharded, and the compiler's failure must not end the run."""
        compile_backward_early()
        failures: list[str] = []

        def forward(compiled: Callable[..., Any], eager: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
            if not failures:
                try:
                    return compiled(*arguments, **options)
                except torch._dynamo.exc.TorchDynamoException as error:
                    failures.append(first_line(getattr(error, "inner_exception", error)))
                    print_stderr(f"warning: compiling failed, so the model runs in eager mode: {failures[0]}")
            return eager(*arguments, **options)

        self._forwards = {part: partial(forward, compiled, part.forward) for part, compiled in self._forwards.items()}

    def installed(self) -> AbstractContextManager[None]:
        """Around the backward pass too, in which gradient checkpointing calls the blocks again."""
        return forwards_replaced(self._forwards)


@contextmanager
def forwards_replaced(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {block: vars(block)["forward"] for block in forwards if "forward" in vars(block)}
    for block, forward in forwards.items():
        vars(block)["forward"] = forward
    try:
        yield
    finally:
        for block in forwards:
            del vars(block)["forward"]
        for block, forward in own.items():
            vars(block)["forward"] = forward


def parts_to_compile(model: nn.Module, mode: str, *, ragged: bool = False) -> dict[nn.Module, dict[str, Any]]:
    """Its repeated blocks, or else the model itself, each with its options. Also sets the compiler up for them."""
    _skip_vector_probes()
    # Transformers' attention sets and resets a variable, for which a checkpointed block would not be compiled.
    if hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    options = compile_options(mode, ragged=ragged)
    if not (blocks := repeated_blocks(model)):
        return {model: options}
    torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, _MAX_RECOMPILATIONS)
    if not ragged and len(set(map(_kind_of, blocks))) > 1:
        options["dynamic"] = False  # or the second size would be taken for a shape that varies
    alone = [part for part in model.modules() if getattr(part, "compiles_alone", False)]
    return dict.fromkeys(blocks, options) | dict.fromkeys(alone, compile_options(mode))


def compile_in_place(model: nn.Module, mode: str) -> None:
    """The weights keep their names, and a copy or a pickle of the model is not compiled."""
    for part, options in parts_to_compile(model, mode).items():
        # As Module.compile does, except that it skips torch's own classes, such as Sequential.
        part._compiled_call_impl = torch.compile(partial(part._call_impl), **options)


def compile_backward_early() -> None:
    """With the forward pass, where a failure can still fall back to eager mode."""
    from torch._functorch import config

    if hasattr(config, "force_non_lazy_backward_lowering"):
        config.force_non_lazy_backward_lowering = True


def compile_options(mode: str, *, ragged: bool = False) -> dict[str, Any]:
    # Inductor's own CUDA graphs cannot be captured within the step's.
    return {"dynamic": ragged or None, "mode": "max-autotune-no-cudagraphs" if mode == "max-autotune" else None}


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Empty unless that at least halves the compiler's work, and the blocks are the bulk of the model."""
    if torch.__version__ < "2.5":  # it compiles each instance anew
        return []
    blocks = [block for block in blocks_of(model) if _layers_in(block) > 1]
    is_repeated = 2 * len(set(map(_kind_of, blocks))) <= len(blocks)
    if not is_repeated or 2 * sum(map(_layers_in, blocks)) < _layers_in(model):
        return []
    # One with a hook would need a compilation of its own.
    return [block for block in blocks if not any(layer._forward_hooks for layer in list(block.modules())[1:])]


def layers_to_compile(model: nn.Module) -> int:
    kinds = {_kind_of(block): block for block in repeated_blocks(model)}
    return sum(map(_layers_in, kinds.values())) or _layers_in(model)


def _skip_vector_probes() -> None:
    """Inductor spends seconds on asking the compiler for AVX2 and AVX-512, which any that can build its code has."""
    from torch._inductor import config

    if config.cpp.vec_isa_ok is None and platform.machine() == "x86_64":
        config.cpp.vec_isa_ok = True


def _kind_of(block: nn.Module) -> tuple[object, ...]:
    return type(block), *(weight.shape for weight in block.parameters())


def _layers_in(module: nn.Module) -> int:
    return sum(next(layer.parameters(recurse=False), None) is not None for layer in module.modules())


class CompileTime:
    """How long this workload first took to compile on this machine. Later compilations may hit a cache."""

    def __init__(self, cache: Path, conditions: dict[str, Any]) -> None:
        key = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()[:32]
        self._path = cache / f"compile-seconds-{key}"

    def read(self) -> float | None:
        with suppress(OSError, ValueError):
            return float(self._path.read_text())
        return None

    def record(self, seconds: float | None) -> None:
        if seconds and self.read() is None:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(f"{seconds:.1f}")


def keep_compiled_code_in(folder: Path) -> None:
    """Unless the user has set a cache folder. torch sets the variable too, to its own default."""
    name = Path(os.environ.get(_VARIABLE, "torchinductor_")).name
    if name.startswith(("torchinductor_", folder.name)) and can_run_code(folder):
        from torch._inductor.codecache import cache_dir

        os.environ[_VARIABLE] = str(folder.absolute())
        getattr(cache_dir, "cache_clear", lambda: None)()  # older versions remember it
