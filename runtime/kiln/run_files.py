"""The file names in a run folder. The reference lists those that have a docstring."""

import json
from pathlib import Path
from typing import Any

from kiln.migrations import current_document

FORMAT = 1

WEIGHTS = "model.safetensors"
"""The trained weights, under the model's own key names. A text model has its config and tokenizer beside them."""
MODEL = "model.json"
"""The model's name, the classes in order, and the preprocessing."""
ADAPTER = "adapter"
"""With `--lora`: the LoRA adapter, in PEFT's format."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_BASE = "kiln-base.json"  # in adapter/: the digest, folder and quantization of its base model
ADAPTER_FILES = ("README.md", ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_BASE)
CHAT_TEMPLATE = "chat_template.jinja"
SUMMARY = "summary.json"
"""How the run ended, with its validation metrics and throughput."""
SETTINGS = "settings.json"
"""The settings, with the task's defaults filled in. `train --config RUN/settings.json` repeats the run."""
EVENTS = "events.jsonl"
"""The run's history, one JSON event per line."""
IDENTITY = "identity.json"
"""The settings and data digests that must match for the run to resume, and under `data` how it is read."""
CHECKPOINTS = "checkpoints"
"""The most recent checkpoints and the best one, each in a folder `step-N`."""
MEASUREMENTS = "measurements.json"
"""The timings of the plan's trial steps, the compile time, and any failure of CUDA graphs."""
MISTAKES = "mistakes.json"
"""A classifier's confusion matrix and its worst misclassified samples, for the report."""
REPORT = "report.html"
"""The page that `kiln report` writes."""
LOG = "kiln.log"
"""The output of a background run, your own command, a hyperparameter search or a trial."""
MEMORY_SUMMARY = "out-of-memory.txt"
"""Written when memory runs out, or nearly does: the error, the memory use and the largest tensors."""
COMPILED = "compile-cache"
"""The code that `torch.compile` generated, which a resume reuses."""
TENSORBOARD = "tensorboard"
"""With `--tensorboard`: TensorBoard's event files."""
TENSORBOARD_SUFFIX = ".kiln"
WANDB = "wandb"
"""With `--wandb`: the local files of Weights & Biases."""
WANDB_RUN = "wandb.json"
"""With `--wandb`: the ID of the W&B run, which a resume continues."""
SENT = ".last-step"  # in tensorboard/ and in wandb/
SYNC = "sync.json"
"""With `--sync`: the bucket's address, and the run's generation there."""
DRY_RUN = "dry-run"
"""The run folder of a `--dry-run`. The real run removes it."""
PREVIOUS = "previous"
"""Earlier runs that `--fresh` moved aside, and files that a later start replaced, each in a numbered folder."""

COMMAND = "kiln-command.json"
"""Of your own command: its arguments without secrets, `train`'s flags, and its summary."""
UNFINISHED = "unfinished"
"""Of a command, after `kiln runs pull`: the files that a crash may have left half-written."""
ATTEMPTS = ".kiln-attempts.json"
"""Of a command: when it ran and crashed in this folder."""
REPORTED = ".kiln-callback.jsonl"
"""Of a command: what its callback has reported since it last started."""
SYNCED_FILES = "files.json"  # in .sync/

STUDY = "study.json"
"""Of `kiln tune`: the search space, each trial's settings and score, and the best trial."""
STUDY_STORE = "study.db"
"""Of `kiln tune`: Optuna's SQLite database."""
TRIALS = "trials"
"""Of `kiln tune`: a numbered run folder for each trial."""

WRITTEN = ".kiln-files.json"
"""Marks the folder as a run folder, and lists the files of the final model."""
LOCK = ".lock"
"""Locked during training, so that two runs cannot use one folder."""
JOB = ".kiln-job"
"""Locked for as long as the command lives, including while it loads data or restarts its ranks."""
FRESH = ".fresh"
"""Records which command applied `--fresh`, so that restarted ranks do not start over again."""
RESERVE = ".kiln-reserve"
"""Holds some space while the run lives, so that its end can be recorded on a full disk."""
KEPT = ".kiln-kept"  # beside a command's folder, or else in it
SYNC_WORK = ".sync"
"""With `--sync`: files that are being uploaded or downloaded."""
DATA_SPEC = "data"  # a key of IDENTITY


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return current_document(path.name, document) if isinstance(document, dict) else {}


def without_data(summary: dict[str, Any]) -> dict[str, Any]:
    """What may go to another service: the sample answers quote the dataset."""
    return {name: value for name, value in summary.items() if name != "answers"}
