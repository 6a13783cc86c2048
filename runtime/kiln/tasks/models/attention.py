"""Attention for padded batches that does not synchronize, and an encoder's last layer for the first token alone."""

from typing import Any

import torch
from torch import Tensor, nn

_BEFORE_FEED_FORWARD = {
    "distilbert": lambda body: body.transformer.layer[-1].sa_layer_norm,
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "electra"), lambda body: body.encoder.layer[-1].attention.output.LayerNorm
    ),
}
ENCODERS = tuple(_BEFORE_FEED_FORWARD)

_DECODERS = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
"""Their attention is purely causal, apart from a sliding window, so no token attends to right padding."""
_NAME = "kiln_no_mask"
_LARGEST_FLASH_HEAD = 256


def compute_first_token_only(model: Any) -> None:
    """The logits and the gradients stay the same. Other architectures are left alone."""
    find = _BEFORE_FEED_FORWARD.get(model.config.model_type)
    if find and not getattr(model.config, "chunk_size_feed_forward", 0):
        find(model.base_model).register_forward_hook(_first_token)


def _first_token(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output[:, :1]


def avoid_cudnn_attention() -> None:
    """From torch 2.11 it is the first choice on Hopper, though it builds a plan for each shape.

    Its gradients can also be NaN where the other kernels' are not: https://github.com/pytorch/pytorch/issues/196678
    """
    getattr(torch.backends.cuda, "enable_cudnn_sdp", lambda enabled: None)(False)


def is_well_known(model: Any) -> bool:
    return model.config.model_type in (*ENCODERS, *_DECODERS)


def takes_ready_masks(model: Any) -> bool:
    """Whether it is an encoder that uses a 4-D mask as it is."""
    return model.config.model_type in ENCODERS and has_sdpa(model)


def skip_mask_building(model: Any, max_length: int, *, has_padding: bool) -> None:
    """Only where the model is known to need no mask. During CUDA graph capture it would build one anyway."""
    import transformers

    config = model.config
    sees_all = (getattr(config, "sliding_window", None) or max_length) >= max_length
    needs_none = (config.model_type in ENCODERS and not has_padding) or (config.model_type in _DECODERS and sees_all)
    if needs_none and has_sdpa(model):
        # An implementation that has no mask function is given no mask.
        transformers.AttentionInterface.register(_NAME, sdpa)
        config._attn_implementation = _NAME


def sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
    """Transformers' own, which with no mask leaves grouped keys as they are.

    Only FlashAttention takes those. Without it, torch would fall back to the math kernel and its full scores.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    groups = query.shape[1] // key.shape[1]
    is_left_grouped = groups > 1 and attention_mask is None and key.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    if is_left_grouped and query.is_cuda and (value.dtype == torch.float32 or not _has_flash(query.device)):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def has_sdpa(model: Any) -> bool:
    import transformers

    return model.config._attn_implementation == "sdpa" and not transformers.__version__.startswith("4.")
