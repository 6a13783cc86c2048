"""Regression on sentence pairs, against Transformers' Trainer: `python -m benchmarks.sentence_pairs [STSB]`.

STSB has train.csv and dev.csv as published: no header, two sentences and a score. Without it, the data is generated.
`train` gets no tuning flags. Trainer gets the hyperparameters that `train` chose, and is otherwise as it comes.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import run

MODEL = "distilbert/distilbert-base-uncased"
_WORDS = [
    "a",
    "the",
    "man",
    "woman",
    "dog",
    "cat",
    "plays",
    "eats",
    "rides",
    "sees",
    "guitar",
    "bread",
    "horse",
    "ball",
    "red",
    "small",
    "quickly",
    "today",
]


def write_stand_in(folder: Path) -> Path:
    """The score is the share of words that the two sentences have in common."""
    folder.mkdir()
    rng = random.Random(0)
    for name, rows in (("train", 5749), ("dev", 1500)):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            for _ in range(rows):
                first, kept = rng.choices(_WORDS, k=rng.randint(5, 25)), rng.random()
                second = [word if rng.random() < kept else rng.choice(_WORDS) for word in first]
                csv.writer(file).writerow([" ".join(first), " ".join(second), f"{5 * kept:.2f}"])
    return folder


def with_trainer(data: Path, settings: dict) -> float:
    import torch
    import transformers
    from scipy.stats import spearmanr

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def read(name: str) -> list[dict]:
        with (data / name).open(encoding="utf-8", newline="") as file:
            return [{**tokenizer(one, other), "labels": float(score)} for one, other, score in csv.reader(file)]

    transformers.set_seed(settings["seed"])
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=settings["batch_size"],
        per_device_eval_batch_size=settings["batch_size"],
        num_train_epochs=settings["epochs"] or 1,
        max_steps=settings["max_steps"] or -1,
        learning_rate=settings["lr"],
        lr_scheduler_type=settings["schedule"],
        warmup_steps=settings["warmup"],
        weight_decay=settings["weight_decay"],
        max_grad_norm=settings["max_grad_norm"],
        seed=settings["seed"],
        eval_strategy="epoch",
        report_to="none",
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1),
        arguments,
        train_dataset=read("train.csv"),
        eval_dataset=read("dev.csv"),
        processing_class=tokenizer,
        compute_metrics=lambda found: {"spearman": spearmanr(found.predictions.ravel(), found.label_ids)[0]},
    )
    trainer.train()
    return max(entry["eval_spearman"] for entry in trainer.state.log_history if "eval_spearman" in entry)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, metavar="STSB")
    parser.add_argument("--epochs", help="for a shorter run")
    parser.add_argument("--as-trainer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_trainer:
        print(f"\n{with_trainer(arguments.data, json.loads(arguments.as_trainer.read_text()))}")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = arguments.data.absolute() if arguments.data else write_stand_in(folder / "data")
        run([sys.executable, "-m", "kiln", "fetch", MODEL], cwd=folder, HF_HUB_OFFLINE="0")
        shorter = ["--epochs", arguments.epochs] * bool(arguments.epochs)
        ours = run([sys.executable, "-m", "kiln", "train", "--data", data, "--out=run", "--json", *shorter], cwd=folder)
        peer = run([sys.executable, "-m", __spec__.name, data, "--as-trainer=run/settings.json"], cwd=folder)
    summary = json.loads(ours.output)
    plan = {key: summary["plan"][key]["value"] for key in ("device", "precision")}
    report = {
        "train": {"spearman": round(summary["val_spearman"], 4), "seconds": round(ours.seconds, 1), **plan},
        "Trainer": {"spearman": round(float(peer.output.split()[-1]), 4), "seconds": round(peer.seconds, 1)},
        "time_ratio": round(ours.seconds / peer.seconds, 3),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
