"""What goes to the machine and what comes home. The machine is a folder, and ssh a shell."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.commands import call
from tests.support.private_keys import PRIVATE_KEYS
from torchkiln.errors import InputError
from torchkiln.provenance import git_state
from torchkiln.remote.selection import OUTSIDE, Selection, without_credentials
from torchkiln.remote.ssh import Host
from torchkiln.remote.transfer import Folder, Workspace

MARK = ".kiln-files.json"
ODD = ["-", "#a#", ";b", "-rf", "a b'\"$(x)*", "one\ntwo", "back\\slash", "猫/狗"]


def write(folder, *names, text="x"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Pair:
    here: Path
    there: Path
    has_rsync: bool

    def workspace(self):
        return Workspace(self.here, Folder(Host("there"), str(self.there), self.has_rsync), self.here.parent / "record")

    def push(self, *command, **options):
        selection = Selection(self.here, ["train", *command], {})
        with (workspace := self.workspace()).held():
            workspace.push(selection.files, workspace.changed(selection.files, **options), selection.datasets)

    def pull(self, **options):
        with (workspace := self.workspace()).held():
            return workspace.pull(**options)


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab").mkdir()
    return tmp_path / "lab"


@pytest.fixture
def pair(lab, monkeypatch):
    monkeypatch.setattr(Host, "ssh", ["sh", "-c", 'shift 2; exec sh -c "$*"', "ssh"])
    monkeypatch.setattr(os, "sync", lambda: None)
    (lab.parent / "there").mkdir()
    return Pair(lab, lab.parent / "there", has_rsync=False)


def sent(lab, *command, private=()):
    return sorted(Selection(lab, command, {}, private).files)


def test_data_from_another_folder_is_sent_and_earlier_runs_are_not(lab):
    write(lab, "a.py", f"runs/old/{MARK}", f"runs/base/{MARK}", "../pets/cat/1.jpg", "../pets/.env", "a/study.json")
    words = ["train", "--data=../pets#limit=5", "--model", "runs/base", "--cache", "/tmp", "--out", f"{lab}/runs/new"]
    selection, pets = Selection(lab, words, {}), f"{OUTSIDE}{lab.parent}/pets"
    assert sorted(selection.files) == [f"{pets}/cat/1.jpg", "a.py", "a/study.json", f"runs/base/{MARK}"]
    assert selection.command == ["train", f"--data={pets}#limit=5", *words[2:-1], "runs/new"]
    script = Selection(lab, ["python", "a.py", "/tmp", "--data_dir", f"{lab.parent}/pets", "--save", "../pets"], {})
    assert script.command[2:] == ["/tmp", "--data_dir", pets, "--save", "../pets"]


def test_ignored_data_goes_with_what_train_reads_beside_it(lab):
    write(lab, "data/sst_train.csv", "data/sst_test.csv", "data/other.csv", "data/my set/a.txt", "data/part-1.jsonl")
    write(lab, "data/photos/metadata.csv", "data/photos/1.jpg", "logs/old.txt")
    write(lab, ".gitignore", text="data\nlogs\n.gitignore")
    write(lab, "a.yaml", text="data: data/my set\nlogs: off\nlog_dir: logs")
    assert sent(lab, "train", "--data", "data/sst_train.csv")[1:] == ["data/sst_test.csv", "data/sst_train.csv"]
    assert sent(lab, "train", "--data", "data/part-*.jsonl")[1:] == ["data/part-1.jsonl"]
    assert sent(lab, "train", "--data=data/photos/metadata.csv")[1:] == [
        "data/photos/1.jpg",
        "data/photos/metadata.csv",
    ]
    assert sent(lab, "train", "--config", "a.yaml") == ["a.yaml", "data/my set/a.txt"]


@pytest.mark.parametrize("is_repository", [False, True])
def test_links_are_followed_but_not_upward_or_to_credentials(lab, is_repository):
    write(lab, "../set/1.jpg", "../.aws/credentials", "a.py", "keys.env", "server.pem", "variables.txt", ".env")
    write(lab, "../.docker/config.json")
    (lab / "data").mkdir()
    links = {"data/a": "../../set", "data/b": "../../set", "up": "..", "aws": "../.aws", "key": "../.aws/credentials"}
    for name, target in (links | {"data/loop": ".", "broken": "nothing", "logins": "../.docker"}).items():
        (lab / name).symlink_to(target)
    if is_repository:
        call("git", "init", cwd=lab).ok()
    expected = ["a.py", "data/a/1.jpg", "data/b/1.jpg"]
    assert sent(lab, "train", "--data", "data", private=[lab / "variables.txt"]) == expected
    assert "server.pem" in sent(lab, "train", "a.py", "--ca", "server.pem")


def test_the_home_folder_is_not_sent(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab))
    with pytest.raises(InputError, match="all your files"):
        sent(lab, "train")


def test_the_diff_that_travels_has_no_credentials():
    code, key = b"diff --git a/a.py b/a.py\n+1\n", b"diff --git a/x/.env b/x/.env\n"
    assert without_credentials(b"abc\n" + key + b"+KEY=1\n" + code) == b"abc\n" + key + code


@pytest.mark.parametrize("has_rsync", [False, True])
def test_odd_names_go_and_come(pair, has_rsync, monkeypatch):
    if has_rsync and not shutil.which("rsync"):
        pytest.skip("there is no rsync")
    pair.has_rsync = has_rsync
    if has_rsync:
        monkeypatch.setattr("torchkiln.remote.transfer._tar_of", None)
    write(pair.here, *ODD, "../set/1.jpg")
    pair.push("--data", "../set")
    assert sorted(files_in(pair.there)) == sorted([*ODD, f"{OUTSIDE}{pair.here.parent}/set/1.jpg"])
    write(pair.there, *(f"{name}2" for name in ODD), text="result")
    pair.pull()
    assert files_in(pair.here) == dict.fromkeys(ODD, "x") | {f"{name}2": "result" for name in ODD}


@pytest.mark.parametrize("data", ["pets", "../pets"])
def test_data_that_was_deleted_here_is_not_trained_on(pair, data):
    write(pair.here / data, "cat/1.jpg", "cat/2.jpg", "dog/1.jpg")
    pair.push("--data", data)
    shutil.rmtree(pair.here / data / "dog")
    (pair.here / data / "cat/2.jpg").unlink()
    pair.push("--data", data)
    assert sorted(path.name for path in next(pair.there.rglob("pets")).rglob("*")) == ["1.jpg", "cat"]
    assert pair.pull() is None


def test_nor_is_data_that_an_earlier_command_made(pair):
    write(pair.there, "made/1.jpg", "made/2.jpg")
    pair.pull()
    (pair.here / "made/2.jpg").unlink()
    pair.push("--data", "made")
    assert list(files_in(pair.there)) == ["made/1.jpg"]


def test_an_upload_that_was_cut_off_is_no_result(pair, monkeypatch):
    write(pair.here, "a.bin", text="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Folder, "send", lambda *_: write(pair.there, "a.bin") or 1 / 0)
        pair.push()
    (pair.here / "a.bin").unlink()
    assert pair.pull() is None
    pair.push()
    assert not files_in(pair.there)


def test_a_result_that_goes_aside_is_whole_and_stays_on_the_machine(pair):
    write(pair.there, f"runs/old/{MARK}", f"runs/a/{MARK}", "runs/a/checkpoint", "runs/a/log")
    pair.pull()
    write(pair.here, "runs/a/log", text="mine")
    for number in (1, 2):
        write(pair.there, "runs/a/log", "runs/a/new", text="y" * number * 2)
        assert pair.pull() == pair.here / f"results-{number}"
        assert files_in(pair.here / f"results-{number}/runs") == {
            f"a/{name}": text for name, text in files_in(pair.there / "runs/a").items()
        }
        before = files_in(pair.there)
        pair.push()
        assert (files_in(pair.there), pair.pull()) == (before, None)
    assert (pair.here / "runs/a/log").read_text() == "mine"
    (pair.here / "runs/a/log").unlink()
    write(pair.there, "runs/a/newest")
    assert (pair.pull(), files_in(pair.here / "runs/a")) == (pair.here, files_in(pair.there / "runs/a"))


def test_an_input_that_is_written_again_alike_sends_nothing_aside(pair):
    write(pair.here, "labels.json")
    pair.push()
    write(pair.there, "labels.json", "model.pt")
    assert (pair.pull(), sorted(files_in(pair.here))) == (pair.here, ["labels.json", "model.pt"])


def test_what_is_deleted_on_one_side_stays_on_the_other(pair):
    write(pair.there, f"runs/old/{MARK}", f"runs/big/{MARK}", f"runs/a/{MARK}", "runs/a/step-1/x", "out/model.pt")
    pair.pull()
    for folder in (pair.there / "runs/old", pair.there / "runs/a/step-1", pair.there / "out", pair.here / "runs/big"):
        shutil.rmtree(folder)
    write(pair.there, "runs/a/step-2/x", "out/other.pt")
    pair.pull()
    expected = ["out/model.pt", "out/other.pt", f"runs/a/{MARK}", "runs/a/step-2/x", f"runs/old/{MARK}"]
    assert sorted(files_in(pair.here)) == expected
    pair.push()
    pair.pull(restores=True)
    assert sorted(files_in(pair.here)) == sorted([*expected, f"runs/big/{MARK}"])


def test_a_killed_run_does_not_get_back_what_it_has_removed(pair):
    write(pair.there, f"runs/a/{MARK}", "runs/a/summary.json")
    pair.pull()
    (pair.there / "runs/a/summary.json").unlink()
    pair.push("--out", "runs/a", has_newer_results=True)
    assert list(files_in(pair.there)) == [f"runs/a/{MARK}"]


def test_what_is_written_beside_data_from_another_folder_comes_home(pair):
    write(pair.here, "../set/1.jpg")
    pair.push("--data", "../set")
    write(next(pair.there.rglob("set")), "model.pt")
    pair.pull()
    assert (pair.here / f"{OUTSIDE}{pair.here.parent}/set/model.pt").exists()
    assert list(files_in(pair.here.parent / "set")) == ["1.jpg"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, "s3cret") for name in ("server.key", "server.pem", "server.p12", ".env.example")),
        ("data/account.json", json.dumps({"private_key": PRIVATE_KEYS["plain"]})),
        ("my keys/密钥", PRIVATE_KEYS["plain"].replace("\n", "\r\n")),
        *PRIVATE_KEYS.items(),
    ],
    ids=lambda value: value[:12],
)
def test_a_key_goes_only_if_the_command_names_it(lab, name, text, capsys):
    call("git", "init", cwd=lab).ok()
    call("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "--allow-empty", "-m", "first", cwd=lab).ok()
    write(lab, name, text=text)
    write(lab, "ca.crt", "data/a.txt", "notes.md", text="-----BEGIN CERTIFICATE-----\n" + "A" * 64)
    assert sent(lab, "train", "--data", "data") == ["ca.crt", "data/a.txt", "notes.md"]
    assert f"not sent, as credentials: {name}." in capsys.readouterr().err
    assert name in sent(lab, "python", name)
    call("git", "add", ".", cwd=lab).ok()
    state, secret = git_state(lab), max(text.split(), key=len).encode()
    assert secret in state and secret not in without_credentials(state)
    assert without_credentials(state).count(b"CERTIFICATE") == 3
