"""Gets models from the Hugging Face hub. A cached model needs no request; an unreachable hub fails fast."""

import os
import re
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.run_files import ADAPTER, ADAPTER_BASE, ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHAT_TEMPLATE, MODEL, read_json
from kiln.tasks.models import hub_requests, local, transformers_files
from kiln.tasks.models.transformers_files import CONFIG, TOKENIZER_CONFIG

_IN_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")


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
        adapter = find_adapter(name)
        folder = (adapter and files_beside(adapter)) or snapshot(base_name(adapter) if adapter else name, weights=False)
    except InputError:
        return False
    return (folder / CHAT_TEMPLATE).exists() or bool(read_json(folder / TOKENIZER_CONFIG).get("chat_template"))


def find_adapter(name: str) -> Path | None:
    """The folder of the PEFT adapter that `name` stands for: an adapter, or a run that was not merged."""
    if folder := local.folder_named(name):
        if read_json(folder / MODEL).get("merged") is False and (folder / ADAPTER).is_dir():
            return folder / ADAPTER
        is_whole = transformers_files.weights_file(os.listdir(folder)) if os.access(folder, os.R_OK) else True  # noqa: PTH208
        return folder if not is_whole and (folder / ADAPTER_CONFIG).exists() else None
    if local.looks_like_path(name):
        return None
    try:
        _require_hub_name(name)
        if config := _cached(name, ADAPTER_CONFIG):
            return config.parent if (config.parent / ADAPTER_WEIGHTS).exists() else None
        listed = set() if _cached(name, CONFIG) else hub_requests.list_files(name)
    except InputError:  # `snapshot` reports it
        return None
    if not listed.issuperset([ADAPTER_CONFIG, ADAPTER_WEIGHTS]) or transformers_files.weights_file(listed):
        return None
    for filename in (*transformers_files.tokenizer_files(listed), *listed & {ADAPTER_BASE}, ADAPTER_WEIGHTS):
        hub_requests.download(name, filename)
    return hub_requests.download(name, ADAPTER_CONFIG).parent


def files_beside(adapter: Path) -> Path | None:
    """The folder of the tokenizer that an adapter was trained with, if that was saved."""
    run = adapter.absolute().parent
    places = [adapter, *[run] * (adapter.name == ADAPTER and (run / MODEL).exists())]
    return next((place for place in places if (place / TOKENIZER_CONFIG).exists()), None)


def base_name(adapter: Path) -> str:
    """The folder in which its base model was, if that still holds it. Otherwise the name that the adapter gives."""
    known = read_json(adapter / ADAPTER_BASE)
    folder = local.folder_named(known["folder"]) if known.get("folder") else None
    if folder and os.access(folder, os.R_OK) and transformers_files.weights_digest(folder) == known.get("digest"):
        return str(folder)
    if not (name := read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")):
        cause = f"{adapter} has no {ADAPTER_CONFIG} that names its base model."
        raise InputError(cause, "copy it again, or set base_model_name_or_path in that file.")
    return str(name)


def require_same_base(adapter: Path, base: Path) -> None:
    """An adapter that another tool or an older version wrote has no digest to compare."""
    if (digest := read_json(adapter / ADAPTER_BASE).get("digest")) and digest != transformers_files.weights_digest(
        base
    ):
        config = read_json(adapter / ADAPTER_CONFIG)
        revision = f", at revision {config['revision']}" if config.get("revision") else ""
        fix = f"restore {config.get('base_model_name_or_path')}{revision}; kiln merge takes a copy as --base DIR."
        raise InputError(f"the weights in {base} are not those that the adapter in {adapter} was trained on.", fix)


def published_as(folder: Path) -> tuple[str, str | None]:
    """The hub name and revision of the weights in `folder`, which are valid on any machine, or else its path."""
    if cached := _IN_CACHE.search(str(folder.absolute())):
        return cached[1].replace("--", "/"), cached[2]
    note = read_json(folder / local.NOTE)
    if note.get("digest") == transformers_files.weights_digest(folder):  # other weights may have been saved over them
        return note["model"], note.get("revision")
    return str(folder.resolve()), None


def published_name(name: str, folder: Path) -> str:
    return published_as(folder)[0] if local.folder_named(name) else name


def revision_of(folder: Path) -> str | None:
    """Of a folder in the hub cache."""
    return cached[2] if (cached := _IN_CACHE.search(str(folder.absolute()))) else None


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
