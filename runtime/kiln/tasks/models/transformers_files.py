"""Which files make up a Transformers model for text."""

import hashlib
import json
import mmap
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from kiln.system.environment import turn_hub_kernels_off

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ONE_FILE = "1000GB"
"""As the largest shard, so that the weights are saved in one file."""
TOKENIZER_CONFIG = "tokenizer_config.json"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NAMED_TEMPLATES = "additional_chat_templates"
_CHUNK_BYTES = 2**26
_SETTINGS = (
    *_PROCESSORS,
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
    named = sorted(name for name in present if Path(name).parent.name == _NAMED_TEMPLATES and name.count("/") == 1)
    return [*named, *(name for name in known if name in present)]


def files_for_other_tools(folder: Path) -> list[str]:
    """Transformers does not save these. llama.cpp reads tokenizer.model, and vLLM a processor's config."""
    names = {*_PROCESSORS, *(name for vocabulary in _VOCABULARIES for name in vocabulary)} - {"tokenizer.json"}
    return sorted(names & _present(folder))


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


def weights_digest(folder: Path) -> str:
    """Of every byte of the weights. CRC-32 on several threads keeps up with a disk, which SHA-256 does not."""
    weights = weights_file(_present(folder))
    files = [folder / name for name in (shards_of(folder / weights) or [weights])] if weights else []
    sums = [_checksums(file.resolve(), (it := file.stat()).st_size, it.st_ctime_ns) for file in files if file.exists()]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


@cache
def _checksums(file: Path, size: int, changed_at: int) -> list[int]:
    def of_chunk(start: int) -> int:
        length = min(_CHUNK_BYTES, size - start)
        with mmap.mmap(opened.fileno(), length, access=mmap.ACCESS_READ, offset=start) as chunk:
            return zlib.crc32(chunk)

    with file.open("rb") as opened, ThreadPoolExecutor(8) as pool:
        return list(pool.map(of_chunk, range(0, size, _CHUNK_BYTES)))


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
    paths = (*folder.iterdir(), *folder.glob(f"{_NAMED_TEMPLATES}/*"))
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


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
