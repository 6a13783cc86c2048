"""Estimates from a model's config whether training fits in memory, before the weights are downloaded."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.specs import OPTIMIZERS
from kiln.tasks.causal_lm.attention import why_not_packable
from kiln.tasks.causal_lm.forward import chunk_size, is_gated_mlp, is_rms_norm
from kiln.tasks.causal_lm.model import CausalModel
from kiln.tasks.task import blocks_of

_GPUS = {  # by the GiB that CUDA sees
    23.5: "24 GB, such as an RTX 4090",
    31.3: "32 GB, such as an RTX 5090",
    44.4: "48 GB, such as an L40S",
    79.1: "80 GB, such as an A100 or H100",
    94.9: "96 GB, such as an RTX PRO 6000 or H20",
    139.8: "141 GB, such as an H200",
    178.3: "180 GB, such as a B200",
}
_OPTIMIZER_STATE = {"adamw-8bit": 2, "adafactor": 0, "sgd": 4, "rmsprop": 4, "lion": 4}
_OPTIMIZER_WORKSPACE = {"rmsprop": 4, "lion": 4}
"""Bytes for each trained weight. These two update all weights at once, with no fused kernel."""
_USABLE = 0.85
"""Advice leaves room for what the estimate omits."""
_NF4_BYTES = 0.52
_SHORTEST = 256


@dataclass(frozen=True)
class Room:
    """The memory of one rank."""

    bytes: int
    ranks: int
    is_gpu: bool
    precision: str


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    in_linear_layers: int
    """Those that --quantize shrinks."""
    adapter_per_rank: int
    largest_block: int
    outside_blocks: int
    """The embeddings and the head."""
    layers: int
    hidden_size: int
    mlp_size: int
    """For a token: of all the experts that it goes through."""
    query_size: int
    key_size: int
    norms_per_layer: int
    normalizes_heads: bool
    caps_logits: bool
    vocab_size: int
    is_bf16: bool
    is_packable: bool
    has_fusable_mlps: bool
    has_fusable_norms: bool

    @classmethod
    def of(cls, config: Any) -> "ModelSize":
        import transformers

        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        head, text = model.get_output_embeddings(), config.get_text_config()
        linear = [module for module in model.modules() if isinstance(module, nn.Linear) and module is not head]
        parameters, layers = sum(weight.numel() for weight in model.parameters()), text.num_hidden_layers
        blocks = [sum(weight.numel() for weight in block.parameters()) for block in blocks_of(model)]

        mlps: set[Any] = {type(module) for module in model.modules() if hasattr(module, "down_proj")}
        norms: set[Any] = {type(module) for module in model.modules() if hasattr(module, "variance_epsilon")}

        def stated(name: str, otherwise: int) -> int:
            return value if isinstance(value := getattr(text, name, None), int) and value else otherwise

        hidden, heads = text.hidden_size, stated("num_attention_heads", 1)
        head_size = stated("head_dim", hidden // heads)
        expert = stated("moe_intermediate_size", stated("intermediate_size", 4 * hidden))
        return cls(
            parameters=parameters,
            in_linear_layers=sum(layer.weight.numel() for layer in linear),
            adapter_per_rank=sum(layer.in_features + layer.out_features for layer in linear),
            largest_block=max(blocks, default=0),
            outside_blocks=max(0, parameters - sum(blocks)),
            layers=layers,
            hidden_size=hidden,
            mlp_size=expert * stated("num_experts_per_tok", 1) + stated("shared_expert_intermediate_size", 0),
            query_size=heads * head_size,
            key_size=stated("num_key_value_heads", heads) * head_size,
            norms_per_layer=max(2, sum(name.endswith("layernorm") for name, _ in model.named_modules()) // layers),
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            normalizes_heads=any(name.endswith("q_norm") for name, _ in model.named_modules()),
            vocab_size=head.weight.shape[0],
            is_bf16=config.dtype == torch.bfloat16,
            is_packable=not why_not_packable(config),
            has_fusable_mlps=bool(mlps) and all(map(is_gated_mlp, mlps)),
            has_fusable_norms=any(map(is_rms_norm, norms)),
        )


def peak_bytes(size: ModelSize, settings: Settings, room: Room, tokens: int, *, checkpointing: bool = True) -> int:
    """One rank's peak in an eager micro-batch of `tokens`. With gradient checkpointing, that is the least it needs."""
    state, trained = _state_bytes(size, settings, room), _trained(size, settings)
    activations = _activation_bytes(size, settings, room, tokens, checkpointing)
    workspace = trained * _OPTIMIZER_WORKSPACE.get(settings.optimizer, 0)
    if settings.fsdp and room.ranks > 1:
        step = _sharded_step_bytes(size, settings, room, activations, checkpointing)
        return int(state / room.ranks + max(step, workspace / room.ranks))
    buckets = 4 * trained if room.ranks > 1 else 0  # DDP's, beside the gradients until the last micro-batch
    return int(state + max(buckets + _autocast_bytes(size, settings, room, checkpointing) + activations, workspace))


def _sharded_step_bytes(size: ModelSize, settings: Settings, room: Room, activations: int, checkpointing: bool) -> int:
    """What FSDP holds unsharded, with the activations: in a block's backward pass, or at the embeddings'."""
    stored, head = _weight_width(size, settings, room), size.vocab_size * size.hidden_size
    gathered = _width(room) if room.is_gpu else stored
    cast_head = 2 * head if _width(room) < stored else 0
    casts = cast_head if room.is_gpu else _autocast_bytes(size, settings, room, checkpointing)
    # Its weights, the next block's, and its gradients; and the previous block's gradients, which are being reduced.
    blocks = size.largest_block * (3 * gathered + (0 if settings.lora else 4))
    in_blocks = stored * size.outside_blocks + casts + blocks + activations
    if settings.lora:
        return max(in_blocks, 2 * stored * size.outside_blocks + blocks)
    return max(in_blocks, 4 * (size.outside_blocks + 2 * head) + 4 * size.largest_block)


def _width(room: Room) -> int:
    return 4 if room.precision == "fp32" else 2


def _weight_width(size: ModelSize, settings: Settings, room: Room) -> int:
    """Of the base model's weights, and so of its residual stream."""
    return 2 if settings.lora and size.is_bf16 and room.precision == "bf16" else 4


def _trained(size: ModelSize, settings: Settings) -> int:
    return size.adapter_per_rank * settings.lora_rank if settings.lora else size.parameters


def _state_bytes(size: ModelSize, settings: Settings, room: Room) -> float:
    """The weights, their gradients and the optimizer's state."""
    moments = _OPTIMIZER_STATE.get(settings.optimizer, 8)
    held = _trained(size, settings) * (8 + moments + (4 if settings.ema else 0))
    if not settings.lora:
        return held
    quantized = size.in_linear_layers if settings.quantize else 0
    return held + quantized * _NF4_BYTES + (size.parameters - quantized) * _weight_width(size, settings, room)


def _autocast_bytes(size: ModelSize, settings: Settings, room: Room, checkpointing: bool) -> int:
    """The weights in half precision. Those that are trained are kept until the forward pass ends."""
    if _width(room) == 4:
        return 0
    casts = _trained(size, settings)
    if settings.lora and _weight_width(size, settings, room) == 4:
        in_blocks = size.largest_block if checkpointing or settings.quantize else size.in_linear_layers
        casts += in_blocks + size.vocab_size * size.hidden_size
    return 2 * casts


def _activation_bytes(size: ModelSize, settings: Settings, room: Room, tokens: int, checkpointing: bool) -> int:
    """What the layers save for the backward pass, and the temporaries of the loss or of one layer's gradients."""
    width, residual, hidden = _width(room), _weight_width(size, settings, room), size.hidden_size
    is_fused = room.is_gpu and size.is_packable
    fuses_norms = is_fused and size.has_fusable_norms
    norms = size.norms_per_layer * hidden * (residual if fuses_norms else 4 if settings.lora else 8)
    if size.normalizes_heads:
        each = width if fuses_norms and residual == width else 4 if settings.lora else 4 + width
        norms += (size.query_size + size.key_size) * each
    # Autocast makes each of five projections its own copy of an fp32 input.
    projected = hidden * width * (2 if residual == width else 5)
    has_varlen = is_fused and room.precision == "bf16"
    attention = 2 * (size.query_size + (size.key_size if has_varlen else size.query_size)) * width
    recomputes = is_fused and size.has_fusable_mlps and settings.lora and not settings.lora_dropout
    mlp = size.mlp_size * width * (2 if recomputes else 4)
    layer = norms + projected + attention + mlp

    saved = size.layers * (hidden * residual if checkpointing else layer) + 4 * hidden * residual
    in_backward = tokens * (layer * checkpointing + 4 * size.mlp_size * width)
    logits = min(tokens, chunk_size(size.vocab_size, "cuda" if room.is_gpu else "cpu")) * size.vocab_size
    in_loss = 10 * logits + 12 * tokens * hidden if settings.lora else 12 * logits + 4 * size.vocab_size * hidden
    in_loss += 6 * logits * size.caps_logits
    mask = 0 if has_varlen or not room.is_gpu else tokens**2 * width
    return tokens * saved + mask + max(in_backward, in_loss)


def require_room(model: CausalModel, settings: Settings, room: Room, tokens: int) -> ModelSize | None:
    """`tokens` are those of the longest sample. Returns the model's size, if its config tells it."""
    try:
        size = ModelSize.of(model.config)
    except Exception:  # an unusual model; loading it will tell more
        return None
    if (needed := peak_bytes(size, settings, room, tokens)) <= room.bytes:
        return size
    where = "this GPU has" if room.is_gpu else "this machine's RAM has"
    cause = (
        f"training {model.name} ({size.parameters / 1e9:.1f} billion parameters) on samples of up to {tokens:,} tokens "
        f"needs about {needed / 2**30:.1f} GiB, and {where} {room.bytes / 2**30:.1f} GiB."
    )
    raise InputError(cause, "; or ".join(_what_would_fit(size, settings, room, tokens)) + ".")


def _what_would_fit(size: ModelSize, settings: Settings, room: Room, tokens: int) -> Iterator[str]:
    with_lora, lora = replace(settings, lora=True), "" if settings.lora else "--lora "
    sharded, fsdp = replace(settings, fsdp=True, quantize=None), "--fsdp"
    if not OPTIMIZERS[settings.optimizer].takes_sharded_weights:
        sharded, fsdp = replace(sharded, optimizer="adamw"), "--fsdp --optimizer adamw"
    options = {
        "--optimizer adamw-8bit": replace(settings, optimizer=settings.optimizer if settings.fsdp else "adamw-8bit"),
        "--lora": with_lora,
        fsdp: sharded,
        f"{lora}{fsdp}": replace(sharded, lora=True),
        "--quantize nf4": replace(with_lora, quantize="nf4", fsdp=False),
    }
    needs = {flags: peak_bytes(size, changed, room, tokens) for flags, changed in options.items()}
    if room.ranks == 1 or settings.quantize:
        needs = {flags: needed for flags, needed in needs.items() if "--fsdp" not in flags}
    fitting = [flags for flags, needed in needs.items() if needed <= _USABLE * room.bytes]
    yield from (f"add {flags} (about {needs[flags] / 2**30:.0f} GiB)" for flags in fitting)
    for flags, changed in (("", settings), ("--quantize nf4 ", options["--quantize nf4"]))[: 1 if fitting else 2]:
        lengths = (2**power for power in range(tokens.bit_length(), 0, -1) if _SHORTEST <= 2**power < tokens)
        if length := next((n for n in lengths if peak_bytes(size, changed, room, n) <= _USABLE * room.bytes), None):
            yield f"add {flags}--max-length {length}"
            break
    on_gpu = Room(0, 1, True, "bf16")
    for flags, changed in (("", settings), (" and --quantize nf4", options["--quantize nf4"])):
        needed = peak_bytes(size, changed, on_gpu, tokens) / _USABLE
        if gibibytes := next((each for each in _GPUS if needed <= each * 2**30), None):
            yield f"use a GPU with {_GPUS[gibibytes]}{flags}"
            return
    for flags, changed in (("", sharded), (lora, replace(sharded, lora=True))):
        rooms = (Room(int(_USABLE * 79.1 * 2**30), 2**power, True, "bf16") for power in range(1, 7))
        if enough := next((each for each in rooms if peak_bytes(size, changed, each, tokens) <= each.bytes), None):
            yield f"use {flags}{fsdp} on {enough.ranks} GPUs with 80 GB each"
            return
    yield "use a smaller model or --max-length"
