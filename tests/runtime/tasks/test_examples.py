"""The example tasks, on generated data. Tiny random models stand in for the hub's."""

import json
import random
import shutil
import string

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from kiln.settings import Settings
from kiln.tasks.builtin import load_task
from kiln.trainer.fit import fit
from tests.runtime.inference.runs import WORDS, text_run
from tests.runtime.training import CPU, RUNTIME, read_events

pytestmark = pytest.mark.ci


@pytest.fixture
def train(tmp_path, monkeypatch):
    def train(name, variables=None, **settings):
        for key, value in (
            {"DATA": tmp_path, "MODEL": tmp_path / "model", "WEIGHTS": "none"} | (variables or {})
        ).items():
            monkeypatch.setenv(key, str(value))
        task = load_task(RUNTIME.parent / "examples" / f"{name}.py")
        return task, fit(task, Settings(out=tmp_path / "run", workers=0, channels_last=False, **settings), CPU)

    return train


def with_model(folder, kind, config):
    text_run(folder / "model", "text-classification")
    torch.manual_seed(0)
    kind(config).save_pretrained(folder / "model")


def bert(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with_model(folder, transformers.BertModel, transformers.BertConfig(vocab_size=len(WORDS), **sizes))


def words(rng, letters=string.ascii_lowercase):
    return rng.choices(letters, k=rng.randint(2, 8))


def test_named_entities(train, tmp_path):
    rng, tags = random.Random(0), {"a": "B-person", "b": "B-place"}
    for name in ("train", "dev"):
        sentences = ["\n".join(f"{word}\t{tags.get(word, 'O')}" for word in words(rng, "abcdef")) for _ in range(50)]
        (tmp_path / f"{name}.conll").write_text("\n\t\n".join(sentences))
    bert(tmp_path)
    task, summary = train("named_entities", lr=0.02, epochs=6)
    assert summary["val_f1"] == 1
    found = transformers.pipeline("token-classification", str(tmp_path / "run"))("c a d b")
    assert [(each["word"], each["entity"]) for each in found] == list(tags.items())
    task.tags = ["B-x", "I-x", "I-y", "O"]  # of three entities, the one that is cut short does not count
    assert task.entity_f1([[0, 3, 3, 0, 2]], [[0, 1, 3, 0, 2]]) == pytest.approx(2 / 3)


@pytest.mark.release
def test_seq2seq(train, tmp_path):
    rng = random.Random(0)
    for name, count in (("train", 64), ("dev", 5)):
        rows = [{"source": " ".join(words(rng)), "target": "o k a y [END]"} for _ in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ids = {"vocab_size": len(WORDS), "decoder_start_token_id": 0, "eos_token_id": 2}
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0, **ids)
    with_model(tmp_path, transformers.T5ForConditionalGeneration, config)
    _, summary = train("seq2seq", lr=0.05, epochs=6, micro_batch_size=8)
    assert summary["val_chrf"] > 0.1
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run")
    assert [WORDS[token] for token in model.generate(torch.tensor([[5, 6]]), max_new_tokens=9)[0][1:-1]] == list("okay")


@pytest.mark.release
def test_embeddings(train, tmp_path):
    rng, halves = random.Random(0), ("abc", "xyz")
    for name in ("train", "dev"):
        pairs = [(rng.choice(halves), rng.choice(halves)) for _ in range(100)]
        rows = [
            f"{' '.join(words(rng, one))},{' '.join(words(rng, other))},{5 * (one == other)}" for one, other in pairs
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(rows))
    bert(tmp_path)
    assert train("embeddings", lr=0.02, epochs=5)[1]["val_pearson"] > 0.95


def square(rng, size):
    """A dark image with a bright square, and the square's box."""
    pixels, (left, top) = rng.integers(0, 40, (*size, 3), np.uint8), rng.integers(0, 16, 2).tolist()
    pixels[top : top + 24, left : left + 24] = 255
    return pixels, [left, top, 24, 24]


@pytest.mark.release
def test_segmentation(train, tmp_path):
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (tmp_path / "train" / folder).mkdir(parents=True)
    for number in range(8):
        pixels, _ = square(rng, (48, 40 + number))
        mask = (pixels[..., 0] == 255).astype(np.uint8)
        mask[-3:] = 255
        Image.fromarray(pixels).save(tmp_path / f"train/images/{number}.jpg")
        Image.fromarray(mask).save(tmp_path / f"train/masks/{number}.png")
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    _, summary = train("segmentation", {"CLASSES": 2, "SIZE": 48}, max_steps=6, eval_every=6, lr=0.01)
    losses = [event["loss"] for event in read_events(tmp_path / "run", "step")]
    assert (losses[-1] < losses[0] * 0.7, 0 < summary["val_miou"] <= 1) == (True, True)


@pytest.mark.release
def test_detection(train, tmp_path):
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
        for number in range(3):
            pixels, box = square(rng, (48, 48 + 4 * number))
            Image.fromarray(pixels).save(tmp_path / split / f"{number}.png")
            coco["images"].append({"id": number, "file_name": f"{number}.png"})
            coco["annotations"] += [
                {"id": 2 * number + at, "image_id": number, "category_id": 1, "bbox": box} for at in range(number)
            ]
        (tmp_path / f"{split}.json").write_text(json.dumps(coco))  # with no box, one, and two
    _, summary = train("detection", max_steps=1, batch_size=2, micro_batch_size=2)
    assert (summary["metric"], summary["val_loss"], summary["val_samples"]) == ("val_map", None, 3)
    assert 0 <= summary["val_map"] <= 1
    assert read_events(tmp_path / "run", "step")[0]["loss"] > 0
