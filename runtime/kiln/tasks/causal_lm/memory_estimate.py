"""Estimates from a model's config whether training fits in memory, before the weights are downloaded."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.causal_lm.model import CausalModel

_GPUS = {24: "an RTX 4090", 32: "an RTX 5090", 48: "an L40S", 80: "an A100 or H100", 96: "an RTX PRO 6000 or H20"}
_GPUS |= {141: "an H200", 180: "a B200"}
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
    hidden_size: int
    layers: int
    is_bf16: bool

    @classmethod
    def of(cls, config: Any) -> "ModelSize":
        import transformers

        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        head, text = model.get_output_embeddings(), config.get_text_config()
        linear = [module for module in model.modules() if isinstance(module, nn.Linear) and module is not head]
        parameters, layers = sum(weight.numel() for weight in model.parameters()), text.num_hidden_layers
        return cls(
            parameters=parameters,
            in_linear_layers=sum(layer.weight.numel() for layer in linear),
            adapter_per_rank=sum(layer.in_features + layer.out_features for layer in linear),
            largest_block=parameters // layers,
            hidden_size=text.hidden_size,
            layers=layers,
            is_bf16=config.dtype == torch.bfloat16,
        )


def least_bytes(size: ModelSize, settings: Settings, room: Room, tokens: int) -> int:
    """A lower bound for one rank: the weights, the optimizer, and one sample with gradient checkpointing."""
    width = 4 if room.precision == "fp32" else 2
    trained = (
        size.adapter_per_rank * settings.lora_rank * (not settings.lora_targets) if settings.lora else size.parameters
    )
    moments = {"adamw-8bit": 2, "adafactor": 0, "sgd": 4, "rmsprop": 4, "lion": 4}.get(settings.optimizer, 8)
    quantized = size.in_linear_layers if settings.quantize else 0
    frozen_width = 2 if size.is_bf16 and room.precision == "bf16" else 4
    frozen = (quantized * _NF4_BYTES + (size.parameters - quantized) * frozen_width) * settings.lora
    held = frozen + trained * (8 + moments + 4 * bool(settings.ema))
    if settings.shard and room.ranks > 1:
        held = held / room.ranks + size.largest_block * width
    # Each layer's input, and what one layer keeps while it is computed again.
    return int(held + tokens * size.hidden_size * width * (size.layers + 20))


def require_room(model: CausalModel, settings: Settings, room: Room, tokens: int) -> None:
    """`tokens` are those of the longest sample."""
    try:
        size = ModelSize.of(model.config)
    except Exception:  # an unusual model; loading it will tell more
        return
    if (needed := least_bytes(size, settings, room, tokens)) <= room.bytes:
        return
    where = "this GPU has" if room.is_gpu else "this machine's RAM has"
    cause = (
        f"training {model.name} ({size.parameters / 1e9:.1f} billion parameters) on samples of up to {tokens:,} tokens "
        f"needs at least {needed / 2**30:.1f} GiB, and {where} {room.bytes / 2**30:.1f} GiB."
    )
    raise InputError(cause, "; or ".join(_what_would_fit(size, settings, room, tokens)) + ".")


def _what_would_fit(size: ModelSize, settings: Settings, room: Room, tokens: int) -> Iterator[str]:
    with_lora, lora = replace(settings, lora=True), "" if settings.lora else "--lora "
    sharded = replace(settings, shard=True, quantize=None)
    options = {
        "--optimizer adamw-8bit": replace(settings, optimizer=settings.optimizer if settings.shard else "adamw-8bit"),
        "--lora": with_lora,
        "--fsdp": sharded,
        f"{lora}--fsdp": replace(sharded, lora=True),
        "--quantize nf4": replace(with_lora, quantize="nf4", shard=False),
    }
    needs = {flags: least_bytes(size, changed, room, tokens) for flags, changed in options.items()}
    if room.ranks == 1 or settings.quantize:
        needs = {flags: needed for flags, needed in needs.items() if "--fsdp" not in flags}
    fitting = [flags for flags, needed in needs.items() if needed <= _USABLE * room.bytes]
    yield from (f"add {flags} (about {needs[flags] / 2**30:.0f} GiB)" for flags in fitting)
    for flags, changed in (("", settings), ("--quantize nf4 ", options["--quantize nf4"]))[: 1 if fitting else 2]:
        lengths = (2**power for power in range(tokens.bit_length(), 0, -1) if _SHORTEST <= 2**power < tokens)
        if length := next((n for n in lengths if least_bytes(size, changed, room, n) <= _USABLE * room.bytes), None):
            yield f"add {flags}--max-length {length}"
            break
    on_gpu = Room(0, 1, True, "bf16")
    for flags, changed in (("", settings), (" and --quantize nf4", options["--quantize nf4"])):
        needed = least_bytes(size, changed, on_gpu, tokens) / _USABLE
        if gigabytes := next((each for each in _GPUS if needed <= each * 2**30), None):
            yield f"use a GPU with {gigabytes} GB, such as {_GPUS[gigabytes]}{flags}"
            return
    count = -(-least_bytes(size, replace(sharded, lora=True), on_gpu, tokens) // int(_USABLE * 80 * 2**30)) + 1
    yield f"use {lora}--fsdp on {count} GPUs with 80 GB each"
