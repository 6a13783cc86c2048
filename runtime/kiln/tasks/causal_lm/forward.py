"""A language model's `forward` for a micro-batch: fused layers, and log-probabilities computed in chunks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kiln.tasks.causal_lm.attention import attention_arguments, ordinary_attention
from kiln.tasks.models.layers import in_fp32
from kiln.tasks.models.lora import REFERENCE
from kiln.tasks.task import Tensors

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}
_FEWEST_TOKENS = 64

_COMPARED_TOKENS, _NEIGHBOR_TOKENS = 32, 8
_MOST_DIFFERENCE = 2e-3
"""In a token's loss. Rounding in fp32 is far less."""


def chunk_size(vocab_size: int, device_type: str) -> int:
    return max(_FEWEST_TOKENS, 2 ** (_LOGITS_AT_ONCE[device_type] // vocab_size).bit_length() // 2)


class TokenScorer(nn.Module):
    """A module, so that `torch.compile` can treat it like a block."""

    compiles_alone = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._vocab_size = getattr(config, "vocab_size", None) or 2**16
        self._cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def score(self, head: nn.Module, hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and in evaluation whether it is the likeliest token."""
        size = chunk_size(self._vocab_size, hidden.device.type)
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        is_frozen = type(head) is nn.Linear and not any(weight.requires_grad for weight in head.parameters())
        if not torch.is_grad_enabled() or not is_frozen:
            # The backward pass computes each chunk's logits again.
            run = partial(checkpoint, self, use_reentrant=False) if torch.is_grad_enabled() else self
            scores, are_best = zip(*(run(head, *chunk) for chunk in chunks), strict=True)
            return torch.cat(scores), torch.cat(are_best)
        weight = head.get_parameter("weight").to(dtype)
        with torch.no_grad():
            scores, gradients = zip(*(self(head, part.detach(), own, weight) for part, own in chunks), strict=True)
        # This adds zero, and hands the gradients that are already known to the backward pass.
        attached = torch.cat(scores) + ((hidden - hidden.detach()).float() * torch.cat(gradients)).sum(1)
        return attached, torch.zeros_like(targets, dtype=torch.bool)

    def forward(
        self, head: Any, hidden: Tensor, targets: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One chunk. Given the frozen head's `weight`, the second result is each score's gradient by its `hidden`."""
        logits = self.transformed(head(hidden) if weight is None else nn.functional.linear(hidden, weight, head.bias))
        log_probabilities = logits.log_softmax(1)
        scores = log_probabilities.gather(1, targets[:, None])[:, 0]
        if weight is None:
            return scores, logits.argmax(1) == targets
        slopes = log_probabilities.exp_().scatter_(1, targets[:, None], scores.expm1()[:, None])
        if self._cap:
            slopes *= 1 - (logits / self._cap).square()
        return scores, (slopes.to(weight.dtype) @ weight).float() * -self._scale

    def transformed(self, logits: Tensor) -> Tensor:
        """As the model does after its head."""
        logits = logits.float() if self._scale == 1 else logits.float() * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


class _Lora:
    """Scales and adds the update within the last matrix product."""

    def forward(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not self.is_adapted() or arguments or options:
            return super().forward(x, *arguments, **options)  # type: ignore[misc]
        return self.with_update(x, self.lora_A["default"](self.lora_dropout["default"](x)))

    def is_adapted(self: Any) -> bool:
        return not self._disable_adapters and not self.merged_adapters and self.active_adapters == ["default"]

    def with_update(self: Any, x: Tensor, low_rank: Tensor) -> Tensor:
        result, up = self.base_layer(x.flatten(0, -2)), self.lora_B["default"].weight.T
        # A quantized layer's result is a view that must not be changed.
        add = result.addmm_ if type(self.base_layer) is nn.Linear else result.addmm
        result = add(low_rank.flatten(0, -2).to(result.dtype), up.to(result.dtype), alpha=self.scaling["default"])
        return result.view(*x.shape[:-1], -1)


class _GatedMlp:
    """With a frozen `down_proj`, recomputes the activation in the backward pass. That halves what the MLP saves."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or not self.down_proj.is_adapted():
            return super().forward(x)  # type: ignore[misc]
        projected = self.gate_proj(x), self.up_proj(x)
        hidden, low_rank = checkpoint(self.gated, *projected, use_reentrant=False, preserve_rng_state=False)
        return self.down_proj.with_update(hidden, low_rank)

    def gated(self: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.act_fn(gate) * up
        return hidden, self.down_proj.lora_A["default"](hidden)


class _RmsNorm:
    """One kernel, which saves no fp32 copy of its input."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if x.dtype not in (self.weight.dtype, torch.float32):  # FSDP gathers the weight in half precision
            return super().forward(x)  # type: ignore[misc]
        with torch.autocast(x.device.type, enabled=False):
            return nn.functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.variance_epsilon)


def fuse_layers(model: nn.Module, *, on_gpu: bool) -> None:
    """The model must be in fp32, or run under autocast."""
    for module in reversed(list(model.modules())):  # a layer's parts before itself
        kind: Any = type(module)
        down = getattr(module, "down_proj", None)
        if kind.__module__.startswith("peft.") and kind.__name__ in ("Linear", "Linear4bit") and _is_plain_lora(module):
            module.__class__ = _fused(kind, _Lora)
        elif on_gpu and isinstance(down, _Lora) and _has_no_dropout(down) and is_gated_mlp(kind):
            module.__class__ = _fused(kind, _GatedMlp)
        elif on_gpu and hasattr(module, "variance_epsilon") and is_rms_norm(kind):
            module.__class__ = _fused(kind, _RmsNorm)


@cache
def _fused(kind: type, forward: type) -> type:
    return type(kind.__name__, (forward, kind), {})


def _is_plain_lora(layer: Any) -> bool:
    """An adapter from elsewhere may be a variant, such as DoRA."""
    return not getattr(layer, "lora_variant", None) and layer.lora_B["default"].bias is None


def _has_no_dropout(layer: Any) -> bool:
    return not getattr(layer.lora_dropout["default"], "p", 0)


@cache
def is_gated_mlp(kind: type) -> bool:
    parts = SimpleNamespace(gate_proj=torch.sin, up_proj=torch.cos, act_fn=torch.exp, down_proj=torch.neg)
    return _computes(kind, parts, lambda x: -(x.sin().exp() * x.cos()))


@cache
def is_rms_norm(kind: type) -> bool:
    parts = SimpleNamespace(weight=torch.linspace(2, 3, 8), variance_epsilon=100.0)
    is_fused = hasattr(torch.ops.aten, "_fused_rms_norm_backward")  # from torch 2.9
    return is_fused and _computes(kind, parts, lambda x: nn.functional.rms_norm(x, (8,), parts.weight, 100.0))


def _computes(kind: Any, parts: SimpleNamespace, wanted: Callable[[Tensor], Tensor]) -> bool:
    """Whether this class's `forward` is the formula, and needs nothing but these parts."""
    x = torch.linspace(-20, 30, 16).view(1, 2, 8)
    try:
        return torch.allclose(kind.forward(parts, x), wanted(x), atol=1e-6)
    except Exception:  # another architecture's layer can raise anything
        return False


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
    return (getattr(config, "router_aux_loss_coef", None) or 0) if hasattr(config, "output_router_logits") else 0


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
