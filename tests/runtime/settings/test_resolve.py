from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.errors import InputError
from kiln.observe.events import to_json_text
from kiln.settings import Settings, resolve_settings
from kiln.settings.declaration import variable_of
from kiln.settings.value_types import seconds_of

# A text and the value that it means, unlike the default. A new setting of a kind that is here needs no entry.
EXAMPLES = {
    "data": ("图片", Path("图片")),
    "val": ("held out", Path("held out")),
    "test": ("hf://datasets/a/b@v1/c/", "hf://datasets/a/b@v1/c"),
    "images": ("photos", Path("photos")),
    "optimizer": ("SGD", "sgd"),
    "class_weights": ("balanced", "balanced"),
    "eval_every": ("10m", "10m"),
    **dict.fromkeys(("pair_column", "image_column", "freeze", "metric", "lora_targets", "chat_template"), ("a", "a")),
    **dict.fromkeys(("lora_alpha", "lora_dropout", "dpo_beta"), ("0.5", 0.5)),
    "quantize": ("NF4", "nf4"),
    "optimize": ("on", True),
    "merge": ("false", False),
    **dict.fromkeys(("mixup", "cutmix", "label_smoothing", "ema"), ("0.5", 0.5)),
    "model": ("resnet50", "resnet50"),
    "pretrained": ("false", False),
    "image_size": ("32", 32),
    "out": ("o", Path("o")),
    "epochs": ("3", 3),
    "sample_answers": ("0", 0),
    "max_steps": ("1e3", 1000),
    "batch_size": ("16", 16),
    "lr": ("3e-4", 0.0003),
    "weight_decay": ("0", 0.0),
    "warmup": ("0.5", 0.5),
    "warmup_steps": ("0", 0),
    "schedule": ("Linear", "linear"),
    "augment": ("none", "none"),
    "flip": ("off", False),
    "seed": ("4294967295", 2**32 - 1),
    "deterministic": ("1", True),
    "device": ("cuda:1", "cuda:1"),
    "precision": ("fp16", "fp16"),
    "tf32": ("off", False),
    "cudnn_autotune": ("off", False),
    "channels_last": ("on", True),
    "fused_optimizer": ("no", False),
    "compile": ("on", True),
    "compile_mode": ("max-autotune", "max-autotune"),
    "cuda_graphs": ("on", True),
    "data_on_device": ("off", False),
    "micro_batch_size": ("4", 4),
    "memory_fraction": ("0.5", 0.5),
    "allocator": ("max_split_size_mb:128", "max_split_size_mb:128"),
    "threads": ("2", 2),
    "workers": ("0", 0),
    "prefetch": ("1", 1),
    "pin_memory": ("off", False),
    "objective": ("causal-lm", "causal-lm"),
    "readers": ("processes", "processes"),
    "dry_steps": ("9", 9),
    **dict.fromkeys(("downscale", "first_token_only", "keep_memory", "pixel_cache"), ("off", False)),
    "keep_weights": ("last", "last"),
    "metrics_port": ("8000", 8000),
    "metrics_address": ("0.0.0.0", "0.0.0.0"),
    "tensorboard": ("on", True),
    "wandb": ("team/pets", "team/pets"),
    "notify": ("http://127.0.0.1:9/hook?key=1", "http://127.0.0.1:9/hook?key=1"),
    "sync": ("S3://runs//猫/", "s3://runs/猫"),
    "shutdown_when": ("Ended", "ended"),
    "shutdown_command": ("touch off", "touch off"),
    **dict.fromkeys(("sync_timeout", "stall_timeout"), ("1h", "1h")),
    "price": ("¥1.2", "¥1.2"),
    "prices": ("p.csv", Path("p.csv")),
    "memory": ("aggressive", "aggressive"),
    "cache": ("c", Path("c")),
    "checkpoint_every": ("50", 50),
    "time_limit": ("90", "90s"),
    "peer_timeout": ("1h30m", "1h30m"),
    "join_timeout": ("2 hours", "2 hours"),
    **dict.fromkeys(("text_column", "label_column", "sheet", "encoding"), ("2", "2")),
    **dict.fromkeys(("max_skipped", "color_jitter", "erase", "max_grad_norm"), ("0.5", 0.5)),
    **dict.fromkeys(
        ("max_length", "lora_rank", "patience", "keep_checkpoints", "nproc_per_node", "max_restarts"), ("9", 9)
    ),
    **dict.fromkeys(("header", "group_by_length", "packing", "shared_memory"), ("off", False)),
    **dict.fromkeys(("lora", "dry_run", "fresh", "allow_changes", "fsdp", "gradient_checkpointing"), ("on", True)),
}
TEXTS = {name: text for name, (text, _) in EXAMPLES.items()}
MEANT = Settings(**{name: value for name, (_, value) in EXAMPLES.items()})


def test_a_setting_is_a_flag_a_variable_and_a_key(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("".join(f"{name}: {text}\n" for name, text in TEXTS.items()))
    assert resolve_settings(TEXTS, {}) == MEANT
    assert resolve_settings({}, {variable_of(name): text for name, text in TEXTS.items()}) == MEANT
    assert resolve_settings({}, {}, config) == MEANT


@pytest.mark.parametrize("saved", [MEANT, Settings(), Settings(task=Path("t.py"))])
def test_saved_settings_are_a_config(tmp_path, saved):
    (tmp_path / "settings.json").write_text(to_json_text({"format": 1} | asdict(saved)))
    assert resolve_settings({}, {}, tmp_path / "settings.json") == saved


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    (tmp_path / "c.json").write_text('{"epochs": 1, "seed": 1, "batch-size": 1, "compile": "on"}')
    variables = {"KILN_EPOCHS": "2", "KILN_SEED": "2", "KILN_BATCH_SIZE": "", "KILN_PORT": "tcp://kiln:80"}
    found = resolve_settings({"epochs": "3", "compile": "auto"}, variables, tmp_path / "c.json")
    assert found == Settings(epochs=3, seed=2, batch_size=1)


def test_a_negative_flag_is_a_key_and_a_variable_too(tmp_path):
    (tmp_path / "c.json").write_text('{"no-pretrained": true}')
    assert not resolve_settings({}, {}, tmp_path / "c.json").pretrained
    assert not resolve_settings({}, {"KILN_NO_PRETRAINED": "1"}).pretrained


def test_torchs_own_allocator_variable_stands():
    assert resolve_settings({}, {"PYTORCH_ALLOC_CONF": "a:1"}).allocator == "a:1"
    assert resolve_settings({"allocator": "default"}, {"PYTORCH_ALLOC_CONF": "a:1"}).allocator == "default"


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("epochs", "0", "1 or more"),
        ("epochs", "2.5", "whole number"),
        ("epochs", "inf", "whole number"),
        ("lr", "nan", "above 0"),
        ("lr", "0,001", "such as 0.001"),
        ("seed", "-1", "from 0"),
        ("precision", "fp8", "bf16, fp16, fp32"),
        ("device", "gpu", "cuda:N"),
        ("memory_fraction", "80", "up to 1"),
        ("out", "", "a path"),
    ],
)
def test_a_bad_value_is_quoted_with_its_source_and_the_good_ones(name, text, fix):
    with pytest.raises(InputError) as caught:
        resolve_settings({name: text}, {})
    assert caught.value.cause == f"--{name.replace('_', '-')} cannot be {text!r}."
    assert fix in caught.value.fix


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(list(TEXTS)), st.text(min_size=1) | st.floats().map(str) | st.integers().map(str))
def test_any_text_is_taken_or_refused_by_name(name, text):
    try:
        assert isinstance(resolve_settings({}, {"KILN_DATA": "d", variable_of(name): text}), Settings)
    except InputError as error:
        assert variable_of(name) in error.cause


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5 h", 5400), ("2:00:05", 7205), ("10min", 600)]
)
def test_times_as_people_type_them(text, seconds):
    assert seconds_of(resolve_settings({"time_limit": text}, {}).time_limit) == seconds
