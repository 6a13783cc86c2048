"""The reference agrees with the code."""

import json
import os
import re
import signal
from typing import get_args

import pytest

import kiln
from kiln.errors import KilnError
from kiln.settings import Settings
from kiln.signals import Paused, Stopped
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from kiln.trainer.results import _outcome
from tests.runtime.chat import chat_model, write_chats
from tests.runtime.toy import Toy
from tests.runtime.training import CPU
from tools.reference import markup, matrix, pages, run_folder
from torchkiln.matrix.table import Table

RUN_FOLDER_PAGE = (pages.FOLDER / "run-folder.md").read_text(encoding="utf-8")


def test_the_pages_are_up_to_date():
    stale = [path.name for path in pages.stale_pages()]
    assert not stale, f"docs/reference/ differs from the code in {', '.join(stale)}. Run: {pages.COMMAND}"


def test_only_the_text_between_markers_is_replaced():
    page = pages.filled("before\n<!-- generated: a -->\nstale\n<!-- end generated -->\nafter\n", {"a": r"fresh \1"})
    assert page.startswith("before\n") and page.endswith("\nafter\n")
    assert r"fresh \1" in page and "stale" not in page
    with pytest.raises(ValueError, match="markers"):
        pages.filled(page, {"a": "", "b": ""})


def test_help_text_cannot_break_a_table():
    row = markup.table(["x"], [[markup.from_help("--size <N> or `a|b`,\nnot *.py")]]).splitlines()[-1]
    assert row == r"| `--size` &lt;N> or <code>a&#124;b</code>, not \*.py |"


def test_every_table_of_the_matrix_is_listed():
    for model in matrix.TABLES.values():
        for field in model.model_fields.values():
            for kind in (field.annotation, *get_args(field.annotation)):
                assert kind in matrix.TABLES.values() or Table not in getattr(kind, "__mro__", ())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a real run, and all the keys of its summary and of a dry run's."""
    out, before = tmp_path_factory.mktemp("run"), dict(os.environ)
    settings = {"out": out, "epochs": 1, "batch_size": 5, "device": "cpu", "threads": 1}
    try:
        yield out, {*kiln.fit(Toy(), dry_run=True, **settings), *kiln.fit(Toy(), price=1, **settings)}
    finally:
        os.environ.clear()
        os.environ |= before


def first_column(heading):
    section = RUN_FOLDER_PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return {name for cell in re.findall(r"(?m)^\| (`.*?) \|", section) for name in re.findall("`(.*?)`", cell)}


def test_the_files_of_a_real_run_are_listed(run):
    assert {path.name + "/" * path.is_dir() for path in run[0].iterdir()} <= first_column("Files")


def test_the_summary_keys_are_those_of_a_real_run(run, tmp_path):
    chats, model = write_chats(tmp_path / "chats.jsonl"), chat_model(tmp_path / "model")
    tuned = fit(*open_task(Settings(data=chats, test=chats, model=model, max_steps=1, out=tmp_path / "run")), CPU)
    endings = Paused(), Stopped(signal.SIGTERM), KilnError("cause", "fix")
    keys = run[1] | {re.sub(r"^test_(?!samples).*", "test_NAME", key) for key in tuned}
    keys |= {key for ending in endings for key in _outcome(ending)}
    assert {re.sub(r"^val_(?!loss|accuracy|samples).*", "val_NAME", key) for key in keys} | {
        "val_NAME"
    } == first_column("Summary")


def test_the_event_fields_are_those_of_a_real_run(run):
    documented = {event.name: dict(run_folder.stored_fields(event)) for event in run_folder.event_types()}
    records = [json.loads(line) for line in (run[0] / "events.jsonl").read_text().splitlines()]
    assert {"start", "plan", "step", "validation", "resources", "end"} <= {record["event"] for record in records}
    for record in records:
        assert record.keys() == {"event", "time", *documented[record["event"]]}
