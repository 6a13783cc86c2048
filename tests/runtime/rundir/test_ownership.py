"""A run touches only the files that it made."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.errors import InputError, KilnError
from kiln.run_files import own_paths
from kiln.rundir.manage import delete_job
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.builtin_tasks import settings_for
from tests.runtime.inference.runs import kiln
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, Recorder, contents, stopped_at

MINE = [
    "adapter/notes.txt",
    "checkpoints/my-own.pt",
    "tensorboard/events.out.tfevents.1",
    "wandb/run-1-theirs/log",
    "report.html",
    "mistakes.json",
    "dry-run/notes.txt",
    ".sync/ID",
]


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def mine_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.read_bytes() == b"mine")
    return sorted(str(path.relative_to(folder)) for path in files)


@pytest.fixture
def lora(tmp_path):
    return replace(settings_for("lora", tmp_path), out=tmp_path / "out", epochs=1)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer.json",
        "adapter/adapter_config.json",
        "adapter",
        "model.safetensors",
        "sync.json",
        "compile-cache/x",
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_clash_is_refused_before_training(lora, name, dry_run):
    put(lora.out, name)
    with pytest.raises(InputError, match=f"holds {name.partition('/')[0]}"):
        fit(*open_task(replace(lora, dry_run=dry_run)), CPU, sinks=[heard := Recorder()])
    assert (heard.events, contents(lora.out)) == ([], {Path(name): b"mine"})


def test_a_copy_of_a_runs_settings_is_no_run(tmp_path):
    fit(Toy(), Settings(out=tmp_path / "first"), CPU)
    shutil.copy(tmp_path / "first/settings.json", tmp_path)
    with pytest.raises(InputError, match=r"holds settings\.json"):
        fit(Toy(), Settings(out=tmp_path), CPU)


@pytest.mark.parametrize("has_record", [True, False], ids=["new", "of the first release"])
def test_a_users_files_outlast_a_dry_run_an_extension_a_fresh_start_and_deletion(lora, has_record):
    fit(*open_task(lora), CPU)
    if not has_record:
        (lora.out / ".kiln-files.json").unlink()
    put(lora.out, *MINE)
    for change in ({"dry_run": True}, {"epochs": 2}, {"fresh": True}):
        fit(*open_task(replace(lora, **change)), CPU)
        assert mine_in(lora.out) == sorted(MINE)
    assert (lora.out / "previous/1/adapter/adapter_config.json").exists()
    stopped_at(1, *open_task(replace(lora, fresh=True)))
    assert fit(*open_task(lora), CPU)["status"] == "done"
    delete_job(lora.out)
    assert sorted(str(path.relative_to(lora.out)) for path in lora.out.rglob("*") if path.is_file()) == sorted(MINE)


def test_a_result_that_was_not_announced_overwrites_nothing_and_is_written_later(tmp_path):
    class Noting(Toy):
        def save_model(self, model, folder):
            (folder / "notes.txt").write_text("the task's")

    put(tmp_path, "notes.txt")
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        fit(Noting(), Settings(out=tmp_path), CPU)
    (tmp_path / "notes.txt").rename(tmp_path / "kept.txt")
    assert fit(Noting(), Settings(out=tmp_path), CPU)["status"] == "done"
    assert (mine_in(tmp_path), (tmp_path / "notes.txt").read_text()) == (["kept.txt"], "the task's")


def test_a_report_replaces_only_a_report(tmp_path, capsys):
    fit(Toy(), Settings(out=tmp_path), CPU)
    assert [kiln(capsys, "report", tmp_path)[0] for _ in range(2)] == [0, 0]
    put(tmp_path, "report.html")
    status, _, said = kiln(capsys, "report", tmp_path)
    assert (status, "not a torchkiln report" in said, mine_in(tmp_path)) == (2, True, ["report.html"])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["", ".", "..", "a"]), min_size=1, max_size=3).map("/".join)))
def test_an_edited_record_leads_nowhere_outside(tmp_path_factory, paths):
    folder = tmp_path_factory.getbasetemp() / "edited/run"
    put(folder, "a/a/a")
    (folder / ".kiln-files.json").write_text(str({"format": 1, "result": paths}).replace("'", '"'))
    assert all(folder.resolve() in (folder / path).resolve().parents for path in own_paths(folder))


def test_a_folder_that_vanishes_gets_the_result_all_the_same(tmp_path):
    class Vanishing(Recorder):
        def handle(self, event):
            super().handle(event)
            if event.name == "checkpoint" and event.step == 6:
                shutil.rmtree(tmp_path / "run")

    assert fit(Toy(), Settings(out=tmp_path / "run"), CPU, sinks=[heard := Vanishing()])["status"] == "done"
    assert {"model.safetensors", "model.json"} <= set(map(str, contents(tmp_path / "run")))
    assert any("has been deleted" in event.cause for event in heard.events if event.name == "warning")


@pytest.mark.parametrize("kind", ["tokenizers", "safetensors", "torch", "python"])
def test_each_librarys_full_disk_is_named(tmp_path, kind):
    import safetensors.torch
    import tokenizers
    import torch

    def through_safetensors(model):
        raise safetensors.SafetensorError(f"I/O error: No space left on device (os error {errno.ENOSPC})")

    class Full(Toy):
        def save_model(self, model, folder):
            {
                "tokenizers": lambda model: tokenizers.Tokenizer(tokenizers.models.BPE()).save("/dev/full"),
                "safetensors": through_safetensors,  # it would replace /dev/full, by renaming
                "torch": lambda model: torch.save(torch.zeros(10**6), "/dev/full"),
                "python": lambda model: Path("/dev/full").write_text("x"),
            }[kind](model)

    with pytest.raises(KilnError, match=r"cannot write the result.*the disk is full"):
        fit(Full(), Settings(out=tmp_path), CPU)
    assert fit(Toy(), Settings(out=tmp_path), CPU)["steps"] == 6
