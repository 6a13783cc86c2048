"""Teaches a language model's `forward` to score a micro-batch, within the one call that DDP and FSDP expect."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from kiln.tasks.causal_lm.attention import attention_arguments
from kiln.tasks.causal_lm.scoring import TokenScorer
from kiln.tasks.task import Tensors


def add_scoring(root: Any, *, chunked: bool, varlen: bool, longest: int, with_reference: bool) -> None:
    """`root(scored=batch)` then returns sums over each sequence's trained tokens. Other calls are unchanged.

    `root` is the model, or its PEFT wrapper. `longest` bounds the length of a sequence.
    """
    model = root.get_base_model() if hasattr(root, "get_base_model") else root
    config, ordinary, own_forward = model.config.get_text_config(), root.forward, model.forward
    root.token_scorer = scorer = TokenScorer(config)
    adapters = [module for module in root.modules() if hasattr(module, "_disable_adapters")]

    def score(batch: Tensors) -> tuple[Tensor, Tensor]:
        inputs: dict[str, Any] = {
            name: batch[name] for name in ("input_ids", "position_ids", "attention_mask") if name in batch
        }
        head, kind = model.get_output_embeddings(), batch["input_ids"].device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        if "position_ids" in batch:
            inputs |= attention_arguments(batch, config=config, longest=longest, dtype=dtype, varlen=varlen)
        if chunked:
            hidden = decoder_of(model)(**inputs)[0].flatten(0, 1).index_select(0, batch["places"])
            return scorer.score(head, hidden, batch["targets"], dtype)
        logits = own_forward(**inputs).logits.flatten(0, 1).index_select(0, batch["places"]).float()
        return logits.log_softmax(1).gather(1, batch["targets"][:, None])[:, 0], logits.argmax(1) == batch["targets"]

    @wraps(ordinary)  # `generate` reads its signature
    def forward(*arguments: Any, scored: Tensors | None = None, **options: Any) -> Any:
        if scored is None:
            return ordinary(*arguments, **options)
        sums = {}
        if with_reference:
            with torch.no_grad(), _switched_off(adapters):
                sums["reference"] = _summed(score(scored)[0], scored)
        scores, are_best = score(scored)
        return sums | {"log_probability": _summed(scores, scored), "correct": _summed(are_best.float(), scored)}

    root.forward = forward


def decoder_of(model: Any) -> Any:
    """All of it but the head. Of a model that also takes images, the text's part."""
    return getattr(model.base_model, "language_model", model.base_model)


def _summed(values: Tensor, batch: Tensors) -> Tensor:
    return values.new_zeros(len(batch["counts"]) + 1).index_add(0, batch["slots"], values)[:-1]


@contextmanager
def _switched_off(adapters: list[Any]) -> Iterator[None]:
    """PEFT's own switch also changes `requires_grad`, which DDP and FSDP have already read."""
    for adapter in adapters:
        adapter._disable_adapters = True
    try:
        yield
    finally:
        for adapter in adapters:
            adapter._disable_adapters = False
