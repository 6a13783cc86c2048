"""A stored run resumes on the samples that it began with, though a new run would read its data otherwise."""

import json
from pathlib import Path

import pytest

from kiln.migrations.data import stored_spec
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from tests.released import datasets
from tests.runtime.chat import chat_model

RUNS = json.loads(Path(__file__).with_name("data-facts.json").read_text())
"""What each release recorded when it trained on each of `datasets`. Never make it again."""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_reads_its_data_as_it_began(name, llama, tmp_path):
    facts, run = RUNS[name]["facts"], tmp_path / "run"
    for folder in (run, tmp_path / "data"):
        folder.mkdir()
    (run / "events.jsonl").write_text(json.dumps({"event": "data", "rows": {"encoding": RUNS[name].get("encoding")}}))
    model = {"model": llama, "max_length": 64} if facts["--max-length"] else {"model": "small-cnn", "image_size": 8}
    settings = Settings(**getattr(datasets, name.split()[1])(tmp_path / "data"), **model)
    identity = {"facts": facts}
    for _ in ("migrated", "stored"):
        (run / "identity.json").write_text(json.dumps(identity))
        task, filled = open_task(settings, stored_spec(run, settings))
        for key in ("classes", "training data", "validation data"):
            assert task.identity()[key] == facts[key]
        assert (filled.objective, filled.flip) == (facts["--objective"], facts["--flip"])
        identity = {"facts": task.identity(), "data": task.selection.spec.to_json()}
