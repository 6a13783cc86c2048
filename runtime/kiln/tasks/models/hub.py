"""Gets models from the Hugging Face hub. A cached model needs no request; an unreachable hub fails fast."""

import os
import re
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.run_files import CHAT_TEMPLATE, MODEL, read_json
from kiln.tasks.models import hub_requests, local, transformers_files
from kiln.tasks.models.transformers_files import CONFIG, TOKENIZER_CONFIG


def fetch(repository: str, filename: str) -> Path:
    import huggingface_hub as hub

    if cached := _cached(repository, filename):
        return cached
    hub_requests.look(repository, "HEAD", hub.hf_hub_url(repository, filename))
    return hub_requests.download(repository, filename)


def snapshot(name: str, *, weights: bool = True) -> Path:
    """The folder of a Transformers model: its config, its tokenizer and, if asked for, one set of weights."""
    if folder := local.folder_named(name):
        if read_json(folder / MODEL).get("merged") is False:
            raise InputError(f"{name} holds a LoRA adapter alone.", f"merge it first: kiln merge {name} --out DIR")
        if not os.access(folder / CONFIG, os.R_OK):
            fix = "pass the folder that directly holds a text model's files; `kiln fetch MODEL --to DIR` makes one."
            if (folder / "adapter_config.json").exists():
                fix = "that is a LoRA adapter: pass its run folder, or the folder that `kiln merge` makes of it."
            raise InputError(f"the model folder {name} has no {CONFIG} that can be read.", fix)
        return folder
    if local.looks_like_path(name):
        raise local.missing(name)
    try:
        return published_snapshot(name, weights=weights)
    except KilnError as error:
        if "/" in name and local.folder_named(name.partition("/")[0]):  # as in models/bert, which may be either
            raise type(error)(f"there is no folder {name}, and {error.cause}", error.fix) from None
        raise


def is_chat_model(name: str) -> bool:
    """Whether it has a chat template. One that cannot be found is reported when it is loaded."""
    try:
        folder = snapshot(name, weights=False)
    except InputError:
        return False
    return (folder / CHAT_TEMPLATE).exists() or bool(read_json(folder / TOKENIZER_CONFIG).get("chat_template"))


def published_name(name: str, folder: Path) -> str:
    """The hub name of the model in `folder`, which is valid on any machine, or else the folder's absolute path."""
    if not local.folder_named(name):
        return name
    if local.has_note(folder):
        return local.noted_model(folder)
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder.absolute()))
    return cached[1].replace("--", "/") if cached else str(folder.resolve())


def published_snapshot(repository: str, *, weights: bool = True) -> Path:
    """The model's folder in the hub cache. A local folder of the same name is ignored."""
    _require_hub_name(repository)
    config = _cached(repository, CONFIG)
    if config and transformers_files.is_whole(config.parent, weights=weights):
        return config.parent
    listed = hub_requests.list_files(repository)
    weights_file = transformers_files.weights_file(listed)
    if CONFIG not in listed or not transformers_files.has_tokenizer(listed):
        cause = f"{repository} is not a Transformers model for text: it lacks a {CONFIG} or a tokenizer."
        raise InputError(cause, "use one such as distilbert/distilgpt2; for images, use a timm or torchvision model.")
    if weights and not weights_file:
        fix = "choose a model that has model.safetensors or pytorch_model.bin."
        raise InputError(f"{repository} has no weights for PyTorch.", fix)
    for filename in transformers_files.tokenizer_files(listed):
        hub_requests.download(repository, filename)
    if weights and weights_file:
        for shard in transformers_files.shards_of(hub_requests.download(repository, weights_file)):
            hub_requests.download(repository, shard)
    return hub_requests.download(repository, CONFIG).parent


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
        raise InputError(f"there is no model or folder {local.shown(name)}.", fix) from None
