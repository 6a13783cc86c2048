"""Gets models of the Hugging Face hub: from the cache with no request, or else after a quick look at the hub."""

import os
import re
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.tasks.models import hub_requests, local, transformers_files
from kiln.tasks.models.transformers_files import CONFIG


def fetch(repository: str, filename: str) -> Path:
    import huggingface_hub as hub

    if cached := _cached(repository, filename):
        return cached
    hub_requests.look(repository, "HEAD", hub.hf_hub_url(repository, filename))
    return hub_requests.download(repository, filename)


def snapshot(name: str, *, weights: bool = True) -> Path:
    """The folder of a Transformers model: its config, its tokenizer and, if asked for, one set of weights."""
    if folder := local.folder_named(name):
        if not os.access(folder / CONFIG, os.R_OK):
            fix = "name the folder that directly holds a text model's files; `kiln fetch MODEL --to DIR` makes one."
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


def published_name(name: str, folder: Path) -> str:
    """The hub's name for the model in `folder`, which holds on any machine. Else the folder's whole path."""
    if not local.folder_named(name):
        return name
    if local.has_note(folder):
        return local.noted_model(folder)
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder.absolute()))
    return cached[1].replace("--", "/") if cached else str(folder.resolve())


def published_snapshot(repository: str, *, weights: bool = True) -> Path:
    """A folder of the cache, whatever folders of that name there are here."""
    _require_hub_name(repository)
    config = _cached(repository, CONFIG)
    if config and transformers_files.is_whole(config.parent, weights=weights):
        return config.parent
    listed = hub_requests.list_files(repository)
    weights_file = transformers_files.weights_file(listed)
    if CONFIG not in listed or not transformers_files.has_tokenizer(listed):
        cause = f"{repository} is not a Transformers model for text: it lacks a {CONFIG} or a tokenizer."
        raise InputError(cause, "name one such as distilbert/distilgpt2; pictures take timm's or torchvision's models.")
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
        raise InputError("a model of the hub needs huggingface-hub, which is not installed.", fix) from None
    try:
        validate_repo_id(name)
    except ValueError:
        fix = "name a model as in distilbert/distilgpt2, or give its folder."
        raise InputError(f"there is no model or folder {local.shown(name)}.", fix) from None
