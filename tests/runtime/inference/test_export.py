import json

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import tokenizers
import torch

from kiln.inference import export as exporters
from kiln.inference import export as graph
from tests.runtime.inference.runs import CLASSES, describe, image_run, kiln

TASK = """
import torch
from kiln.tasks import Sample, Task

class Points:
    def __len__(self):
        return 4

    def load(self, index, rng):
        return Sample({{"labels": rng.integers(2, size=()), "x": rng.normal(size=(40, 40)).astype("float32")}})

class Mine(Task):
    train_set = Points()

    def build_model(self):
        print("building")
        return torch.nn.Linear(40, 40)

    def prepare(self, batch):
        return {{"labels": batch["labels"].float(), "x": batch["x"].mul_(2)}}

    def forward(self, model, batch):
        y = model(batch["x"])
        return {result}

    def loss(self, outputs, batch):
        return outputs.sum(1)

task = Mine()
"""


def own_run(tmp_path, result):
    (file := tmp_path / "mine.py").write_text(TASK.format(result=result))
    run = describe(tmp_path / "run", {"task": "own"}, task=str(file))
    safetensors.torch.save_file(torch.nn.Linear(40, 40).state_dict(), run / "model.safetensors")
    return run


def export(capfd, run, file):
    status, out, err = kiln(capfd, "export", run, "--onnx", file, "--json")
    assert (status, err.replace("building\n", "")) == (0, "")
    report, session = json.loads(out), onnxruntime.InferenceSession(file)
    assert report["max_difference"] < 1e-3
    return report, session, session.get_modelmeta().custom_metadata_map


@pytest.fixture(params=list(exporters.available()))
def each_exporter(request, monkeypatch):
    chosen = {request.param: exporters.available()[request.param]}
    monkeypatch.setattr(exporters, "available", lambda: chosen)


def test_images_carry_their_labels_and_preprocessing(each_exporter, tmp_path, capfd):
    report, session, metadata = export(capfd, image_run(tmp_path / "run"), tmp_path / "new/model.onnx")
    assert report["inputs"] == {"pixels": ["batch", 3, 32, 32]}
    assert session.run(["logits"], {"pixels": np.zeros((7, 3, 32, 32), np.float32)})[0].shape == (7, 3)
    assert json.loads(metadata["labels"]) == CLASSES
    assert json.loads(metadata["preprocessing"])["std"] == [0.2, 0.3, 0.4]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.onnx"]


def test_a_text_classifier_s_file_alone_agrees_with_predict(classifier, tmp_path, capfd):
    report, session, metadata = export(capfd, classifier, tmp_path / "model.onnx")
    assert report["inputs"] == {"input_ids": ["batch", "sequence"], "attention_mask": ["batch", "sequence"]}
    texts = ["a b c", "d", "e f " * 20, "g h"]
    rows = tokenizers.Tokenizer.from_str(metadata["tokenizer"]).encode_batch(texts)
    feed = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
    found = torch.tensor(session.run(None, feed)[0]).softmax(1)
    answers = json.loads(kiln(capfd, "predict", classifier, *texts, "--device=cpu", "--json")[1])
    expected = [[answer["probabilities"][label] for label in json.loads(metadata["labels"])] for answer in answers]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.ci
def test_a_language_model_takes_any_length(language_model, tmp_path, capfd):
    _, session, _ = export(capfd, language_model, tmp_path / "model.onnx")
    for shape in (1, 1), (4, 30):
        feed = dict.fromkeys(["input_ids", "attention_mask"], np.ones(shape, np.int64))
        assert session.run(["logits"], feed)[0].shape == (*shape, 29)


def test_a_custom_task_takes_only_the_fields_that_it_reads(each_exporter, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(graph, "_LARGEST_FILE", 0)
    run = own_run(tmp_path, "{'scores': y.reshape(batch['x'].shape[0], -1), 'x': y.sum(1)}")
    report, _, _ = export(capfd, run, tmp_path / "model.onnx")
    assert (report["inputs"], report["outputs"]) == ({"x": ["batch", 40, 40]}, ["scores", "x_output"])
    assert report["files"] == [str(tmp_path / "model.onnx"), str(tmp_path / "model.onnx.data")]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("torch.linalg.eigvalsh(y)", "linalg_eig"),
        ("y + torch.rand_like(y)", "differs from torch"),
        pytest.param(
            "y if y.sum() < 1e9 else -y",
            "data-dependent control flow",
            marks=pytest.mark.skipif(torch.__version__ < "2.6", reason="tracing cannot see a branch"),
        ),
    ],
)
def test_a_failure_is_named_and_keeps_the_earlier_file(tmp_path, capfd, result, message):
    (out := tmp_path / "out").mkdir()
    # Only an export of torchkiln's, known by this metadata key, may be overwritten.
    earlier = onnx.ModelProto(metadata_props=[{"key": "task", "value": "own"}]).SerializeToString()
    (out / "model.onnx").write_bytes(earlier)
    status, printed, err = kiln(capfd, "export", own_run(tmp_path, result), "--onnx", out / "model.onnx")
    assert (status, printed) == (1, "")
    assert message in err
    assert len(err.replace("building\n", "").splitlines()) == 2
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {"model.onnx": earlier}


def test_a_wrong_output_path_does_not_overwrite_the_weights(tmp_path, capfd):
    weights = image_run(tmp_path / "run") / "model.safetensors"
    before = weights.read_bytes()
    assert kiln(capfd, "export", weights.parent, "--onnx", weights)[0] == 2
    assert weights.read_bytes() == before


def test_a_task_from_a_notebook_cannot_be_built_again(tmp_path, capfd):
    run = describe(own_run(tmp_path, "y"), {"task": "own"}, task=None)
    status, _, err = kiln(capfd, "export", run, "--onnx", tmp_path / "model.onnx")
    assert status == 2
    assert "not defined in a file" in err
