"""Skips Transformers' attention mask construction, which synchronizes with the GPU to read the padding."""

from typing import Any

from kiln.tasks.text.first_token import ENCODERS

_DECODERS = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
"""Their attention is purely causal, apart from a sliding window, so no token attends to right padding."""
_NAME = "kiln_no_mask"


def is_well_known(model: Any) -> bool:
    return model.config.model_type in (*ENCODERS, *_DECODERS)


def takes_ready_masks(model: Any) -> bool:
    """Whether it is an encoder that uses a 4-D mask as it is."""
    return model.config.model_type in ENCODERS and _has_sdpa(model)


def skip_mask_building(model: Any, max_length: int, *, has_padding: bool) -> None:
    """Only where the model is known to need no mask. During CUDA graph capture it would build one anyway."""
    import transformers

    config = model.config
    sees_all = (getattr(config, "sliding_window", None) or max_length) >= max_length
    needs_none = (config.model_type in ENCODERS and not has_padding) or (config.model_type in _DECODERS and sees_all)
    if needs_none and _has_sdpa(model):
        # An implementation that has no mask function is given no mask.
        transformers.AttentionInterface.register(_NAME, transformers.AttentionInterface()["sdpa"])
        config._attn_implementation = _NAME


def _has_sdpa(model: Any) -> bool:
    import transformers

    return model.config._attn_implementation == "sdpa" and not transformers.__version__.startswith("4.")
