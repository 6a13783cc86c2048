"""The plain library call for each command, as its own documentation shows it: `… peers FUNCTION ARGUMENT…`."""

import csv
import json
import os
import sys
from pathlib import Path

NEW_TOKENS = 16
_BATCH_SIZE = 32


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def read_table(path: str) -> list[dict]:
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def read_lines(path: str) -> list[dict]:
    return list(map(json.loads, Path(path).read_text().splitlines()))


def read_summaries(folder: str) -> list[dict]:
    return [json.loads(path.read_bytes()) for path in Path(folder).glob("*/summary.json")]


def classify_texts(run: str, table: str) -> list[dict]:
    import transformers

    classify = transformers.pipeline("text-classification", run, device=_device())
    return classify([row["text"] for row in read_table(table)], batch_size=_BATCH_SIZE, truncation=True)


def score_texts(run: str, table: str) -> dict:
    from sklearn.metrics import classification_report

    labels, predicted = (
        [row["label"] for row in read_table(table)],
        [row["label"] for row in classify_texts(run, table)],
    )
    return classification_report(labels, predicted, output_dict=True, zero_division=0)


def classify_images(run: str, folder: str) -> tuple[list[int], list[int]]:
    import timm
    import torch
    import torchvision

    name, weights = json.loads(Path(run, "model.json").read_bytes())["model"], f"{run}/model.safetensors"
    model = timm.create_model(name, num_classes=2, checkpoint_path=weights).to(_device()).eval()
    images = torchvision.datasets.ImageFolder(
        folder, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    )
    loader = torch.utils.data.DataLoader(images, _BATCH_SIZE, num_workers=min(8, len(os.sched_getaffinity(0))))
    with torch.inference_mode():
        rows = [row for pixels, _ in loader for row in model(pixels.to(_device())).softmax(1).argmax(1).tolist()]
    return images.targets, rows


def score_images(run: str, folder: str) -> dict:
    from sklearn.metrics import classification_report

    return classification_report(*classify_images(run, folder), output_dict=True, zero_division=0)


def _generator(run: str):
    import transformers

    generate = transformers.pipeline(
        "text-generation", run, device=_device(), dtype="auto" if _device() == "cuda" else "float32"
    )
    generate.tokenizer.padding_side = "left"
    return lambda chats: generate(chats, batch_size=_BATCH_SIZE, max_new_tokens=NEW_TOKENS, do_sample=False)


def answer_prompts(run: str, prompts: str) -> list:
    return _generator(run)([[{"role": "user", "content": line}] for line in Path(prompts).read_text().splitlines()])


def chat(run: str, prompts: str) -> list[dict]:
    generate, turns = _generator(run), []
    for line in Path(prompts).read_text().splitlines():
        turns = generate([*turns, {"role": "user", "content": line}])[0]["generated_text"]
    return turns


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
