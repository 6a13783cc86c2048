"""Run folders and their buckets, as `ae2cd7a` wrote them: each opens, resumes, and keeps what it held."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.faults.runs import Folder
from tests.runtime.commands import kiln, kiln_json

LINE = ["--task=task.py", "--deterministic", "--max-steps=20"]
COMMANDS = {
    "stopped": ["train", *LINE],
    "done": ["train", *LINE],
    "paused-command": ["train", "count.py", "2"],
    "done-command": ["train", "count.py", "1"],
    "study": ["tune", *LINE, "--trials=2"],
    "chat": [
        "train",
        "--data=chats.jsonl",
        "--model=model",
        "--lora",
        "--lora-rank=2",
        "--max-steps=6",
        "--batch-size=2",
    ],
}


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("runs-and-buckets.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_each_folder_is_listed_as_it_was(released):
    found = {
        job["path"]: (job["kind"], job["state"], job["progress"])
        for job in kiln_json("runs", "list", *COMMANDS, cwd=released)
    }
    assert found == {
        "stopped": ("run", "stopped", 9),
        "done": ("run", "done", 20),
        "paused-command": ("command", "stopped", 0),
        "done-command": ("command", "done", 0),
        "study": ("study", "done", 1),
        "chat": ("run", "stopped", 1),
    }


@pytest.mark.ci
@pytest.mark.parametrize("has_folder", [True, False], ids=["from its folder", "from its bucket"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.release] * (name in ("chat", "study"))) for name in COMMANDS]
)
def test_it_goes_on_and_the_old_generation_stays_whole(released, s3, name, has_folder):
    s3.path, address = f"tests/released/{name}", f"s3://tests/released/{name}"
    for key in s3.objects():
        s3.fs.rm_file(f"{s3.path}/{key}")
    s3.fs.put(f"{released}/bucket/{name}/", f"{s3.path}/", recursive=True)
    before, original = s3.objects(), shutil.copytree(released / name, released / "original")
    if not has_folder:
        shutil.rmtree(released / name)
    program, *words = COMMANDS[name]
    said = kiln(program, f"--out={name}", f"--sync={address}", *words, cwd=released)
    assert "warning" not in said.stderr
    assert set(before) <= set(s3.objects())
    assert ": done" in kiln("runs", "pull", address, "home", cwd=released).stdout
    home = Folder(released / "home")
    if name.endswith("command"):
        assert (home.path / "state.bin").read_text() == "2"
    elif name == "study":
        trials = [json.loads((each / "study.json").read_text())["trials"] for each in (original, home.path)]
        assert (trials[1][:1], len(trials[1])) == (trials[0], 2)
    else:
        assert [event["lost_steps"] for event in home.events("resume")] == ([] if name == "done" else [0])
        assert name == "chat" or home.steps() == list(range(1, 21))
        assert name != "done" or s3.objects() == before
    kiln("runs", "pull", address, "old", "--generation=1", "--checkpoints", cwd=released)
    kept = [
        path.relative_to(released / "old")
        for path in (released / "old").rglob("*")
        if path.suffix in (".bin", ".safetensors")
    ]
    assert kept and all((released / "old" / path).read_bytes() == (original / path).read_bytes() for path in kept)
