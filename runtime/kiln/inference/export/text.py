"""The export target for a text classifier or a language model."""

import base64
import json
import random
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from kiln.errors import InputError
from kiln.inference.export.target import ExportTarget, Inputs
from kiln.inference.loading import load_text_model
from kiln.inference.published import quantization_of
from kiln.inference.trained_run import TrainedRun
from kiln.tasks.models.token_types import takes_token_types

_LONGEST_TRIAL = 48
_INPUTS = ("input_ids", "attention_mask")


def text_target(run: TrainedRun) -> ExportTarget:
    if quantization_of(run):
        fix = "run its train command again without --no-merge, and with --fresh."
        raise InputError(f"{run.name} is an adapter on 4-bit weights, which ONNX cannot hold.", fix)
    model, tokenizer = load_text_model(run)
    model.config.use_cache = False
    _make_masks_traceable()
    max_length = run.description["max_length"]
    longest = min(max_length, _LONGEST_TRIAL)
    preprocessing = {
        "max_length": max_length,
        "padding_side": tokenizer.padding_side,
        "pad_token_id": tokenizer.pad_token_id,
    }
    labels = {"labels": json.dumps(run.description["classes"])} if "classes" in run.description else {}
    types = run.takes_pairs and takes_token_types(model.config, tokenizer)
    example, *trials = (
        _padded_texts(tokenizer, count, length, token_types=types)
        for count, length in ((2, longest * 3 // 4), (3, longest), (1, longest // 2))
    )
    return ExportTarget(
        model=model,
        call=lambda model, inputs: {"logits": model(**inputs).logits},
        example=example,
        trials=trials,
        axes={name: {0: "batch", 1: "sequence"} for name in example},
        metadata=labels | {"preprocessing": json.dumps(preprocessing)} | _stored(tokenizer, max_length),
    )


def _make_masks_traceable() -> None:
    """Transformers 4 builds a decoder's mask with vmap, which cannot be traced, but ships an alternative."""
    import transformers

    if transformers.__version__.startswith("4."):
        with suppress(ImportError, AttributeError):
            masks = import_module("transformers.integrations.executorch").sdpa_mask_without_vmap
            transformers.AttentionMaskInterface.register("sdpa", masks)
            # On torch 2.4 the alternative uses |= on booleans, which the exporter does not support.
            torch.onnx.register_custom_op_symbolic("aten::__ior_", lambda graph, *both: graph.op("Or", *both), 18)


def _padded_texts(tokenizer: Any, count: int, length: int, *, token_types: bool) -> Inputs:
    """Every text but the first is padded: with no padding at all, a model may skip its attention mask."""
    rng = random.Random(count)
    words = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    shortest = tokenizer.num_special_tokens_to_add() + 1
    rows = []
    for row in range(count):
        text = tokenizer.decode(rng.choices(words, k=2 * length + 2))
        rows.append(tokenizer(text, truncation=True, max_length=max(shortest, length // (row + 1)))["input_ids"])
    padded = tokenizer.pad({"input_ids": rows}, return_attention_mask=True, return_tensors="pt")
    in_second_half = padded["attention_mask"] * (torch.arange(padded["input_ids"].shape[1]) >= length // 2)
    return {name: padded[name] for name in _INPUTS} | ({"token_type_ids": in_second_half} if token_types else {})


def _stored(tokenizer: Any, max_length: int) -> dict[str, str]:
    if tokenizer.is_fast:
        whole = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
        whole.enable_truncation(max_length, direction=tokenizer.truncation_side)
        whole.enable_padding(
            direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
        )
        return {"tokenizer": whole.to_str()}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path(folder).glob("*.*")}
    return {"tokenizer_files": json.dumps(files)}
