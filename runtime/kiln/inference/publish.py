"""A run's model for other tools: its adapter merged into its base model, or its files uploaded to the Hub."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import safetensors
import torch
from torch import Tensor

from kiln.console import phase
from kiln.errors import InputError, KilnError, print_stderr
from kiln.hub import (
    CONFIG,
    adapter_weights,
    base_name,
    files_for_other_tools,
    files_in,
    find_weights_file,
    folder_named,
    hub_address,
    looks_like_path,
    published_as,
    shown,
    snapshot,
    tokenizer_files,
)
from kiln.inference.loading import require_saved_base
from kiln.inference.trained_run import COPY_AGAIN, OWN, TrainedRun
from kiln.run_files import (
    ADAPTER,
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    FORMAT,
    MODEL,
    SETTINGS,
    SPLIT_KEYS,
    SUMMARY,
    WEIGHTS,
    read_json,
    result_paths,
)
from kiln.rundir.secrets import CREDENTIAL_FILE, Secrets
from kiln.settings.specs import CHAT, LANGUAGE_MODELING
from kiln.system.environment import load_manifest, turn_hub_kernels_off
from kiln.tasks.causal_lm.forward import next_token_scores
from kiln.tasks.models import lora
from kiln.tasks.models.layers import MOST_DRIFT, drift, first_line, in_fp32, require_packages
from kiln.tasks.models.text_model import quiet

_TEXT = (
    "The kiln is loaded in the evening and fired overnight. By morning the glaze has melted, and the cooling begins."
)
_COMPARED_TOKENS = 64

_CARD, _TAG = "README.md", "torchkiln"
_NAMES_A_PLACE = re.compile(r"name_or_path$|_file$")
_SHOWN_SETTINGS = ("epochs", "max_steps", "batch_size", "lr", "max_length", "image_size", "quantize", "seed")
_LARGEST_TEXT = 2**26
_MIRRORS = {"hf-mirror.com"}
"""Besides those of the manifest: the one that our messages suggest."""

Files = dict[str, Path | bytes]
"""By their names in the repository."""


@phase("merging the adapter")
def write_merged(run: TrainedRun, out: Path, base: str | None = None) -> None:
    """`out` appears only when it is whole, and gives the adapter's outputs. `base` is where the base model is now."""
    require_packages("text", "transformers", "peft")
    turn_hub_kernels_off()
    require_saved_base(run)
    folder = snapshot(base or base_name(run.folder / ADAPTER))
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.absolute().parent))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}.", "give --out a writable place.") from None
    try:
        with quiet():
            try:
                _merge(run, folder, partial := scratch / "model", "cuda" if torch.cuda.is_available() else "cpu")
            except torch.cuda.OutOfMemoryError:
                _merge(run, folder, partial := scratch / "model", "cpu")
        for name in (*result_paths(run.folder), SPLIT_KEYS):  # with the tokenizer and the generation config
            if Path(name).parts[0] != ADAPTER and (run.folder / name).is_file():
                (partial / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(run.folder / name, partial / name)
        shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # safetensors ignores the umask
        partial.rename(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise KilnError(
            f"cannot write {out}: {first_line(error)}", "free some space, or choose another --out."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _merge(run: TrainedRun, base: Path, folder: Path, device: str) -> None:
    import transformers

    adapter = run.folder.absolute() / ADAPTER
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder.absolute(), trust_remote_code=False)
        model = lora.adapted(base, adapter, dtype="auto", device=device)
    except torch.cuda.OutOfMemoryError:
        raise
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load the model in {run.folder}: {first_line(error)}", COPY_AGAIN) from None
    if not (tokens := _sample(run, tokenizer)):
        raise InputError(f"{run.folder} lacks its tokenizer's vocabulary.", COPY_AGAIN)

    def outputs(model: Any) -> Tensor:
        with in_fp32(model, device):
            return next_token_scores(model, torch.tensor([tokens], device=device)).cpu()

    trained = outputs(model)
    with model.disable_adapter():
        untrained = outputs(model)
    del model

    def merged_in(dtype: torch.dtype | str) -> float:
        lora.save_merged(base, adapter, folder, dtype=dtype, device=device, pad_token_id=tokenizer.pad_token_id)
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        return drift(outputs(saved), trained, untrained)

    if (found := merged_in("auto")) <= MOST_DRIFT:
        return
    lora.require_room_for_fp32((folder / WEIGHTS).stat().st_size // 2, "use the adapter unmerged, or another machine.")
    (folder / WEIGHTS).unlink()
    if (left := merged_in(torch.float32)) > MOST_DRIFT:
        cause = f"merged, the model's outputs are off by {left:.0%} of what the adapter changes."
        raise KilnError(cause, f"use the adapter unmerged: {adapter}")
    print_stderr(f"the model is saved in fp32: half precision was off by {found:.0%} of what the adapter changes")


def _sample(run: TrainedRun, tokenizer: Any) -> list[int]:
    """A validation prompt with its answer, if the summary has one. The run's data may be gone."""
    text, longest = _TEXT, min(_COMPARED_TOKENS, run.description["max_length"])
    if (answers := read_json(run.folder / SUMMARY).get("answers")) and tokenizer.chat_template:
        turns = {"user": answers[0]["prompt"][:100], "assistant": answers[0]["after"]}
        text = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns.items()], tokenize=False)
    tokens = tokenizer(text, add_special_tokens=text == _TEXT)["input_ids"]
    return tokens[:1] + tokens[1:][1 - longest :]


@dataclass(frozen=True, kw_only=True)
class Uploaded:
    repository: str
    url: str
    commit: str
    private: bool
    files: list[str]


def upload(run: TrainedRun, repository: str, *, public: bool) -> Uploaded:
    """In one commit, so the repository never has half a model."""
    import huggingface_hub as hub

    address = hub_address()
    _require_no_mirror(address)
    base = _published_base(run)
    files, api = _files_of(run), hub.HfApi(endpoint=hub.constants.ENDPOINT)
    try:
        if base and not run.adapter and not api.repo_exists(base):  # models/bert may have been a folder
            base = None
        files = _checked(_without_local_paths(files, run, base))
        repository = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        found = api.model_info(repository)
        earlier = _replaceable(repository, found, public=public)
        files[_CARD] = _card(run, repository, base).encode()
        changes: list[Any] = [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        changes += [hub.CommitOperationDelete(name) for name in earlier if name not in files]
        commit = api.create_commit(repository, changes, commit_message="Upload the model with torchkiln")
    except KilnError:
        raise
    except Exception as error:  # the types depend on which HTTP library this version of the client uses
        raise _failure(error, repository, address) from None
    url = f"{address}/{repository}"
    return Uploaded(repository=repository, url=url, commit=commit.oid, private=bool(found.private), files=sorted(files))


def _require_no_mirror(address: str) -> None:
    """HF_ENDPOINT is often set for the user, for downloads. The mirror would get the model, and a token that writes."""
    manifest = load_manifest()
    mirrors = [profile.get("models", "") for profile in manifest.mirrors.values()] if manifest else []
    hosts = {urlsplit(each).netloc for each in mirrors} - {"huggingface.co"} | _MIRRORS
    if urlsplit(address).netloc in hosts:
        fix = "put HF_ENDPOINT=https://huggingface.co before the command, on a machine that reaches it."
        raise InputError(f"HF_ENDPOINT is {address}, a mirror for downloads.", fix)


def _published_base(run: TrainedRun) -> str | None:
    """The name on the Hub of the model that it was trained from, if that has one."""
    settings = read_json(run.folder / SETTINGS)
    if run.takes_images:
        name = run.description["model"]  # always a published name; only timm's weights have a tag
        return f"timm/{name}" if "." in name and settings.get("pretrained") else None
    adapter = read_json((run.adapter or run.folder / ADAPTER) / ADAPTER_CONFIG)
    name = str(adapter.get("base_model_name_or_path") or settings.get("model") or "")
    name = published_as(folder)[0] if name and (folder := folder_named(name)) else name
    if name and not looks_like_path(name) and settings.get("pretrained", True):
        return name
    if run.adapter:
        cause = f"{run.name} is an adapter for the local model {name}, which nobody could load from the Hub."
        raise InputError(cause, f"upload the folder that this makes: kiln merge {run.name} --out DIR")
    return None


def _files_of(run: TrainedRun) -> Files:
    """An adapter goes to the top, where PEFT and vLLM look for it."""
    present = {path.name for path in run.folder.iterdir() if path.is_file()}
    if run.task == OWN or run.takes_images:
        names = [name for name in result_paths(run.folder) or [WEIGHTS] if not name.startswith(f"{ADAPTER}/")]
    elif run.adapter:
        names = [*tokenizer_files(present), *{CONFIG} & present]
    else:
        names = files_in(run.folder) + files_for_other_tools(run.folder)
        names += [name for name in result_paths(run.folder) if not name.startswith(f"{ADAPTER}/")]
        if not find_weights_file(present):
            raise InputError(f"{run.name} has no weights.", COPY_AGAIN)
    paths = {name: run.folder / name for name in names if name not in (_CARD, MODEL)}
    if run.adapter:
        own = [run.adapter / ADAPTER_CONFIG, adapter_weights(run.adapter), *run.adapter.glob(ADAPTER_BASE)]
        paths |= {path.name: path for path in own}
    if lacking := [path for path in paths.values() if not os.access(path, os.R_OK)]:
        raise InputError(f"cannot read {lacking[0]}.", COPY_AGAIN)
    described = {key: each for key, each in run.description.items() if key not in ("files", "merged")}
    return {**paths, **({MODEL: json.dumps({"format": FORMAT} | described).encode()} if run.knows_its_data else {})}


def _without_local_paths(files: Files, run: TrainedRun, base: str | None) -> Files:
    """The libraries write into their configs where they loaded from."""
    given = [*read_json(run.folder / SETTINGS).values(), str(run.folder.absolute()), os.path.expanduser("~/")]  # noqa: PTH111
    places = tuple(each for each in given if isinstance(each, str) and each.startswith("/") and each != "/")

    def cleaned(found: dict[str, Any]) -> dict[str, Any]:
        return {
            key: each
            for key, each in found.items()
            if not isinstance(each, str) or not (_NAMES_A_PLACE.search(key) or each.startswith(places))
        }

    own = {ADAPTER_CONFIG: {"base_model_name_or_path": base}, MODEL: {} if run.takes_images else {"model": base}}
    own[ADAPTER_BASE] = {"folder": None}
    result = dict(files)
    for name, content in files.items():
        if name in own or name.endswith(("config.json", "special_tokens_map.json")):
            try:
                found = json.loads(content if isinstance(content, bytes) else content.read_bytes(), object_hook=cleaned)
                result[name] = (json.dumps(found | own.get(name, {}), indent=2) + "\n").encode()
            except (ValueError, TypeError):
                raise InputError(f"{name} of {run.name} is damaged.", COPY_AGAIN) from None
    return result


def _checked(files: Files) -> Files:
    secrets = Secrets([], os.environ)
    for name, content in files.items():
        if isinstance(content, Path):
            content = content.read_bytes() if content.stat().st_size < _LARGEST_TEXT else b""
        is_credential = any(CREDENTIAL_FILE.fullmatch(part) for part in name.split("/"))
        if is_credential or secrets.find(content) or secrets.find_by_shape(content):
            raise InputError(
                f"the model's {name} holds a secret, so nothing was uploaded.", "remove it from that file."
            )
    return files


def _replaceable(repository: str, found: Any, *, public: bool) -> list[str]:
    """The files of an earlier model. One that stayed, such as an adapter's config, would be loaded with the new one."""
    if not found.private and not public:
        raise InputError(f"{repository} exists, and is public.", "add --public, or choose another name.")
    names = {file.rfilename for file in found.siblings or ()} - {".gitattributes", _CARD}
    if names and _TAG not in (found.tags or ()):
        raise InputError(f"{repository} holds files that torchkiln did not upload.", "choose another name.")
    weights = [
        name for name in names if re.fullmatch(r"(adapter_|pytorch_)?model[-.\w]*\.(safetensors|bin|json)", name)
    ]
    return sorted({*weights, *tokenizer_files(names), *{CONFIG, ADAPTER_CONFIG, ADAPTER_BASE} & names})


def _failure(error: Exception, repository: str, address: str) -> KilnError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if type(error).__name__ == "HFValidationError":
        return InputError(f"{shown(repository)} is not a repository's name.", "write it as USER/NAME.")
    if type(error).__name__ == "OfflineModeIsEnabled":
        return InputError("HF_HUB_OFFLINE is set.", "unset it.")
    if status in (401, 403):
        fix = "set HF_TOKEN to a token that may write to that account's models, or run `hf auth login`."
        return InputError(f"{address} does not let you write to {repository} (HTTP {status}).", fix)
    why = f"HTTP {status}" if status else type(error).__name__
    said = f": {message}" if (message := getattr(error, "server_message", None)) else ""
    fix = "check the network, and run the command again; weights that have arrived are not sent twice."
    return KilnError(f"cannot upload to {repository} at {address} ({why}{said}).", fix)


def _card(run: TrainedRun, repository: str, base: str | None) -> str:
    """It says nothing of the data but its size: a file's name or a sample may be private."""
    from huggingface_hub import ModelCardData

    is_text = not run.takes_images and run.task != OWN
    pipeline = "text-generation" if run.task in LANGUAGE_MODELING else f"{run.task.partition('-')[0]}-classification"
    metadata = ModelCardData(
        base_model=base,
        library_name=("peft" if run.adapter else "transformers") if is_text else None,
        pipeline_tag=None if run.task == OWN else pipeline,
        tags=[_TAG],
    )
    origin = f", from `{base}`" if base else ""
    lines = [f"---\n{metadata.to_yaml()}\n---\n", f"# {repository.rpartition('/')[2]}\n"]
    lines.append(f"{'A PEFT adapter' if run.adapter else 'A model'} for the task `{run.task}`{origin}.\n")
    if run.task != OWN:
        command = f"chat {repository}" if run.task in CHAT else f"predict {repository} INPUT"
        lines += ["## Usage\n", f"With torchkiln:\n\n```sh\nkiln {command}\n```\n"]
    if is_text and (run.task in LANGUAGE_MODELING or not run.adapter):
        code = f'from transformers import pipeline\n\npipe = pipeline("{pipeline}", model="{repository}")'
        lines.append(f"With Transformers:\n\n```python\n{code}\n```\n")
    summary, settings = read_json(run.folder / SUMMARY), read_json(run.folder / SETTINGS)
    shown = (*_SHOWN_SETTINGS, "lora_rank") if settings.get("lora") else _SHOWN_SETTINGS
    training = {key: summary.get(key) for key in ("train_samples", "steps")} | {key: settings.get(key) for key in shown}
    results = {key: each for key, each in summary.items() if key.startswith(("val_", "test_"))}
    return "\n".join([*lines, *_table("Results", "Metric", results), *_table("Training", "Setting", training)])


def _table(title: str, heading: str, values: dict[str, Any]) -> Iterator[str]:
    shown = {key: f"{each:.4g}" if isinstance(each, float) else each for key, each in values.items()}
    if rows := [f"| `{key}` | {each} |" for key, each in shown.items() if isinstance(each, int | str)]:
        yield from (f"## {title}\n", f"| {heading} | Value |", "| --- | --- |", *rows, "")
