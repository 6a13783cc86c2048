"""--sync of a command's folder, with a real S3 server. The test plays the command."""

import io
import json
import os
import pickle
import shutil
import time
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kiln.errors import InputError, KilnError
from kiln.rundir.completeness import is_complete_file
from kiln.settings.value_types import Address
from kiln.storage import PART_BYTES, Bucket
from kiln.sync.manifest import Archive, Entry, Save
from kiln.sync.push import SyncConflictError, Uploader
from kiln.sync.restore import pull_save
from tests.runtime.sync.machines import CommandMachine, of_trainer, weights
from tests.support.private_keys import KEY_LINES, PRIVATE_KEYS

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("later")]

LARGE = PART_BYTES + 1
TOKEN = "hf_" + "aB3" * 12


@pytest.fixture
def a(tmp_path, s3):
    return CommandMachine(tmp_path / "a", Bucket(Address(s3.address)))


@pytest.fixture
def b(tmp_path, s3):
    return CommandMachine(tmp_path / "b", Bucket(Address(s3.address)))


def pulled(machine, generation=None):
    pull_save(machine.path, machine.bucket, generation=generation, with_checkpoints=True)
    return machine


def pair(value, name="{}.pt"):
    return {name.format(part): weights(value) for part in ("model", "optimizer")}


def test_a_file_waits_until_it_is_closed_and_its_neighbors_are_too(a, later):
    a.start().write({"model.pt": weights(1), "train.log": b"1\n"})
    with (a.path / "optimizer.bin").open("wb"), (a.path / "train.log").open("ab"):
        assert a.pushed() == {"train.log"}
    later[0] = 0
    assert a.pushed() == {"train.log"}
    later[0] = 5
    assert a.pushed() == {"train.log", "model.pt", "optimizer.bin"}


def test_a_checkpoint_of_an_unknown_kind_waits_for_a_long_pause_or_the_next_one(a, b, later):
    a.start().write({"step_1/a.npy": b"1"})
    assert not a.pushed()
    assert a.write({"step_2/a.npy": b"2"}).pushed() == {"step_1/a.npy"}
    later[0] = 61
    assert a.pushed() == {"step_1/a.npy", "step_2/a.npy"}
    a.write({"step_3/a.npy": b"3"})  # and it is killed
    assert "step_3/a.npy" not in a.pushed(is_last=True) | a.start().finish()
    assert list(a.newest_save().unfinished) == ["step_3/a.npy"]
    assert sorted(each.name for each in b.start().path.glob("step_*")) == ["step_1", "step_2"]


def test_the_layouts_of_other_libraries(a, later):
    stage = {f"step1/{path}": content for path, content in of_trainer(1).items()} | {"step1/train.log": b"1"}
    deepspeed = {"global_step2/a.pt": weights(2), "latest": b"global_step2"}
    assert a.start().write(stage | deepspeed).pushed() == {*stage, *deepspeed}
    saved_again = of_trainer(3)
    a.write(saved_again).write(dict(list(saved_again.items())[:1]))
    assert not a.pushed() & saved_again.keys()
    later[0] = 61
    assert a.pushed() >= saved_again.keys()


def test_after_a_success_only_the_weights_of_an_earlier_crash_stay_in_doubt(a):
    a.start().write({"tokenizer.model": b"?", "state.bin": b"?"})
    assert not a.pushed(is_last=True)
    assert a.start().write({"cut.pkl": pickle.dumps([1] * 50)[:-9]}).finish() == {"tokenizer.model"}


def test_a_file_that_a_kill_has_cut_is_mended_from_the_bucket(a):
    a.start().write({"last.pt": weights(1)}).pushed()
    a.write({"last.pt": weights(2)[:300]}).pushed(is_last=True)
    assert a.start().has({"last.pt": weights(1), "previous/1/last.pt": weights(2)[:300]})


def test_a_checkpoint_that_is_overwritten_during_its_upload_is_sent_again(a, b, monkeypatch):
    upload, newer = a.bucket.upload, {"step-1/a.bin": b"2" * LARGE, "step-1/.metadata": b""}

    def overwritten(*arguments):
        if not a.has(newer):
            a.write(newer)
        upload(*arguments)

    monkeypatch.setattr(a.bucket, "upload", overwritten)
    a.start().write(newer | {"step-1/a.bin": b"1" * LARGE}).pushed()
    assert b.start().has(newer)


def test_on_a_full_disk_nothing_is_copied(a, b, monkeypatch):
    files = {"last.pt": weights(1), "samples.jsonl": b"{}\n"}
    a.start().write(files)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        patched.delattr(shutil, "copy2")
        assert a.pushed() == files.keys()
    assert b.start().has(files)


def test_work_that_was_not_uploaded_is_not_lost_when_the_run_comes_back(a, b):
    a.start().write(of_trainer(1) | {"best.pt": weights(1)}).pushed()
    a.write(of_trainer(3) | {"best.pt": weights(3)})
    b.start().write(of_trainer(2) | {"best.pt": weights(2)})
    shutil.rmtree(b.path / "checkpoint-1")
    b.pushed()
    assert a.start().has(of_trainer(2) | of_trainer(3) | {"best.pt": weights(2), "previous/1/best.pt": weights(3)})
    assert not (a.path / "checkpoint-1").exists()


def test_of_two_machines_the_one_that_falls_behind_overwrites_nothing(a, b):
    a.start().write({"last.pt": weights(1)}).pushed()
    b.start().pushed()
    a.write({"last.pt": weights(2)}).pushed()
    with pytest.raises(SyncConflictError):
        b.write({"last.pt": weights(3)}).pushed()
    assert b.start().has({"last.pt": weights(2)})


def test_links_modes_and_times_come_back_and_other_files_stay_out(a, b, capsys):
    a.write({"notes.md": b"mine"})
    time.sleep(0.01)
    a.start().write({"é/1.ckpt": weights(1), "run.sh": b"true", "a.tmp": b"", "empty": b""})
    a.write({"a\\b?versionId=1": b"1"})
    (a.path / "run.sh").chmod(0o755)
    (a.path / "last.ckpt").symlink_to("é/1.ckpt")
    (a.path / "empty").chmod(0o600)
    (a.path / "data").symlink_to("../elsewhere")
    assert a.pushed() == {"é/1.ckpt", "run.sh", "last.ckpt", "empty", "a\\b?versionId=1"}
    assert "are not uploaded (1): notes.md" in capsys.readouterr().err
    assert b.start().has({"last.ckpt": weights(1), "empty": b""}) and os.access(b.path / "run.sh", os.X_OK)
    assert (b.path / "empty").stat().st_mode & 0o777 == 0o600
    assert (b.path / "last.ckpt").stat().st_mtime_ns == (a.path / "last.ckpt").stat().st_mtime_ns


def test_a_damaged_save_gives_way_to_the_one_before_and_old_ones_go(a, b, s3):
    a.start()
    for value in range(4):
        a.write({"last.pt": weights(value)}).pushed()
    assert len([key for key in s3.objects() if key.endswith("last.pt")]) == 2
    s3.fs.pipe_file(f"{s3.path}/{a.newest_save().files['last.pt'].key}", weights(3)[::-1])
    assert b.start().has({"last.pt": weights(2)})
    assert b.write({"last.pt": weights(5)}).finish() == {"last.pt"}


def test_fresh_another_run_and_an_outage(a, b, s3, tmp_path):
    a.start().write({"old.pt": weights(1)}).finish()
    b.start()
    assert a.start(fresh=True).write({"new.pt": weights(2)}).finish() == {"new.pt"}
    assert a.has({"previous/1/old.pt": weights(1)}) and any(key.endswith("old.pt") for key in s3.objects())
    assert b.start().has({"new.pt": weights(2), "previous/1/old.pt": weights(1)})
    other = CommandMachine(tmp_path / "other", a.bucket).write(
        {"kiln-command.json": (a.path / "kiln-command.json").read_bytes()}
    )
    with pytest.raises(InputError, match="holds a different run"):
        other.start()
    s3.cut()
    a.start()
    with pytest.raises(KilnError, match="cannot reach"):
        CommandMachine(tmp_path / "empty", a.bucket).start()


@pytest.mark.parametrize("words", [["--other"], []], ids=["another command", "the same"])
def test_a_finished_result_stays_whatever_runs_next(a, b, tmp_path, words):
    first = {"model.bin": b"first", "scores.csv": b"1"}
    a.start().write(first).finish()
    b.start(*words)
    for value in range(4):
        b.write({"model.bin": weights(value), "scores.csv": b"2"}).push()
    b.finish()
    assert pulled(CommandMachine(tmp_path / "home", a.bucket), generation=1).has(first)


@pytest.mark.parametrize("how", [CommandMachine.start, pulled])
def test_a_deleted_checkpoint_comes_back(a, how):
    files = of_trainer(1) | {"last.pt": weights(1)}
    a.start().write(files).push().exit(75)
    shutil.rmtree(a.path / "checkpoint-1")
    (a.path / "last.pt").unlink()
    assert how(a).has(files)


def test_a_start_from_scratch_leaves_the_earlier_checkpoint_in_its_generation(a, b, s3, tmp_path):
    a.start().write({"ckpt.pt": weights(900), "vocab.bin": b"same"}).push().exit(75)
    b.start()
    for value in range(4):
        b.write({"ckpt.pt": weights(value)}).push()
    assert pulled(CommandMachine(tmp_path / "home", a.bucket), generation=1).has({"ckpt.pt": weights(900)})
    assert sum(key.endswith("vocab.bin") for key in s3.objects()) == 1
    b.finish()
    s3.fs.rm([f"{s3.path}/{key}" for key in s3.objects() if key.startswith("folder-0001")])
    assert pulled(CommandMachine(tmp_path / "later", a.bucket)).has({"ckpt.pt": weights(3), "vocab.bin": b"same"})


def test_a_command_that_is_known_to_resume_stays_in_its_generation(a, s3):
    assert a.start(resume_args=["--resume"]).argv == ["a.py"]
    a.write({"ckpt.pt": weights(1)}).push().exit(75)
    assert a.start(resume_args=["--resume"]).argv == ["a.py", "--resume"]
    a.write({"ckpt.pt": weights(2)}).finish()
    assert {key.partition("/")[0] for key in s3.objects()} == {"folder-0001"}


@pytest.mark.parametrize("name", ["{}.pt", "{}_N.pt"])
@pytest.mark.parametrize("is_down", [False, True])
def test_loose_files_of_one_save_stay_together(a, b, s3, name, is_down):
    first, second, third = (pair(value, name.replace("N", str(value))) for value in (1, 2, 3))
    a.start().write(first).push()
    a.write(second if is_down else {}).write(dict(list(third.items())[:1]))
    a.push().exit(137)
    a.push(is_last=True)
    assert next(iter(third)) in a.newest_save().unfinished
    restored = {path.name: path.read_bytes() for path in b.start().path.glob("*.pt")}
    assert restored in (first, first | second)


def test_a_file_that_is_saved_alone_waits_for_its_neighbor_only_for_a_minute(a, later):
    a.start().write({"last.pt": weights(1), "best.pt": weights(1)}).push()
    before = a.newest_save()
    assert a.write({"last.pt": weights(2)}).push().newest_save().work() == before.work()
    later[0] = 61
    assert a.push().newest_save().work() != before.work()


def test_results_behind_a_link_and_under_any_name_are_uploaded_and_old_data_is_not(a, b, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "dataset.bin").write_bytes(b"old")
    time.sleep(0.01)
    a.start()
    time.sleep(0.01)
    for name, target in {"out": disk, "loop": a.path, "root": tmp_path, "abs.pt": a.path / "previous/a.pt"}.items():
        (a.path / name).symlink_to(target)
    names = ["out/model.bin", "data.part/a.bin", "previous/a.pt", "é" * 127, "/".join(["x?" * 100] * 6)]
    files = dict.fromkeys(names, weights(1))
    assert a.write(files).finish() == {*names, "abs.pt"}
    assert b.start().has(files | {"abs.pt": weights(1)})


def test_a_link_from_the_bucket_never_leads_out_of_the_folder(a, b):
    a.start().write({"a.bin": b"1"}).push()
    save = (archive := Archive(a.bucket)).saves[-1]
    links = {"here": ".", "here/up": "..", "twice": "here/..", "etc": "/etc"}
    files = a.newest_save().files | {path: Entry(0, 0, link) for path, link in links.items()}
    archive.write(Save.new(1, save.number + 1, "other"), replace(a.newest_save(), files=files))
    assert {path.resolve() for path in pulled(b).path.iterdir() if path.is_symlink()} == {b.path}


def test_a_file_that_cannot_be_read_stops_no_other_and_fails_the_last_upload(a, monkeypatch):
    a.start().write({"a.json": b"1", "b.json": b"2"})
    read = Uploader._read

    def refused(self, path, *others):  # root may read anything
        if path == "b.json":
            raise PermissionError(13, "Permission denied")
        return read(self, path, *others)

    monkeypatch.setattr(Uploader, "_read", refused)
    assert a.pushed() == {"a.json"}
    with pytest.raises(SyncConflictError, match=r"b\.json cannot be uploaded"):
        a.finish()


def test_many_small_files_travel_in_few_objects(a, b, s3):
    files = {f"samples/{number}.png": os.urandom(number) for number in range(1000)}
    assert a.start().write(files).pushed() == files.keys()
    assert len(s3.objects()) < 10
    assert b.start().has(files)


def test_secrets_are_masked_in_files_that_still_load_and_credentials_stay_out(a, b, s3):
    def saved(size):
        torch.save({"token": TOKEN, "weight": torch.ones(size)}, buffer := io.BytesIO())
        return buffer.getvalue()

    arguments, vocabulary = ["--token", TOKEN, "--db-password", "postgres"], json.dumps({"postgres": 7}).encode()
    files = {"args.json": json.dumps(arguments, indent=1).encode(), "vocab.json": vocabulary, "own.log": b"postgres"}
    files |= {"small.pt": saved(3), "large.pt": saved(LARGE // 4), "seam.bin": bytes(2**23 - 9) + TOKEN.encode()}
    assert a.start(*arguments).write(files | dict.fromkeys([".netrc", "a/.env.local"], b"x")).finish() == files.keys()
    assert not [key for key in s3.objects() if TOKEN.encode() in s3.fs.cat_file(f"{s3.path}/{key}")]
    assert a.has(files) and pulled(b).has({"vocab.json": vocabulary, "own.log": b"*" * 8})
    assert json.loads((b.path / "args.json").read_text())[1::2] == ["*" * len(TOKEN), "*" * 8]
    for path in (b.path / "small.pt", b.path / "large.pt"):
        assert torch.load(path)["weight"].all() and zipfile.ZipFile(path).testzip() is None


def test_a_private_key_under_any_name_is_masked(a, b, s3):
    account = json.dumps({"private_key": PRIVATE_KEYS["plain"], "project": "lab"})
    files = {f"code/{name}": text.encode() for name, text in (PRIVATE_KEYS | {"account.json": account}).items()}
    assert a.start().write(files).finish() == files.keys()
    stored = b"".join(s3.fs.cat_file(f"{s3.path}/{key}") for key in s3.objects())
    assert not [line for line in KEY_LINES if line.encode() in stored]
    assert a.has(files) and json.loads((pulled(b).path / "code/account.json").read_text())["project"] == "lab"


def test_without_its_checkpoint_a_folder_does_not_start_in_an_outage(a, s3):
    a.start(resume_args=[]).write(of_trainer(9000) | {"tokenizer.model": b"1"}).push().exit(75)
    shutil.rmtree(a.path / "checkpoint-9000")
    s3.cut()
    with pytest.raises(KilnError, match="cannot reach"):
        a.start(resume_args=[])


def test_a_lower_checkpoint_never_takes_a_higher_ones_place(a, b):
    a.start(resume_args=[]).write(of_trainer(9000)).push().exit(75)
    shutil.rmtree(a.start(resume_args=[]).path / "checkpoint-9000")
    for step in (1, 2, 3):
        a.write(of_trainer(step)).push()
    assert pulled(b, generation=1).has(of_trainer(9000))


def test_a_link_into_a_linked_folder_hides_nothing(a, tmp_path):
    (tmp_path / "disk/step").mkdir(parents=True)
    a.start()
    time.sleep(0.01)
    for name, target in {"a": "disk/step", "b": "disk", "c": "disk/step"}.items():
        (a.path / name).symlink_to(tmp_path / target)
    assert a.write({"b/step/m.bin": b"1", "b/final/m.bin": b"2"}).finish() >= {"a/m.bin", "b/final/m.bin", "c/m.bin"}


def test_loose_files_in_two_folders_stay_together(a, b):
    first = {"model/pytorch_model.bin": weights(1), "optimizer.pt": weights(1)}
    a.start().write(first).push().write({"model/pytorch_model.bin": weights(2)}).push().exit(137)
    a.push(is_last=True)
    assert b.start().has(first)


def test_a_table_that_a_later_start_overwrites_is_kept(a, b):
    a.start().write({"predictions.csv": b"first"}).push().exit(75)
    a.start().write({"predictions.csv": b"second"}).finish()
    assert pulled(b).has({"predictions.csv": b"second", "unfinished/previous/1/predictions.csv": b"first"})


def test_masking_breaks_no_file_and_finds_keys_that_were_not_given(a, b):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    a.start("--low_pass", "4000", "--key", "image", "--password", "1234", "--db_password", "letmein")
    time.sleep(0.01)
    with SummaryWriter(a.path / "curves") as writer:
        writer.add_text("token", TOKEN)
        writer.add_scalar("loss", 1, 1)
    torch.save({"db_password": "letmein"}, a.path / "ckpt.pt")
    (a.path / "private").mkdir(0o700)
    config = {"low_pass": 4000, "key": "image", "password": 1234, "hub": TOKEN, "db": "postgres://me:pw@host/a"}
    a.write({"private/config.json": json.dumps(config).encode()}).finish()
    masked = config | {"password": 9999, "hub": "*" * len(TOKEN), "db": "postgres://me:**@host/a"}
    assert json.loads((path := pulled(b).path / "private/config.json").read_text()) == masked
    assert path.stat().st_mode & 0o777 == 0o600
    assert torch.load(b.path / "ckpt.pt") == {"db_password": "*******"}
    assert EventAccumulator(str(b.path / "curves")).Reload().Tags()["scalars"] == ["loss"]
    assert TOKEN.encode() not in next((b.path / "curves").iterdir()).read_bytes()


def test_an_archive_that_torch_closed_on_an_exception_is_not_complete(tmp_path):
    torch.save({"0": torch.ones(50), "b": torch.zeros(3)}, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(tmp_path / "part.pt", "w") as part:
        for name in (name for name in whole.namelist() if not name.endswith("data/1")):
            part.writestr(name, whole.read(name))
    assert [is_complete_file(tmp_path / name) for name in ("whole.pt", "part.pt")] == [True, False]
