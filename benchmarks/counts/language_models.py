"""Full-size language models that take no disk, chats for them, and the FLOPs that those chats need."""

import json
import struct
from pathlib import Path

from benchmarks.chat.__main__ import MARKED_CHATML, QWEN, TEMPLATE_TOKENS, mixed_lengths
from kiln.data.sampler import BatchSampler

_LARGE = QWEN | {"tie_word_embeddings": False}
SHAPES = {
    "1.5B": QWEN,  # Qwen2.5-1.5B
    "7B": _LARGE  # Qwen2.5-7B
    | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    | {"vocab_size": 152064},
    "8B": _LARGE  # Llama-3.1-8B
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"vocab_size": 128256, "num_hidden_layers": 32},
}
_VALIDATION_CHATS = 8


def write_model(folder: Path, size: str) -> Path:
    """Its weights are the holes of a sparse file, since the counting mode reads none of them."""
    import torch
    import transformers

    from tests.runtime.chat import byte_tokenizer

    tokenizer = byte_tokenizer(MARKED_CHATML)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = transformers.LlamaConfig(**SHAPES[size], **ids, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    header, end = {}, 0
    for name, weight in model.named_parameters():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end + 2 * weight.numel()]}
        end += 2 * weight.numel()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return folder


def write_mixed_chats(folder: Path, steps: int, batch_size: int) -> list[list[dict]]:
    """Returns each step's chats. The longest is in the second step, so that a short count has the run's peak."""
    rows = mixed_lengths(steps * batch_size)
    sampler = BatchSampler(samples=len(rows), batch_size=batch_size, seed=0)
    batches = [sampler.batch_indexes(step).indexes for step in range(steps)]
    longest, early = max(range(len(rows)), key=lambda index: tokens_of(rows[index])), batches[1][0]
    rows[longest], rows[early] = rows[early], rows[longest]
    _write(folder, rows)
    return [[rows[index] for index in batch] for batch in batches]


def write_equal_chats(folder: Path, count: int, tokens: int) -> None:
    question = tokens // 3
    answer = tokens - question - TEMPLATE_TOKENS
    _write(folder, [{"instruction": f"{at:0{question}}", "output": "a" * answer} for at in range(count)])


def _write(folder: Path, rows: list[dict]) -> None:
    (folder / "train.json").write_text(json.dumps(rows))
    (folder / "val.json").write_text(
        json.dumps([{"instruction": f"{at}?", "output": "a"} for at in range(_VALIDATION_CHATS)])
    )


def tokens_of(chat: dict) -> int:
    return len(chat["instruction"]) + len(chat["output"]) + TEMPLATE_TOKENS


def unpadded_flops(size: str, chats: list[dict], lora_rank: int) -> int:
    """Of a LoRA step on each chat alone, with nothing computed twice and with logits only for the answer."""
    shape = SHAPES[size]
    hidden, mlp = shape["hidden_size"], shape["intermediate_size"]
    query, key = (shape[heads] * shape["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    linear = [(hidden, query)] * 2 + [(hidden, key)] * 2 + [(hidden, mlp)] * 3
    # A frozen weight takes part in two products, and a trained one in three.
    per_token = sum(4 * inputs * outputs + 6 * lora_rank * (inputs + outputs) for inputs, outputs in linear)
    per_pair = 14 * query  # as tests/emulator/native/flops.h counts attention
    in_a_layer = sum(tokens * per_token + tokens * (tokens + 1) // 2 * per_pair for tokens in map(tokens_of, chats))
    answers = sum(len(chat["output"]) + 1 for chat in chats)
    return shape["num_hidden_layers"] * in_a_layer + answers * 4 * hidden * shape["vocab_size"]
