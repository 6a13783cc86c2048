"""Which files make up a Transformers model for text."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kiln.system.environment import turn_hub_kernels_off

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ONE_FILE = "1000GB"
"""As the largest shard, so that the weights are saved in one file."""
TOKENIZER_CONFIG = "tokenizer_config.json"
_SETTINGS = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    GENERATION_CONFIG,
    "entity_vocab.json",
    "emoji.json",
    "dict.txt",
    "normalizer.json",
    "target_vocab.json",
    "word_pronunciation.json",
    "word_shape.json",
)
_VOCABULARIES = (
    ("tokenizer.json",),
    ("merges.txt", "vocab.json"),
    ("bpe.codes", "vocab.txt"),
    ("vocab.txt",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("spm.model",),
    ("sentencepiece.model",),
    ("sentencepiece.bpe.model",),
    ("source.spm", "target.spm", "vocab.json"),
    ("prophetnet.tokenizer",),
    ("tiktoken.model",),
    ("tekken.json",),
)
"""Any one of these will do."""
_NEED_NO_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which Transformers looks for them."""


def tokenizer_files(present: Collection[str]) -> list[str]:
    """Settings come first, so that a download which has got as far as a vocabulary has them too."""
    known = dict.fromkeys([*_SETTINGS, *(name for vocabulary in _VOCABULARIES for name in vocabulary)])
    return [name for name in known if name in present]


def has_tokenizer(present: Collection[str]) -> bool:
    return TOKENIZER_CONFIG in present or _has_vocabulary(present)


def weights_file(present: Collection[str]) -> str | None:
    """The weights, or the index of their shards."""
    return next((name for name in _WEIGHTS if name in present), None)


def shards_of(weights: Path) -> list[str]:
    places = _read(weights).get("weight_map", {}) if weights.suffix == ".json" else {}
    return sorted({Path(shard).name for shard in places.values()})


def files_in(folder: Path) -> list[str]:
    """With the config last, since it marks a folder as a model's."""
    present = _present(folder)
    weights = weights_file(present)
    return [*tokenizer_files(present), *([*shards_of(folder / weights), weights] if weights else []), CONFIG]


def is_whole(folder: Path, *, weights: bool) -> bool:
    """Judged from the files alone, so a cache that Transformers itself filled counts too."""
    present = _present(folder)
    tokenizer = _read(folder / TOKENIZER_CONFIG).get("tokenizer_class")
    if CONFIG not in present or not (_has_vocabulary(present) or tokenizer in _NEED_NO_VOCABULARY):
        return False
    return not weights or (weights_file(present) is not None and present.issuperset(files_in(folder)))


def _has_vocabulary(present: Collection[str]) -> bool:
    return any(all(name in present for name in vocabulary) for vocabulary in _VOCABULARIES)


def _present(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def load_config(folder: Path) -> Any:
    turn_hub_kernels_off()  # also in a process that did not start at one of the entry points
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A config can ask for FlashAttention, or name a repository. Transformers would download either from the Hub.
    if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
        config._attn_implementation = None
    return config
