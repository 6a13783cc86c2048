"""A model's files, in a local folder or from the Hugging Face Hub. A cached model needs no network.

Imports no torch, so `python -m kiln.hub NAME` can download a model while torch is still being installed.
"""

import errno
import hashlib
import json
import mmap
import os
import re
import sys
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from kiln.console import phase
from kiln.errors import InputError, KilnError
from kiln.run_files import (
    ADAPTER,
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CHAT_TEMPLATE,
    MODEL,
    WEIGHTS,
    read_json,
)
from kiln.system.environment import turn_hub_kernels_off

NOTE = "kiln-model.json"
"""Says which published model a folder's weights belong to."""
_FILL = "`kiln fetch MODEL --to DIR`"

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ONE_FILE = "1000GB"
"""As the largest shard, so that the weights are saved in one file."""
TOKENIZER_CONFIG = "tokenizer_config.json"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NAMED_TEMPLATES = "additional_chat_templates"
_PICKLED_ADAPTER = "adapter_model.bin"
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

_TIMEOUT_SECONDS = 10
_MIRROR = "set HF_ENDPOINT to a mirror that this machine reaches, such as https://hf-mirror.com"
_OTHERWISE = "or run `kiln fetch MODEL --to DIR` on a machine that has a network, and train with --model DIR."
_REFUSALS = (401, 403, 404)
"""For an unknown model, the hub returns 401, and mirrors return 403 or 404."""

_IN_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")


def folder_named(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111  (Path's raises for an unknown user)
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112  (Path's raises for an unreadable parent)


def looks_like_path(name: str) -> bool:
    """A published name has at most one slash, in its middle."""
    return "://" not in name and (name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1)


def shown(name: str) -> str:
    """The name for messages. A URL is hidden, since it may hold a password."""
    return "at that address" if "://" in name else repr(name)


def missing(name: str) -> InputError:
    if os.path.lexists(name):
        return InputError(
            f"the model {name} is not a folder.", f"pass the folder that holds its files; {_FILL} makes one."
        )
    return InputError(f"there is no model folder {name}.", "check the path; in a container, mount the folder.")


def note_for(model: str, **more: str | None) -> bytes:
    return (json.dumps({"format": 1, "model": model, **more}, indent=2) + "\n").encode()


def has_note(folder: Path) -> bool:
    return os.path.lexists(folder / NOTE)


def noted_model(folder: Path) -> str:
    try:
        return str(json.loads((folder / NOTE).read_bytes())["model"])
    except (OSError, ValueError, KeyError, TypeError):
        cause = f"{folder} is not the folder of an image model: it has no {NOTE} that can be read."
        raise InputError(cause, f"make one with {_FILL}, from a timm name or torchvision/NAME.") from None


def weights_in(folder: Path, place: str) -> Path:
    if not os.access(folder / place, os.R_OK):
        raise InputError(f"the model folder {folder} lacks {place}.", f"copy all of it again, or repeat {_FILL}.")
    return folder / place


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


def find_weights_file(present: Collection[str]) -> str | None:
    """The weights, or the index of their shards."""
    return next((name for name in _WEIGHTS if name in present), None)


def shards_of(weights: Path) -> list[str]:
    places = read_json(weights).get("weight_map", {}) if weights.suffix == ".json" else {}
    return sorted({Path(shard).name for shard in places.values()})


def files_in(folder: Path) -> list[str]:
    """With the config last, since it marks a folder as a model's."""
    present = _present(folder)
    weights = find_weights_file(present)
    return [*tokenizer_files(present), *([*shards_of(folder / weights), weights] if weights else []), CONFIG]


def weights_digest(folder: Path) -> str:
    """Of every byte of the weights. CRC-32 on several threads keeps up with a disk, which SHA-256 does not."""
    weights = find_weights_file(_present(folder))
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
    tokenizer = read_json(folder / TOKENIZER_CONFIG).get("tokenizer_class")
    if CONFIG not in present or not (_has_vocabulary(present) or tokenizer in _NEED_NO_VOCABULARY):
        return False
    return not weights or (find_weights_file(present) is not None and present.issuperset(files_in(folder)))


def _has_vocabulary(present: Collection[str]) -> bool:
    return any(all(name in present for name in vocabulary) for vocabulary in _VOCABULARIES)


def _present(folder: Path) -> set[str]:
    paths = (*folder.iterdir(), *folder.glob(f"{_NAMED_TEMPLATES}/*"))
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


def load_config(folder: Path) -> Any:
    turn_hub_kernels_off()  # also in a process that did not start at one of the entry points
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A config can ask for FlashAttention, or name a repository. Transformers would download either from the Hub.
    if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
        config._attn_implementation = None
    return config


def probe_hub(repository: str, method: str, url: str) -> Any:
    """Probes the hub with one request, since a download would retry for minutes. Raises for a gated model."""
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers

    if hub.constants.HF_HUB_OFFLINE:
        fix = f"unset it (HF_ENDPOINT selects a mirror); {_OTHERWISE}"
        raise InputError(f"{repository} is not in the model cache, and HF_HUB_OFFLINE is set.", fix)
    try:
        answer = hub.get_session().request(method, url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # the types depend on which HTTP library this version of the client uses
        cause = (
            f"{repository} is not in the model cache, and {hub_address()} cannot be reached ({type(error).__name__})."
        )
        raise KilnError(cause, f"{_MIRROR}; {_OTHERWISE}") from None
    if answer.headers.get("X-Error-Code") == "GatedRepo":
        raise _gated(repository)
    return answer


def list_files(repository: str) -> set[str]:
    import huggingface_hub as hub

    answer = probe_hub(repository, "GET", f"{hub.constants.ENDPOINT}/api/models/{repository}")
    if answer.status_code in _REFUSALS:
        fix = "check the name, as in distilbert/distilgpt2; a private model needs HF_TOKEN, and a mirror may lack it."
        raise InputError(f"there is no model {repository!r} at {hub_address()} (HTTP {answer.status_code}).", fix)
    try:
        return {file["rfilename"] for file in answer.json()["siblings"]}
    except (ValueError, KeyError, TypeError):
        cause = f"{hub_address()} does not list the files of {repository} as a hub would (HTTP {answer.status_code})."
        raise KilnError(cause, f"{_MIRROR}; {_OTHERWISE}") from None


def download(repository: str, filename: str) -> Path:
    """Downloads one file into the hub cache."""
    import huggingface_hub as hub

    try:
        with phase(f"downloading {filename} of {repository}"):
            return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:
        raise _failed_download(error, repository, filename) from None


def _failed_download(error: Exception, repository: str, filename: str) -> KilnError:
    what = f"{filename} of {repository} from {hub_address()}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
        fix = "point HF_HOME at a writable folder with free space."
        return KilnError(f"cannot store {what} in the model cache: {error.strerror}.", fix)
    answers = [getattr(link, "response", None) for link in (error, error.__cause__)]
    answer = next((answer for answer in answers if answer is not None), None)
    if answer is not None and answer.status_code in (401, 403):  # a mirror may drop the header that says why
        return _gated(repository)
    why = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
    return KilnError(f"cannot download {what} ({why}).", f"{_MIRROR}; {_OTHERWISE}")


def _gated(repository: str) -> InputError:
    fix = (
        "accept the model's terms on its page, and set HF_TOKEN to a token of that account. "
        "If it is an open model, set HF_ENDPOINT to a mirror that has it."
    )
    return InputError(f"{hub_address()} refuses the files of {repository}: it is gated or private.", fix)


def hub_address() -> str:
    """The hub's endpoint, without credentials."""
    import huggingface_hub as hub

    return re.sub(r"//[^/]*@", "//", hub.constants.ENDPOINT)


def fetch(repository: str, filename: str) -> Path:
    import huggingface_hub as hub

    if cached := _cached(repository, filename):
        return cached
    probe_hub(repository, "HEAD", hub.hf_hub_url(repository, filename))
    return download(repository, filename)


def snapshot(name: str, *, weights: bool = True) -> Path:
    """The folder of a Transformers model: its config, its tokenizer and, if asked for, one set of weights."""
    if folder := folder_named(name):
        if read_json(folder / MODEL).get("merged") is False:
            raise InputError(f"{name} holds a LoRA adapter alone.", f"merge it first: kiln merge {name} --out DIR")
        if not os.access(folder / CONFIG, os.R_OK):
            fix = "pass the folder that directly holds a text model's files; `kiln fetch MODEL --to DIR` makes one."
            if (folder / "adapter_config.json").exists():
                fix = "that is a LoRA adapter: pass its run folder, or the folder that `kiln merge` makes of it."
            raise InputError(f"the model folder {name} has no {CONFIG} that can be read.", fix)
        return folder
    if looks_like_path(name):
        raise missing(name)
    try:
        return published_snapshot(name, weights=weights)
    except KilnError as error:
        if "/" in name and folder_named(name.partition("/")[0]):  # as in models/bert, which may be either
            raise type(error)(f"there is no folder {name}, and {error.cause}", error.fix) from None
        raise


def is_chat_model(name: str) -> bool:
    """Whether it has a chat template. One that cannot be found is reported when it is loaded."""
    try:
        adapter = find_adapter(name)
        folder = (adapter and files_beside(adapter)) or snapshot(base_name(adapter) if adapter else name, weights=False)
    except InputError:
        return False
    return has_chat_template(folder)


def has_chat_template(folder: Path) -> bool:
    return (folder / CHAT_TEMPLATE).exists() or bool(read_json(folder / TOKENIZER_CONFIG).get("chat_template"))


def find_adapter(name: str) -> Path | None:
    """The folder of the PEFT adapter that `name` stands for: an adapter, or a run that was not merged."""
    if folder := folder_named(name):
        if read_json(folder / MODEL).get("merged") is False and (folder / ADAPTER).is_dir():
            return folder / ADAPTER
        is_whole = find_weights_file(os.listdir(folder)) if os.access(folder, os.R_OK) else True  # noqa: PTH208
        return folder if not is_whole and (folder / ADAPTER_CONFIG).exists() else None
    if looks_like_path(name):
        return None
    try:
        _require_hub_name(name)
        if config := _cached(name, ADAPTER_CONFIG):
            return config.parent if (config.parent / ADAPTER_WEIGHTS).exists() else None
        listed = set() if _cached(name, CONFIG) else list_files(name)
    except InputError:  # `snapshot` reports it
        return None
    if not is_adapter(listed) or ADAPTER_WEIGHTS not in listed:
        return None
    return _download_listed(name, [*tokenizer_files(listed), ADAPTER_BASE, ADAPTER_WEIGHTS, ADAPTER_CONFIG], listed)


def _download_listed(repository: str, wanted: list[str], listed: set[str]) -> Path:
    """Downloads in this order those that the repository has, and returns their folder."""
    return [download(repository, file) for file in wanted if file in listed][-1].parent


def adapter_weights(adapter: Path) -> Path:
    is_old = (adapter / _PICKLED_ADAPTER).exists() and not (adapter / ADAPTER_WEIGHTS).exists()
    return adapter / (_PICKLED_ADAPTER if is_old else ADAPTER_WEIGHTS)


def is_adapter(files: set[str]) -> bool:
    return ADAPTER_CONFIG in files and not find_weights_file(files)


def download_for_inference(name: str) -> Path:
    """Without a whole text model's weights, which are fetched when it is loaded."""
    _require_hub_name(name)
    if config := _cached(name, ADAPTER_CONFIG) or _cached(name, CONFIG):
        if config.name == CONFIG:
            return snapshot(name, weights=False)
        if adapter_weights(config.parent).exists():
            return config.parent
    elif (described := _cached(name, MODEL)) and _cached(name, WEIGHTS):
        return described.parent
    try:
        listed = list_files(name)
    except KilnError as error:
        raise type(error)(f"there is no folder {name}, and {error.cause}", error.fix) from None
    if is_adapter(listed):
        weights = ADAPTER_WEIGHTS if ADAPTER_WEIGHTS in listed else _PICKLED_ADAPTER
        wanted = [*tokenizer_files(listed), weights, ADAPTER_BASE, MODEL, ADAPTER_CONFIG, CONFIG]
    elif MODEL in listed and CONFIG not in listed:
        wanted = [WEIGHTS, MODEL]
    else:
        if MODEL in listed:  # first, since the config marks the download as whole
            download(name, MODEL)
        return snapshot(name, weights=False)
    return _download_listed(name, wanted, listed)


def files_beside(adapter: Path) -> Path | None:
    """The folder of the tokenizer that an adapter was trained with, if that was saved."""
    run = adapter.absolute().parent
    places = [adapter, run] if adapter.name == ADAPTER and (run / MODEL).exists() else [adapter]
    return next((place for place in places if (place / TOKENIZER_CONFIG).exists()), None)


def base_name(adapter: Path) -> str:
    """The folder in which its base model was, if that still holds it. Otherwise the name that the adapter gives."""
    known = read_json(adapter / ADAPTER_BASE)
    folder = folder_named(known["folder"]) if known.get("folder") else None
    if folder and os.access(folder, os.R_OK) and weights_digest(folder) == known.get("digest"):
        return str(folder)
    if not (name := read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")):
        cause = f"{adapter} has no {ADAPTER_CONFIG} that names its base model."
        raise InputError(cause, "copy it again, or set base_model_name_or_path in that file.")
    return str(name)


def require_same_base(adapter: Path, base: Path) -> None:
    """An adapter that another tool or an older version wrote has no digest to compare."""
    if (digest := read_json(adapter / ADAPTER_BASE).get("digest")) and digest != weights_digest(base):
        config = read_json(adapter / ADAPTER_CONFIG)
        revision = f", at revision {config['revision']}" if config.get("revision") else ""
        fix = f"restore {config.get('base_model_name_or_path')}{revision}; kiln merge takes a copy as --base DIR."
        raise InputError(f"the weights in {base} are not those that the adapter in {adapter} was trained on.", fix)


def published_as(folder: Path) -> tuple[str, str | None]:
    """The hub name and revision of the weights in `folder`, which are valid on any machine, or else its path."""
    if cached := _IN_CACHE.search(str(folder.absolute())):
        return cached[1].replace("--", "/"), cached[2]
    note = read_json(folder / NOTE)
    if note.get("digest") == weights_digest(folder):  # other weights may have been saved over them
        return note["model"], note.get("revision")
    return str(folder.resolve()), None


def revision_of(folder: Path) -> str | None:
    """Of a folder in the hub cache."""
    return cached[2] if (cached := _IN_CACHE.search(str(folder.absolute()))) else None


def published_snapshot(repository: str, *, weights: bool = True) -> Path:
    """The model's folder in the hub cache. A local folder of the same name is ignored."""
    _require_hub_name(repository)
    config = _cached(repository, CONFIG)
    if config and is_whole(config.parent, weights=weights):
        return config.parent
    listed = list_files(repository)
    weights_file = find_weights_file(listed)
    if CONFIG not in listed or not has_tokenizer(listed):
        cause = f"{repository} is not a Transformers model for text: it lacks a {CONFIG} or a tokenizer."
        raise InputError(cause, "use one such as distilbert/distilgpt2; for images, use a timm or torchvision model.")
    if weights and not weights_file:
        fix = "choose a model that has model.safetensors or pytorch_model.bin."
        raise InputError(f"{repository} has no weights for PyTorch.", fix)
    for filename in tokenizer_files(listed):
        download(repository, filename)
    if weights and weights_file:
        for shard in shards_of(download(repository, weights_file)):
            download(repository, shard)
    return download(repository, CONFIG).parent


def _cached(repository: str, filename: str) -> Path | None:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, filename)
    return Path(cached) if isinstance(cached, str) else None


def _require_hub_name(name: str) -> None:
    try:
        from huggingface_hub.utils import validate_repo_id
    except ImportError:
        fix = "pip install 'torchkiln-runtime[text]'."
        raise InputError("a hub model needs huggingface-hub, which is not installed.", fix) from None
    try:
        validate_repo_id(name)
    except ValueError:
        fix = "use a hub name such as distilbert/distilgpt2, or a model folder."
        raise InputError(f"there is no model or folder {shown(name)}.", fix) from None


if __name__ == "__main__":
    published_snapshot(sys.argv[1])
