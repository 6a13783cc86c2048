"""Tiny random chat models, whose tokens are bytes, and conversations to train them on."""

import json
import random
import re
from importlib.resources import files
from pathlib import Path

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_OF_KIND = {
    "mistral": {"sliding_window": 7},
    "mixtral": {"num_local_experts": 4, "sliding_window": 7},
    "qwen2": _WINDOWED | {"use_sliding_window": True},
    "qwen3": _WINDOWED | {"use_sliding_window": True},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "gemma2": _WINDOWED | {"final_logit_softcapping": 1.0},
    "gemma3_text": _WINDOWED | {"final_logit_softcapping": 1.0},
    "glm4_moe": _ROUTED,
    "deepseek_v3": _ROUTED | _LATENT | {"num_key_value_heads": 2, "head_dim": 8},
    "phi3": {"sliding_window": 7},
    "starcoder2": {"sliding_window": 7},
    "granite": {"logits_scaling": 4.0},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def trl_template(name: str) -> str:
    return (files("trl") / f"chat_templates/{name}.jinja").read_text("utf-8")


def byte_tokenizer(template: str | None = CHATML, eos: str = "<|im_end|>"):
    """Each marker in the template is one token."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[|｜][^<>\s]+>|<\w+_of_turn>", template or ""))))
    special = {"bos_token": "<s>", "eos_token": eos, "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def chat_model(folder: Path, kind: str = "llama", tokenizer=None, dtype: str = "float32", **options) -> str:
    import torch
    import transformers

    tokenizer = tokenizer or byte_tokenizer()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    sizes = _SIZES | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(tokenizer), "initializer_range": 0.1}
    sizes |= {"max_position_embeddings": 2048} | ids | _OF_KIND.get("gemma3_text" if kind == "gemma3" else kind, {})
    if kind in ("gpt2", "gpt_neox"):
        del sizes["num_key_value_heads"], sizes["head_dim"]
    if kind == "gemma3":
        sizes = {
            "text_config": sizes | {"final_logit_softcapping": None},
            "vision_config": _SIZES | {"image_size": 16, "patch_size": 8},
        }
        sizes |= {"mm_tokens_per_image": 4}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | options))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def turns(*texts: str) -> list[dict]:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _question(rng: random.Random) -> str:
    return "".join(rng.choices("abcdefgh ", k=rng.randint(2, 30))) + "?"


def write_chats(path: Path, count: int = 40, seed: int = 0) -> Path:
    """Every answer is "yes"."""
    rng = random.Random(seed)
    texts = ([text for _ in range(rng.randint(1, 3)) for text in (_question(rng), "yes")] for _ in range(count))
    return write_rows(path, [{"messages": turns(*each)} for each in texts])


def write_preferences(path: Path, count: int = 20, seed: int = 0) -> Path:
    rng = random.Random(seed)
    rows = [{"prompt": _question(rng), "chosen": "yes", "rejected": "no" * rng.randint(1, 9)} for _ in range(count)]
    return write_rows(path, rows)
