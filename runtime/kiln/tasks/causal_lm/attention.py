"""Attention that stays within each of the sequences that are packed into one row."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from kiln.tasks.models.layers import has_sdpa, sdpa

PACKABLE = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma3_text", "glm", "glm4"),
    *("glm4_moe", "deepseek_v3", "phi3", "olmo2", "granite", "cohere", "smollm3", "starcoder2", "gpt2", "gpt_neox"),
)
"""Model types whose tokens meet only in softmax attention. A test compares each one, packed and unpacked."""
_NAME, _RIGHT_PADDED = "kiln_packed", "kiln_right_padded"
_HALF = (torch.float16, torch.bfloat16)


def why_not_packable(config: Any) -> str | None:
    import transformers

    text = config.get_text_config()
    if transformers.__version__.startswith("4."):
        return "packing needs Transformers 5"
    is_known = config.model_type in PACKABLE or (config.model_type == "gemma3" and text.model_type in PACKABLE)
    if not is_known or getattr(text, "attn_logit_softcapping", None):
        return f"a {config.model_type} model is not known to keep packed sequences apart"
    return None


def use_packed_attention(model: Any) -> None:
    import transformers

    # An implementation that has no mask function is given no mask, whose construction would wait for the GPU.
    transformers.AttentionInterface.register(_NAME, _attention)
    model.config.get_text_config()._attn_implementation = _NAME
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *inputs: None  # so would this check


def ignore_right_padding(model: Any) -> None:
    """No token attends to padding that follows it. Transformers would look for it in the mask, and wait for the GPU."""
    import transformers

    if has_sdpa(model) and model._supports_attention_backend and model.config is model.config.get_text_config():
        mask_of = transformers.AttentionMaskInterface()["sdpa"]
        transformers.AttentionInterface.register(_RIGHT_PADDED, sdpa)
        transformers.AttentionMaskInterface.register(
            _RIGHT_PADDED, lambda **given: mask_of(**given | {"attention_mask": None})
        )
        model.config._attn_implementation = _RIGHT_PADDED


@contextmanager
def ordinary_attention(model: Any) -> Iterator[None]:
    """For generating."""
    config = model.config.get_text_config()
    before = config._attn_implementation
    config._attn_implementation = "sdpa" if before in (_NAME, _RIGHT_PADDED) else before
    try:
        yield
    finally:
        config._attn_implementation = before


def attention_arguments(
    batch: dict[str, Any], *, config: Any, longest: int, dtype: torch.dtype, varlen: bool
) -> dict[str, Any]:
    """What the model passes on to each layer's attention. `dtype` is the one that attention computes in."""
    if "lengths" in batch:
        return {"packed_lengths": batch["lengths"]}
    bounds, positions = batch["bounds"], batch["position_ids"][0]
    if varlen and dtype in _HALF:
        return {"packed_bounds": bounds, "packed_longest": longest, "packed_dtype": dtype}
    windows = {None, getattr(config, "sliding_window", None)}
    return {"packed_masks": {window: _mask(positions, window, dtype, longest) for window in windows}}


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """The inputs are 1 × heads × tokens × size, and the output 1 × tokens × heads × size."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        options: dict[str, Any] = {"dropout": dropout, "scaling": scaling, "is_causal": mask is None}
        return sdpa(module, query, key, value, mask, **options)[0]

    if "packed_masks" in given:
        if len(mask := given["packed_masks"][sliding_window]) == 1:
            return attend(query, key, value, mask), None
        blocks = [_in_blocks(each, len(mask), mask.shape[2]) for each in (query, key, value)]
        key, value = (torch.cat([each.roll(1, 0), each], 2) for each in blocks[1:])
        return attend(blocks[0], key, value, mask).flatten(0, 1)[None, : query.shape[2]], None
    if "packed_bounds" in given:
        query, key, value = (each.to(given["packed_dtype"]) for each in (query, key, value))
        return _varlen(
            query, key, value, given["packed_bounds"], given["packed_longest"], scaling, sliding_window
        ), None
    lengths, parts = given["packed_lengths"], []
    for length, *own in zip(lengths, *(each.split(lengths, 2) for each in (query, key, value)), strict=True):
        is_windowed = sliding_window and length > sliding_window
        mask = _mask(torch.arange(length, device=query.device), sliding_window, query.dtype) if is_windowed else None
        parts.append(attend(own[0], own[1], own[2], mask))
    return torch.cat(parts, 1) if parts[1:] else parts[0], None


def _mask(positions: Tensor, window: int | None, dtype: torch.dtype, longest: int | None = None) -> Tensor:
    """A token sees as far back as its position says, which is to the start of its sequence.

    A long row is cut into blocks of the `longest` sequence. Each sees itself and the one before, so the cost is linear.
    """
    size = -(-(longest or len(positions)) // 8) * 8
    size, before = (size, size) if len(positions) > 2 * size else (len(positions), 0)
    positions = pad(positions.clamp(max=window - 1) if window else positions, (0, -len(positions) % size))
    places = torch.arange(size + before, device=positions.device)
    own = places[before:, None]
    sees = (places <= own) & (places >= own - positions.view(-1, size, 1))
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf)[:, None]


def _in_blocks(tensor: Tensor, count: int, size: int) -> Tensor:
    return pad(tensor[0], (0, 0, 0, count * size - tensor.shape[2])).unflatten(1, (count, size)).transpose(0, 1)


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None, window: int | None
) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
    return torch.ops.kiln.varlen_attention(query, key, value, bounds, longest, scale, (window or 0) - 1)[0][None]


@cache
def _define_varlen_attention() -> None:
    """FlashAttention for packed sequences, as an operator that torch.compile leaves alone.

    torch's `varlen_attn` calls the same kernel, but lacks a scale and a window before 2.11, takes no grouped keys in
    2.11, and later prefers cuDNN on Hopper, which is not deterministic.
    """

    @torch.library.custom_op("kiln::varlen_attention", mutates_args=())
    def forward(
        query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, left: int
    ) -> tuple[Tensor, Tensor]:
        options = {"scale": scale, "window_size_left": left, "window_size_right": 0}
        layout = bounds, bounds, longest, longest
        return torch.ops.aten._flash_attention_forward(query, key, value, *layout, 0.0, True, False, **options)[:2]

    @torch.library.custom_op("kiln::varlen_attention_backward", mutates_args=())
    def backward(
        gradient: Tensor, saved: list[Tensor], bounds: Tensor, longest: int, scale: float, left: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        options = {"scale": scale, "window_size_left": left, "window_size_right": 0}
        layout, no_seed = (bounds, bounds, longest, longest), bounds.new_empty(2, dtype=torch.uint64)
        return torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), *saved, *layout, 0.0, True, no_seed, no_seed, **options
        )

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:3], *output, inputs[3])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.options = inputs[4:]

    def gradients(ctx: Any, gradient: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        *saved, bounds = ctx.saved_tensors
        return *backward(gradient, saved, bounds, *ctx.options), None, None, None, None

    forward.register_autograd(gradients, setup_context=save)
    forward.register_fake(lambda query, *_: (torch.empty_like(query), _empty_log_sums(query)))
    backward.register_fake(lambda gradient, saved, *_: tuple(map(torch.empty_like, saved[:3])))


def _empty_log_sums(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def has_varlen(config: Any, device: str, precision: str) -> bool:
    """Whether torch's FlashAttention kernel for packed sequences serves this model on this device."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    drops = getattr(config, "attention_dropout", 0) or getattr(config, "attn_pdrop", 0)
    if not device.startswith("cuda") or not dtype or drops or hasattr(config, "v_head_dim"):
        return False
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return varlen_failure(device, dtype, size) is None


@cache
def varlen_failure(device: str, dtype: torch.dtype, head_size: int) -> str | None:
    """Compares the kernel's outputs and gradients with those of masked attention."""
    lengths, generator = [37, 5, 22], torch.Generator().manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    bounds = torch.tensor([0, *lengths, 0, 0]).cumsum(0).int().to(device)
    inputs = [torch.randn(1, heads, 64, head_size, generator=generator).to(device, dtype) for heads in (4, 2, 2)]
    inputs = [each.requires_grad_() for each in inputs]
    if torch.__version__ < "2.7":
        return "this torch has an older FlashAttention"
    _define_varlen_attention()
    try:
        for window in (None, 8):
            with torch.enable_grad():
                key, value = (each.float().repeat_interleave(2, 1) for each in inputs[1:])
                mask = _mask(positions, window, torch.float32)
                masked = scaled_dot_product_attention(inputs[0].float(), key, value, mask, scale=0.1).transpose(1, 2)
                both = _varlen(inputs[0], inputs[1], inputs[2], bounds, 64, 0.1, window), masked
                own, wanted = ([each, *torch.autograd.grad(each.float().square().sum(), inputs)] for each in both)
            if not all((a - b).float().norm() <= 0.03 * b.float().norm() for a, b in zip(own, wanted, strict=True)):
                return "it differs from masked attention"
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return None
