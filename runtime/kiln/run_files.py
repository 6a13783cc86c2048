"""The names in a run's folder."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1

SETTINGS = "settings.json"
EVENTS = "events.jsonl"
MEASUREMENTS = "measurements.json"
WEIGHTS = "model.safetensors"
MODEL = "model.json"
SUMMARY = "summary.json"
IDENTITY = "identity.json"
CHECKPOINTS = "checkpoints"
COMPILED = "compile-cache"
DRY_RUN = "dry-run"
MISTAKES = "mistakes.json"
MEMORY_SUMMARY = "out-of-memory.txt"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
WANDB_RUN = "wandb.json"
REPORT = "report.html"
LOG = "kiln.log"
SYNC, SYNC_WORK = "sync.json", ".sync"
PREVIOUS = "previous"
LOCK = ".lock"
FRESH = ".fresh"
JOB = ".kiln-job"
"""Held by a command for all its life. The run's own lock is free while it loads its data or restarts its ranks."""
WRITTEN = ".kiln-files.json"
"""Marks the folder as a run's, and lists the files of its result."""
ADAPTER = "adapter"
ADAPTER_FILES = ("README.md", "adapter_config.json", "adapter_model.safetensors")
STUDY, STUDY_STORE, TRIALS = "study.json", "study.db", "trials"
SENT = ".last-step"
"""In tensorboard/ and in wandb/."""
TENSORBOARD_SUFFIX = ".kiln"


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
