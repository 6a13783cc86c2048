"""An encoder's classifier reads only the first token, so the last feed-forward layer can skip the others."""

from typing import Any

from torch import Tensor, nn

_BEFORE_FEED_FORWARD = {
    "distilbert": lambda body: body.transformer.layer[-1].sa_layer_norm,
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "electra"), lambda body: body.encoder.layer[-1].attention.output.LayerNorm
    ),
}
ENCODERS = tuple(_BEFORE_FEED_FORWARD)


def compute_first_token_only(model: Any) -> None:
    """The logits and the gradients stay the same. Other architectures are left alone."""
    find = _BEFORE_FEED_FORWARD.get(model.config.model_type)
    if find and not getattr(model.config, "chunk_size_feed_forward", 0):
        find(model.base_model).register_forward_hook(_first_token)


def _first_token(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output[:, :1]
