"""Merges the sources of settings (a flag beats a variable, which beats the file), and refuses one with no effect."""

import difflib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.files import marked_encoding
from kiln.migrations import current_settings
from kiln.run_files import FORMAT
from kiln.settings.declaration import DECLARATIONS, Declaration, Job, Settings, flag_of, names_of, variable_of
from kiln.settings.specs import CLASSIFICATION, OBJECTIVE_SPECS, OPTIMIZERS, TOKENS, Target, target_of
from kiln.settings.value_types import BOOLEAN, SOURCES, sources_in
from kiln.system.machine import ALLOCATOR_VARIABLES

FIELD_OF = {spelling: name for name in DECLARATIONS for spelling in names_of(name)}
NEGATIONS = {f"no_{spelling}": name for spelling, name in FIELD_OF.items() if DECLARATIONS[name].kind is BOOLEAN}
"""`--no-pretrained` is also the key `no_pretrained` and the variable KILN_NO_PRETRAINED."""
KEYS = FIELD_OF | NEGATIONS

_ADVICE = {
    "num_train_epochs max_epochs": "use --epochs.",
    "per_device_train_batch_size per_gpu_train_batch_size train_batch_size": (
        "use --batch-size for the global batch size, and --micro-batch-size for the samples per forward pass."
    ),
    "per_device_eval_batch_size eval_batch_size validation_batch_size": "drop it: validation uses the same batches.",
    "gradient_accumulation_steps accumulate_grad_batches grad_accum_steps grad_accum accum_steps": (
        "gradient accumulation is automatic: set the global --batch-size, and --micro-batch-size to limit each pass."
    ),
    "auto_find_batch_size": "drop it: the micro-batch is fitted to the GPU, and halved if memory runs out.",
    "clip": "use --max-grad-norm.",
    "keep": "use --keep-weights.",
    "shard": "use --fsdp.",
    "b": "use --batch-size.",
    "wd": "use --weight-decay.",
    "warmup_ratio": "use --warmup.",
    "warmup_epochs": "use --warmup for a fraction of the run, or --warmup-steps.",
    "lr_scheduler_type sched": "use --schedule cosine, linear or constant.",
    "gradient_clip_val clip_grad clip_norm": "use --max-grad-norm.",
    "optim opt": "use --optimizer.",
    "adam_beta1 adam_beta2 adam_epsilon momentum": "write a --task with your own build_optimizer.",
    "model_ema model_ema_decay ema_decay": "use --ema with the decay, such as --ema 0.999.",
    "early_stopping_patience early_stopping": "use --patience.",
    "load_best_model_at_end": "drop it: --keep-weights best is the default.",
    "metric_for_best_model eval_metric monitor greater_is_better": "use --metric NAME, min:NAME or max:NAME.",
    "label_smoothing_factor smoothing": "use --label-smoothing.",
    "train_sampling_strategy": "use --group-by-length or --no-group-by-length.",
    "bf16": "use --precision bf16, which is the default where the GPU has it.",
    "fp16": "use --precision fp16.",
    "amp amp_dtype mixed_precision": "mixed precision is on by default; --precision chooses bf16, fp16 or fp32.",
    "torch_compile torchcompile": "use --compile on.",
    "grad_checkpointing activation_checkpointing": "use --gradient-checkpointing on.",
    "save_steps recovery_interval save_strategy": "use --checkpoint-every, with a number of steps or a time.",
    "save_total_limit checkpoint_hist save_top_k": "use --keep-checkpoints.",
    "resume resume_from_checkpoint ckpt_path": "drop it: the same command resumes from the last checkpoint in --out.",
    "overwrite_output_dir": "use --fresh.",
    "output default_root_dir experiment run_name": "use --out.",
    "max_time": "use --time-limit.",
    "fast_dev_run": "use train --dry-run.",
    "full_determinism": "use --deterministic.",
    "do_train do_eval": "drop it: train also validates, and kiln eval only evaluates.",
    "eval_strategy evaluation_strategy eval_steps val_check_interval": (
        "use --eval-every, with a number of steps or a time. By default, validation follows each epoch."
    ),
    "do_predict test_file": "use --test to score a test set, or kiln predict --out FILE.csv for predictions.",
    "problem_type do_regression": "use --objective.",
    "logging_steps log_every_n_steps log_interval": "drop it: every step is logged to events.jsonl.",
    "report_to logger log_wandb": "use --tensorboard, --wandb PROJECT or --metrics-port.",
    "model_name_or_path model_name initial_checkpoint": "use --model.",
    "data_dir train_dir train_file dataset dataset_name": "use --data, with a path, s3://… or hf://datasets/….",
    "validation_file validation_dir val_split": "use --val.",
    "text_column_name text_column_names dataset_text_field": "use --text-column, and --pair-column for a second text.",
    "label_column_name": "use --label-column.",
    "num_classes num_labels": "drop it: the classes are read from the dataset.",
    "max_seq_length block_size cutoff_len": "use --max-length.",
    "img_size input_size": "use --image-size.",
    "hflip": "use --flip on or off.",
    "reprob": "use --erase.",
    "no_aug": "use --augment none --flip off.",
    "use_peft": "use --lora.",
    "lora_r": "use --lora-rank.",
    "lora_target_modules lora_target target_modules": "use --lora-targets.",
    "load_in_4bit quantization_bit bnb_4bit_quant_type": "use --quantize nf4.",
    "assistant_only_loss completion_only_loss": "drop it: for conversations, the loss is on the assistant's tokens.",
    "padding_free": "drop it: conversations are packed with no padding.",
    "chat_template_path template": "use --chat-template.",
    "beta pref_beta": "use --dpo-beta.",
    "dataloader_num_workers": "use --workers.",
    "dataloader_pin_memory pin_mem": "use --pin-memory on.",
    "devices gpus num_gpus num_processes processes": "every visible GPU is used; --nproc-per-node N uses fewer.",
    "strategy deepspeed": "DDP is the default on several GPUs; --fsdp shards the model.",
    "num_nodes nnodes": "drop it: the nodes are read from Slurm's, Kubernetes' or torchrun's variables.",
    "ddp_timeout": "use --peer-timeout.",
    "accelerator use_cpu no_cuda": "use --device.",
}
EQUIVALENTS = {option: advice for options, advice in _ADVICE.items() for option in options.split()}

_LONGEST_ALIAS = 1_000
_LARGEST_BYTES = 2**20
_DEEP_KEY = r"(?m)^(?:[^.=#\n,]*\.){100}"
_EXAMPLE = "write one setting a key, such as epochs and batch_size, with no sections."

_JOBS = {
    "images": (Job.IMAGE_FOLDERS, "images in class folders"),
    "image table": (Job.IMAGE_TABLE, "images"),
    "text": (Job.TEXT, "text"),
    "own": (Job.OWN_TASK, "a task of your own"),
}


def normalized(written: str) -> str:
    """`--Batch-Size` is `batch_size`."""
    return written.strip().lstrip("-").replace("-", "_").lower()


def equivalent_of(written: str) -> str | None:
    return EQUIVALENTS.get(normalized(written))


def ignored_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """KILN_* variables that are named after those options, each with its advice."""
    return {variable_of(option): advice for option, advice in EQUIVALENTS.items() if environ.get(variable_of(option))}


def read_config(path: Path) -> dict[str, str]:
    """A key whose value is null or empty is left out."""
    document = read_document(path, "--config")
    if not document or not isinstance(document, dict):
        raise InputError(f"{path} does not hold keys and values.", _EXAMPLE)
    for key, value in document.items():
        if key == "data" and isinstance(value, list) and all(isinstance(each, str) for each in value):
            document[key] = "\n".join(value)  # as when --data is repeated
        elif isinstance(value, dict | list):
            raise InputError(f"{key!r} in {path} holds a section or a list, not one value.", _EXAMPLE)
    return {key: str(value) for key, value in document.items() if value not in (None, "")}


def read_document(path: Path, flag: str) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", f"give {flag} the path of a file.") from None
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB.", f"check that it is the file that {flag} means.")
    text = content.decode(marked_encoding(content) or "utf-8", "replace").removeprefix("\ufeff")
    document = _parse_config(path, text)
    if "\ufffd" in text and not str(document).isascii():  # comments alone do no harm
        raise InputError(f"{path} is not UTF-8.", "save it as UTF-8.")
    return document


def _parse_config(path: Path, text: str) -> object:
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise InputError(f"the name of {path} does not tell its format.", f"end it in one of {', '.join(_PARSERS)}.")
    try:
        return parser(text)
    except ValueError as error:
        fix = "save it as UTF-8." if "\ufffd" in text else "correct the file at that place."
        raise InputError(f"cannot parse {path}: {error}.", fix) from None
    except RecursionError:
        raise InputError(f"cannot parse {path}: it is nested too deeply.", _EXAMPLE) from None


def _parse_toml(text: str) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    if re.search(_DEEP_KEY, text):  # tomllib's time and memory grow with the square of its parts
        raise RecursionError
    return tomllib.loads(text)


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _parse_yaml(text: str) -> object:
    import yaml

    class Loader(yaml.BaseLoader):
        """Keeps the text as written: YAML's own types would read `seed: 010` as 8 and `out: 1.10` as 1.1."""

        def construct_object(self, node: Any, deep: bool = False) -> Any:
            is_text = isinstance(node, yaml.ScalarNode)
            if node in self.constructed_objects and not (is_text and len(node.value) < _LONGEST_ALIAS):
                raise ValueError("an alias can stand only for one short value")  # nested, they grow without limit
            if isinstance(node, yaml.MappingNode):
                _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            is_null = is_text and not node.style and node.value in ("", "~", "null", "Null", "NULL")
            return None if is_null else super().construct_object(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{error.problem} (line {error.problem_mark.line + 1 if error.problem_mark else 1})") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}


def applicable_to(kind: str, settings: Settings) -> Settings:
    job, what = _JOBS[kind]
    # Every settings.json has classification, whatever was run; and class folders suit any objective of classes.
    fits = settings.objective == CLASSIFICATION or (kind == "images" and target_of(settings.objective) == Target.CLASS)
    given = replace(settings, objective=None) if fits else settings
    _require_effect(given, lambda declared: job in declared.applies_to, what)
    if spec := OBJECTIVE_SPECS.get(settings.objective or ""):
        if kind == "image table" and spec.target in TOKENS:
            raise InputError(f"--objective {settings.objective} is for text, and the data is images.", "drop it.")
        _require_effect(settings, lambda declared: spec.target in declared.targets, spec.title)
    if settings.quantize or (spec and spec.needs_lora):
        settings = replace(settings, lora=True)
    if not settings.lora:
        _require_effect(settings, lambda declared: not declared.needs_lora, "a run without --lora", "add --lora.")
    return with_text_model(settings) if kind == "text" else settings


def with_text_model(settings: Settings) -> Settings:
    return replace(settings, model=settings.model or OBJECTIVE_SPECS[settings.objective or CLASSIFICATION].text_model)


def _require_effect(
    settings: Settings, applies: Callable[[Declaration], bool], what: str, fix: str = "drop it."
) -> None:
    for name, declared in sorted(DECLARATIONS.items()):
        if not applies(declared) and getattr(settings, name) != (default := getattr(Settings, name)):
            raise InputError(f"{flag_of(f'no_{name}' if default is True else name)} has no effect on {what}.", fix)


def resolve_settings(flags: Mapping[str, str], environ: Mapping[str, str], config: Path | None = None) -> Settings:
    values = values_given(flags, environ, config)
    settings = replace(_defaults_for(values), **values)
    for flag in ("--val", "--test", "--images"):
        if getattr(settings, flag[2:]) and not settings.data:
            raise InputError(f"{flag} is given without --data.", f"add --data PATH, or drop {flag}.")
    if settings.out and settings.out.parts[:1] == ("s3:",):
        raise InputError("--out is a folder on this machine, not a bucket.", "give the bucket's address to --sync.")
    if settings.sync and any(f"{settings.sync}/".startswith(f"{each.place}/") for each in sources_in(settings.data)):
        raise InputError("--sync lies within --data, and would become part of it.", "give --sync another address.")
    return applicable_to("own", settings) if settings.task else settings


def values_given(flags: Mapping[str, str], environ: Mapping[str, str], config: Path | None) -> dict[str, Any]:
    values = _from_torch_variables(environ)
    values |= _from_file(config) if config else {}
    values |= _from_variables(environ)
    return values | _parse_all((name, text, flag_of(name)) for name, text in flags.items())


def settings_from_keywords(keywords: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    for key in keywords:
        _require_known(key, repr(key))
    return resolve_settings({key: as_text(value) for key, value in keywords.items() if value is not None}, environ)


def as_text(value: object) -> str:
    """A flag that is repeated has a line for each value."""
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def as_variables(flags: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a child needs no flags."""
    overruled = {variable_of(key) for key, name in KEYS.items() if name in flags}
    kept = {variable: text for variable, text in environ.items() if variable not in overruled}
    return kept | {variable_of(name): text for name, text in flags.items()}


def given_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    defaults = _defaults_for(values)
    return {name: value for name, value in values.items() if name in DECLARATIONS and value != getattr(defaults, name)}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if DECLARATIONS[name].kind is BOOLEAN:
            words.append(flag_of(name if value else f"no_{name}"))
        elif DECLARATIONS[name].kind is SOURCES:
            words += [word for line in str(value).split("\n") for word in (flag_of(name), line)]
        else:
            words += [flag_of(name), ("on" if value else "off") if isinstance(value, bool) else str(value)]
    return words


def _defaults_for(values: Mapping[str, Any]) -> Settings:
    return Settings(
        weight_decay=OPTIMIZERS.get(values.get("optimizer", ""), OPTIMIZERS[Settings.optimizer]).weight_decay
    )


def _require_known(key: str, source: str) -> None:
    if key not in KEYS:
        near = difflib.get_close_matches(key, [each for name in DECLARATIONS for each in names_of(name)], n=1)
        fix = f"did you mean {near[0]}?" if near else f"use these keys: {', '.join(DECLARATIONS)}."
        raise InputError(f"{source} is not a setting.", equivalent_of(key) or fix)


def _from_torch_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """PYTORCH_ALLOC_CONF counts as --allocator."""
    options = next(filter(None, map(environ.get, ALLOCATOR_VARIABLES)), None)
    return {"allocator": options} if options else {}


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    # Other KILN_* names are not errors: Kubernetes makes some for any service that is called kiln.
    return _parse_all((key, text, variable_of(key)) for key in KEYS if (text := environ.get(variable_of(key))))


def _from_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    config = read_config(path)
    for written, text in (current_settings(config) if "format" in config else config).items():
        key = normalized(written)
        if key == "format":  # a run folder's settings.json is a valid --config
            if text != str(FORMAT):
                raise InputError(f"{path} has format {text}, and this version reads {FORMAT}.", "use a newer image.")
            continue
        _require_known(key, f"{written!r} in {path}")
        name, value = _parse(key, text, f"{written} in {path}")
        if name in values:
            raise InputError(f"{path} sets {name} twice.", "keep one of the two keys.")
        values[name] = value
    return values


def _parse_all(given: Iterable[tuple[str, str, str]]) -> dict[str, Any]:
    """Takes (key, text, source). Two spellings of a setting must agree, except that a negation wins."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, text, source in given:
        name, value = _parse(key, text, source)
        if values.get(name, value) != value and key not in NEGATIONS:
            raise InputError(f"{sources[name]} and {source} give one setting two values.", "keep one of the two.")
        values[name], sources[name] = value, source
    return values


def _parse(key: str, text: str, source: str) -> tuple[str, Any]:
    name = KEYS[key]
    kind = DECLARATIONS[name].kind
    try:
        value = kind.parse(text.strip())
    except ValueError:
        shown = "what was given" if kind.is_secret or re.search("://.*[@?]", text) else repr(text)
        raise InputError(f"{source} cannot be {shown}.", f"give {kind.expected}.") from None
    return name, (not value if key in NEGATIONS else value)
