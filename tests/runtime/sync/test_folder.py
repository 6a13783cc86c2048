"""--sync of a command's folder, with a real S3 server. The test plays the command."""

import io
import json
import os
import pickle
import random
import shutil
import time
import zipfile
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from kiln.jobs.command.folder_setup import open_command_folder
from kiln.jobs.sync.folder import push
from kiln.jobs.sync.folder.archive import Archive
from kiln.jobs.sync.push import Taken

from kiln.errors import InputError, KilnError
from kiln.rundir import completeness
from kiln.rundir.command_folder import SECOND, Attempts, write_command
from kiln.rundir.file_formats import is_complete_file
from kiln.rundir.folder import RunFolder
from kiln.settings import Settings
from kiln.settings.address import Address
from kiln.storage.bucket import Bucket

RECORD = {"command": ["a.py"], "settings": {}}


def weights(value):
    torch.save({"0": torch.tensor([value] * 50), "b": torch.zeros(3)}, buffer := io.BytesIO())
    return buffer.getvalue()


def of_trainer(step):
    files = {"model.safetensors": safetensors.torch.save({"w": torch.tensor([step])}), "training_args.bin": weights(0)}
    files |= {"optimizer.pt": weights(step), "trainer_state.json": json.dumps({"global_step": step}).encode()}
    return {f"checkpoint-{step}/{name}": content for name, content in files.items()}


@pytest.fixture(autouse=True)
def later(monkeypatch):
    """How many seconds after its last write the folder is looked at."""
    seconds = [5]
    monkeypatch.setattr(completeness, "file_system_time", lambda folder: time.time_ns() + int(seconds[0] * SECOND))
    return seconds


class Machine:
    def __init__(self, path, s3):
        self.path, self.folder, self.bucket = path, RunFolder(path), Bucket(Address(s3.address))

    def start(self, **flags):
        self.path.mkdir(exist_ok=True)
        time.sleep(0.01)  # the file system's clock is coarse
        open_command_folder(self.folder, Settings(sync=self.bucket.address, **flags), RECORD["command"])
        time.sleep(0.01)
        self.attempts = Attempts.of(self.folder).started(self.folder).write(self.folder)
        write_command(self.folder, RECORD)
        self.pusher = push.FolderPusher(self.folder, self.bucket)
        return self

    def write(self, files):
        time.sleep(0.01)
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)
        return self

    def pushed(self, **options):
        self.pusher.push(**options)
        return Archive(self.bucket).saves[-1].index.files.keys() - {"kiln-command.json", "summary.json"}

    def finish(self):
        self.attempts.succeeded().write(self.folder)
        write_command(self.folder, RECORD, {"status": "done"})
        return self.pushed(is_last=True)

    def has(self, files):
        return all((self.path / name).is_file() and (self.path / name).read_bytes() == files[name] for name in files)


@pytest.fixture
def a(tmp_path, s3):
    return Machine(tmp_path / "a", s3)


@pytest.fixture
def b(tmp_path, s3):
    return Machine(tmp_path / "b", s3)


@pytest.mark.ci
@pytest.mark.parametrize("seed", range(3))
def test_wherever_a_kill_falls_the_bucket_has_only_complete_checkpoints_and_keeps_its_newest(a, b, seed):
    rng, step, safe = random.Random(seed), 0, 0
    for _ in range(5):
        machine = rng.choice([a, b]).start()
        assert not safe or machine.has(of_trainer(safe))
        step = max(safe, step - 1)
        for _ in range(rng.randrange(3)):
            machine.write(of_trainer(step := step + 1))
            for old in set(machine.path.glob("checkpoint-*")) - {machine.path / f"checkpoint-{step}"}:
                shutil.rmtree(old)
            if rng.random() < 0.5:
                machine.pushed()
        *whole, (name, content) = list(of_trainer(step := step + 1).items())[: rng.randint(1, 4)]
        machine.write(dict(whole) | {name: content[: rng.randrange(len(content))]})
        saved = machine.pushed(is_last=rng.random() < 0.5)
        steps = {int(path.split("/")[0].split("-")[1]) for path in saved}
        assert saved == {path for each in steps for path in of_trainer(each)}
        assert step not in steps or step <= safe
        assert max(steps, default=0) >= safe
        safe = max(steps, default=0)


@pytest.mark.ci
def test_a_file_waits_until_it_is_closed_and_its_neighbors_are_too(a, later):
    a.start().write({"model.pt": weights(1), "train.log": b"1\n"})
    with (a.path / "optimizer.bin").open("wb"), (a.path / "train.log").open("ab"):
        assert a.pushed() == {"train.log"}
    later[0] = 0
    assert a.pushed() == {"train.log"}
    later[0] = 5
    assert a.pushed() == {"train.log", "model.pt", "optimizer.bin"}


@pytest.mark.ci
def test_a_checkpoint_of_an_unknown_kind_waits_for_a_long_pause_or_the_next_one(a, b, later):
    a.start().write({"step_1/a.npy": b"1"})
    assert not a.pushed()
    assert a.write({"step_2/a.npy": b"2"}).pushed() == {"step_1/a.npy"}
    later[0] = 61
    assert a.pushed() == {"step_1/a.npy", "step_2/a.npy"}
    a.write({"step_3/a.npy": b"3"})  # and it is killed
    assert "step_3/a.npy" not in a.pushed(is_last=True) | a.start().finish()
    assert list(Archive(a.bucket).saves[-1].index.unfinished) == ["step_3/a.npy"]
    assert sorted(each.name for each in b.start().path.glob("step_*")) == ["step_1", "step_2"]


@pytest.mark.ci
def test_the_layouts_of_other_libraries(a, later):
    stage = {f"step1/{path}": content for path, content in of_trainer(1).items()} | {"step1/train.log": b"1"}
    deepspeed = {"global_step2/a.pt": weights(2), "latest": b"global_step2"}
    assert a.start().write(stage | deepspeed).pushed() == {*stage, *deepspeed}
    saved_again = of_trainer(3)
    a.write(saved_again).write(dict(list(saved_again.items())[:1]))
    assert not a.pushed() & saved_again.keys()
    later[0] = 61
    assert a.pushed() >= saved_again.keys()


@pytest.mark.ci
def test_after_a_success_only_the_weights_of_an_earlier_crash_stay_in_doubt(a):
    a.start().write({"tokenizer.model": b"?", "state.bin": b"?"})
    assert not a.pushed(is_last=True)
    assert a.start().write({"cut.pkl": pickle.dumps([1] * 50)[:-9]}).finish() == {"tokenizer.model"}


@pytest.mark.ci
def test_a_file_that_a_kill_has_cut_is_mended_from_the_bucket(a):
    a.start().write({"last.pt": weights(1)}).pushed()
    a.write({"last.pt": weights(2)[:300]}).pushed(is_last=True)
    assert a.start().has({"last.pt": weights(1), "previous/1/last.pt": weights(2)[:300]})


@pytest.mark.ci
def test_a_checkpoint_that_is_overwritten_during_its_upload_is_sent_again(a, b, monkeypatch):
    upload, newer = a.bucket.upload, {"step-1/a.pt": weights(2), "step-1/.metadata": b""}

    def overwritten(file, *arguments):
        if file.name == "a.pt" and not a.has(newer):
            a.write(newer)
        upload(file, *arguments)

    monkeypatch.setattr(a.bucket, "upload", overwritten)
    a.start().write(newer | {"step-1/a.pt": weights(1)}).pushed()
    assert b.start().has(newer)


@pytest.mark.ci
def test_on_a_full_disk_nothing_is_copied(a, b, monkeypatch):
    files = {"last.pt": weights(1), "samples.jsonl": b"{}\n"}
    a.start().write(files)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        patched.delattr(shutil, "copy")
        assert a.pushed() == files.keys()
    assert b.start().has(files)


@pytest.mark.ci
def test_work_that_was_not_uploaded_is_not_lost_when_the_run_comes_back(a, b):
    a.start().write(of_trainer(1) | {"best.pt": weights(1)}).pushed()
    a.write(of_trainer(3) | {"best.pt": weights(3)})
    b.start().write(of_trainer(2) | {"best.pt": weights(2)})
    shutil.rmtree(b.path / "checkpoint-1")
    b.pushed()
    assert a.start().has(of_trainer(2) | of_trainer(3) | {"best.pt": weights(2), "previous/1/best.pt": weights(3)})
    assert not (a.path / "checkpoint-1").exists()


@pytest.mark.ci
def test_of_two_machines_the_one_that_falls_behind_overwrites_nothing(a, b):
    a.start().write({"last.pt": weights(1)}).pushed()
    b.start().pushed()
    a.write({"last.pt": weights(2)}).pushed()
    with pytest.raises(Taken):
        b.write({"last.pt": weights(3)}).pushed()
    assert b.start().has({"last.pt": weights(2)})


@pytest.mark.ci
def test_links_modes_and_times_come_back_and_other_files_stay_out(a, b, capsys):
    a.write({"notes.md": b"mine"}).start().write(
        {"é/1.ckpt": weights(1), "run.sh": b"true", "a.tmp": b"", "empty": b""}
    )
    a.write({"a\\b?versionId=1": b"1"})
    (a.path / "run.sh").chmod(0o755)
    (a.path / "last.ckpt").symlink_to("é/1.ckpt")
    (a.path / "data").symlink_to("../elsewhere")
    assert a.finish() == {"é/1.ckpt", "run.sh", "last.ckpt", "empty", "a\\b?versionId=1"}
    assert a.pusher.left_out == ["data"] and "are not uploaded (1): notes.md" in capsys.readouterr().err
    assert b.start().has({"last.ckpt": weights(1), "empty": b""}) and os.access(b.path / "run.sh", os.X_OK)
    assert (b.path / "last.ckpt").stat().st_mtime_ns == (a.path / "last.ckpt").stat().st_mtime_ns


@pytest.mark.ci
def test_a_damaged_save_gives_way_to_the_one_before_and_old_ones_go(a, b, s3):
    a.start()
    for value in range(4):
        a.write({"last.pt": weights(value)}).pushed()
    assert len([key for key in s3.objects() if key.endswith("last.pt")]) == 2
    s3.fs.pipe_file(f"{s3.path}/{a.pusher.state.files['last.pt'].key}", weights(3)[::-1])
    assert b.start().has({"last.pt": weights(2)})
    assert b.write({"last.pt": weights(5)}).finish() == {"last.pt"}


@pytest.mark.ci
def test_fresh_another_run_and_an_outage(a, b, s3, tmp_path):
    a.start().write({"old.pt": weights(1)}).finish()
    b.start()
    assert a.start(fresh=True).write({"new.pt": weights(2)}).finish() == {"new.pt"}
    assert a.has({"previous/1/old.pt": weights(1)}) and any(key.endswith("old.pt") for key in s3.objects())
    assert b.start().has({"new.pt": weights(2), "previous/1/old.pt": weights(1)})
    other = Machine(tmp_path / "other", s3).write({"kiln-command.json": (a.path / "kiln-command.json").read_bytes()})
    with pytest.raises(InputError, match="holds a different run"):
        other.start()
    s3.cut()
    a.start()
    with pytest.raises(KilnError, match="cannot reach"):
        Machine(tmp_path / "empty", s3).start()


def test_an_archive_that_torch_closed_on_an_exception_is_not_complete(tmp_path):
    (tmp_path / "whole.pt").write_bytes(weights(1))
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(tmp_path / "part.pt", "w") as part:
        for name in (name for name in whole.namelist() if not name.endswith("data/1")):
            part.writestr(name, whole.read(name))
    assert [is_complete_file(tmp_path / name) for name in ("whole.pt", "part.pt")] == [True, False]
