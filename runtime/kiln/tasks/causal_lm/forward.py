"""Teaches a language model's `forward` to score a micro-batch, within the one call that DDP and FSDP expect."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from kiln.tasks.causal_lm.attention import attention_arguments, ordinary_attention
from kiln.tasks.causal_lm.scoring import TokenScorer
from kiln.tasks.models.lora import REFERENCE
from kiln.tasks.models.probing import in_fp32
from kiln.tasks.task import Tensors

_COMPARED_TOKENS, _NEIGHBOR_TOKENS = 32, 8
_MOST_DIFFERENCE = 2e-3
"""In a token's loss. Rounding in fp32 is far less."""


def add_scoring(
    root: Any, *, chunked: bool, varlen: bool, longest: int, with_reference: bool, router_weight: float
) -> None:
    """`root(scored=batch)` then returns sums over each sequence's trained tokens. Other calls are unchanged.

    `root` is the model, or its PEFT wrapper. `longest` bounds the length of a sequence.
    """
    model = root.get_base_model() if hasattr(root, "get_base_model") else root
    config, ordinary, own_forward = model.config.get_text_config(), root.forward, model.forward
    root.token_scorer = scorer = TokenScorer(config)
    adapters = [module for module in root.modules() if hasattr(module, "_disable_adapters")]
    has_copy = REFERENCE in getattr(root, "peft_config", ())

    def score(batch: Tensors, *, with_router: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs: dict[str, Any] = {
            name: batch[name] for name in ("input_ids", "position_ids", "attention_mask") if name in batch
        }
        head, kind = model.get_output_embeddings(), batch["input_ids"].device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        if "position_ids" in batch:
            inputs |= attention_arguments(batch, config=config, longest=longest, dtype=dtype, varlen=varlen)
        if hasattr(config, "output_router_logits"):
            inputs["output_router_logits"] = with_router
        if chunked:
            outputs = decoder_of(model)(**inputs)
            hidden = outputs[0].flatten(0, 1).index_select(0, batch["places"])
            balance = _router_loss(model, outputs.router_logits, batch) if with_router else None
            return *scorer.score(head, hidden, batch["targets"], dtype), balance
        outputs = own_forward(**inputs)
        logits = outputs.logits.flatten(0, 1).index_select(0, batch["places"]).float()
        scores = logits.log_softmax(1).gather(1, batch["targets"][:, None])[:, 0]
        return scores, logits.argmax(1) == batch["targets"], getattr(outputs, "aux_loss", None)

    @wraps(ordinary)  # `generate` reads its signature
    def forward(*arguments: Any, scored: Tensors | None = None, **options: Any) -> Any:
        if scored is None:
            return ordinary(*arguments, **options)
        sums = {}
        if with_reference:
            with torch.no_grad(), _as_reference(adapters, has_copy=has_copy):
                sums["reference"] = _summed(score(scored)[0], scored)
        scores, are_best, balance = score(scored, with_router=bool(router_weight) and model.training)
        if isinstance(balance, Tensor):
            sums["router_loss"] = router_weight * balance
        return sums | {"log_probability": _summed(scores, scored), "correct": _summed(are_best.float(), scored)}

    root.forward = forward


def router_weight_of(config: Any) -> float:
    """The weight of a mixture of experts' load-balancing loss, or 0 if it has none."""
    return (getattr(config, "router_aux_loss_coef", None) or 0) * hasattr(config, "output_router_logits")


def router_loss_function(model: Any) -> Any:
    """The architecture's own."""
    return getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)


def _router_loss(model: Any, logits: tuple[Tensor, ...] | None, batch: Tensors) -> Tensor | None:
    if not logits:  # every layer is dense
        return None
    if (is_real := batch.get("attention_mask")) is None:  # a packed row is filled up with zeros
        is_real = batch["input_ids"].flip(1).cumsum(1).flip(1) > 0
    top_k = model.config.get_text_config().num_experts_per_tok
    return router_loss_function(model)(logits, logits[0].shape[-1], top_k, is_real.long())


def packs_correctly(model: Any, tokens: Tensor, device: str) -> bool:
    """Whether a sequence that is packed behind another has the losses that Transformers gives it alone."""
    config = model.config.get_text_config()
    alone = _past_the_window(config, tokens).to(device)
    parts, count = (alone[-_NEIGHBOR_TOKENS:], alone), min(_COMPARED_TOKENS, len(alone) - 1)
    positions = torch.cat([torch.arange(len(part), device=device) for part in parts])
    # As in training: a GPU masks the whole row, and a CPU attends within one sequence at a time.
    layout: dict[str, Any] = {"lengths": tuple(map(len, parts))} if device == "cpu" else {"bounds": None}
    inputs = {"input_ids": torch.cat(parts)[None], "position_ids": positions[None]}
    inputs |= attention_arguments(inputs | layout, config=config, longest=len(alone), dtype=torch.float32, varlen=False)
    with in_fp32(model, device):
        hidden = decoder_of(model)(**inputs)[0][0, -count - 1 : -1]
        packed, _ = TokenScorer(config).score(model.get_output_embeddings(), hidden, alone[-count:], torch.float32)
        with ordinary_attention(model):
            logits = model(input_ids=alone[None], logits_to_keep=count + 1).logits[0, -count - 1 : -1]
    own = logits.log_softmax(1).gather(1, alone[-count:, None])[:, 0]
    return not (packed - own).abs().max() > _MOST_DIFFERENCE


def ignores_padding_correctly(model: Any, tokens: Tensor, device: str) -> bool:
    """Whether a padded sequence has the hidden states that Transformers' own attention gives it."""
    ids = _past_the_window(model.config.get_text_config(), tokens).to(device)
    is_real = torch.arange(len(ids), device=device) < len(ids) - min(len(ids), _COMPARED_TOKENS) // 2
    inputs = {"input_ids": ids[None], "attention_mask": is_real.long()[None]}
    with in_fp32(model, device):
        ours = decoder_of(model)(**inputs)[0][0, is_real]
        with ordinary_attention(model):
            own = decoder_of(model)(**inputs)[0][0, is_real]
    return not (ours - own).abs().max() > _MOST_DIFFERENCE * own.abs().max()


def _past_the_window(config: Any, tokens: Tensor) -> Tensor:
    """Of the longest sample's tokens, enough to pass any window that they reach."""
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "index_topk")]
    return tokens[
        : max((each for each in windows if isinstance(each, int) and each < len(tokens)), default=0) + _COMPARED_TOKENS
    ]


def next_token_scores(model: Any, ids: Tensor) -> Tensor:
    """Transformers' own logits, less their mean, which has no effect on the probabilities."""
    with ordinary_attention(model):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.float()
    return logits - logits.nan_to_num(0, 0, 0).mean(2, keepdim=True)


def decoder_of(model: Any) -> Any:
    """All of it but the head. Of a model that also takes images, the text's part."""
    return getattr(model.base_model, "language_model", model.base_model)


def _summed(values: Tensor, batch: Tensors) -> Tensor:
    return values.new_zeros(len(batch["counts"]) + 1).index_add(0, batch["slots"], values)[:-1]


@contextmanager
def _as_reference(adapters: list[Any], *, has_copy: bool) -> Iterator[None]:
    """Switches the adapter off, or to its frozen copy. PEFT would also change `requires_grad`, which DDP has read."""
    name, value = ("_active_adapter", [REFERENCE]) if has_copy else ("_disable_adapters", True)
    before = [getattr(adapter, name) for adapter in adapters]
    for adapter in adapters:
        setattr(adapter, name, value)
    try:
        yield
    finally:
        for adapter, own in zip(adapters, before, strict=True):
            setattr(adapter, name, own)
