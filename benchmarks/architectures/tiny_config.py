"""A tiny config of any Transformers architecture."""

import re
from typing import Any

import transformers

VOCABULARY, POSITIONS, PAD, BOS, EOS = 96, 64, 3, 0, 2
"""The padding id is neither BERT's nor RoBERTa's."""
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_(\w+_)?position_embeddings|n_positions|max_seq_len(gth)?": POSITIONS,
    r"context_length|model_max_length|max_\w+_positions": POSITIONS,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim": 32,
    r"pooler_hidden_size|adapter_(in|out)(_dim|put_size)": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|d_inner|dff|hidden_dim|dim_ff|n_inner": 32,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth": 2,
    r"num_(attention_|key_value_|kv_)?heads|n_heads?|(num_)?(en|de)coder_attention_heads|linear_num_\w*heads": 2,
    r"index_num_heads": 1,
    r"head_dim|d_kv|d_head|dim_head|kv_channels|v_head_dim|qk_head_dim|\w+_lora_rank|linear_\w*head_dim": 16,
    r"qk_(no|ro)pe_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group": 1,
    r"sliding_window|attention_window|(mamba_)?chunk_size|attention_chunk_size|window_size": 16,
    r"state_size|(mamba_)?d_state|ssm_state_size": 8,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 4,
    r"mamba_d_head|mamba_head_?dim": 16,
    r"(mamba_)?n_groups": 1,
    r"mamba_d_ssm": 64,
}
_TOKENS = {"pad_token_id": PAD, "pad_index": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_NEVER_NONE = "vocab_size|head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|n_group|topk_group"
_LAYER_KINDS = ("layer_types", "layers_block_type", "mlp_layer_types", "block_types")
_OWN: dict[str, dict[str, Any]] = {
    "t5": {"decoder_start_token_id": PAD},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "visual_embed": False},
    "lilt": {"hidden_size": 48},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 1},
    "xmod": {"default_language": "en_XX"},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"per_layer_config": {}},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    **{f"blt_local_{part}": {"hidden_size_global": 32} for part in ("encoder", "decoder")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10000.0}}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "mistral4": {"head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
}
"""What an architecture needs beyond that, for its sizes to fit each other."""


def tiny_config(model_type: str) -> Any:
    usual = transformers.AutoConfig.for_model(model_type)
    return type(usual)(**_shrunk(usual))


def _shrunk(config: Any) -> dict[str, Any]:
    """Only what changes, so that the config derives the rest again."""
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = ({"model_type": value.model_type} if value.model_type else {}) | _shrunk(value)
        elif name in _TOKENS or name == "decoder_start_token_id":
            changes[name] = _TOKENS.get(name, EOS)
        elif name in _LAYER_KINDS and value:  # one layer of each kind
            changes[name] = (list(dict.fromkeys(value)) * 2)[:2]
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(_NEVER_NONE, name)):
            changes |= next(({name: size} for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), {})
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return changes | _OWN.get(config.model_type, {})
