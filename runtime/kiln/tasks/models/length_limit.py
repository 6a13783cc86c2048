"""The maximum sequence length of a Transformers model."""

from typing import Any

import torch

_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_seq_length",
    "max_target_positions",
    "context_length",
    "n_positions",
    "model_max_length",
)
_NO_LIMIT = 10**9
"""A tokenizer with no limit says 1e30, and XLNet's config -1."""


def length_limit(config: Any, tokenizer: Any) -> int | None:
    """`config` has the padding id that training will use."""
    stated = [getattr(config.get_text_config(), name, None) for name in _NAMES]
    stated.insert(0, getattr(config, "max_encoder_position_embeddings", None))
    limits = [each for each in (*stated, tokenizer.model_max_length) if isinstance(each, int) and 0 < each < _NO_LIMIT]
    return min([*limits[:1], *_positions_after_padding(config)], default=None)


def _positions_after_padding(config: Any) -> list[int]:
    """RoBERTa-style models start their position IDs after the padding ID."""
    import transformers

    if config.model_type == "prophetnet":  # it looks one position ahead too
        return [config.max_position_embeddings - config.pad_token_id - 2]
    kind = type(config)
    is_decoder = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if is_decoder or kind not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return []
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    return [
        len(module.weight) - module.padding_idx - 1
        for name, module in model.named_modules()
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None
    ]
