"""Tiny random models that see or hear, and data for them, as the examples read it."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from scipy.io import wavfile
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.runtime.training import COLOURS

ANSWERS = {"blue": "blue", "green": "it is green", "red": "it is red it is"}
PITCHES = {"a": 300, "b c": 1200, "d e f g": 3000}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }} "
    "{% endfor %}<end> {% endfor %}{{ 'assistant' if add_generation_prompt else '' }}"
)


def _write_splits(folder, rows):
    for name, part in (("train", rows[3:]), ("dev", rows[:3])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))


def write_vision_chat(folder):
    """Qwen2-VL, whose processor gives an image as many rows as it has patches."""
    special = ["<end>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    words = ["<pad>", *special, "user", "assistant", "what", "it", "is", *COLOURS]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    images, videos = transformers.Qwen2VLImageProcessor(**patches), transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder / "model")
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(words)}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "bos_token_id": 0}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"eos_token_id": 1},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        | {"initializer_range": 0.3},
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder / "model")
    rows = []
    for number, name in enumerate([*COLOURS] * 3):
        Image.new("RGB", (8 + 8 * (number % 2), 8), COLOURS[name]).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": "what is it", "answer": ANSWERS[name]})
    _write_splits(folder, rows)


def write_whisper(folder):
    """Its window is one second, and each text is a tone."""
    special = [
        "<|endoftext|>",
        "<|startoftranscript|>",
        "<|en|>",
        "<|translate|>",
        "<|transcribe|>",
        "<|notimestamps|>",
    ]
    ids = {token: number for number, token in enumerate([*"Ġabcdefg", *special])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], pad_token=special[0])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder / "model")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids[special[0]])
    tokens["decoder_start_token_id"] = ids[special[1]]
    lengths = {"max_source_positions": 50, "max_target_positions": 16, "vocab_size": len(ids)}
    config = transformers.WhisperConfig(d_model=32, num_mel_bins=16, init_std=0.1, **sizes, **tokens, **lengths)
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        max_length=16,
        is_multilingual=True,
        lang_to_id={"<|en|>": ids["<|en|>"]},
        task_to_id={"transcribe": ids["<|transcribe|>"]},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        **tokens,
    )
    model.save_pretrained(folder / "model")
    rows = []
    for number, text in enumerate([*PITCHES] * 3):
        wavfile.write(folder / f"{number}.wav", 8000, (tone(text, 8000) * 2**15).astype(np.int16))
        rows.append({"audio": f"{number}.wav", "text": text})
    _write_splits(folder, rows)


def tone(text, rate=16_000):
    return np.sin(2 * np.pi * PITCHES[text] * np.arange(rate) / rate) / 2
