"""Each machine is a folder, synced to a real S3 server. Runs are faked, so that many histories are cheap."""

import random
import shutil

import pytest
import torch
from kiln.jobs.sync.push import Pusher, Taken
from kiln.jobs.sync.restore import catch_up
from kiln.rundir.generation import record_generation

from kiln.checkpoints.store import Checkpoint, CheckpointStore
from kiln.errors import InputError
from kiln.rundir.folder import RunFolder
from kiln.settings.address import Address
from kiln.storage.bucket import Bucket, Unreachable
from tests.runtime.commands import kiln
from tests.support.s3 import READER, SECRET

pytestmark = pytest.mark.ci


class Machine:
    def __init__(self, path, s3):
        self.folder, self.store = RunFolder(path), CheckpointStore(path / "checkpoints")
        self.address = Address.parse(s3.address)

    def start(self, *, lr=0.1, steps=1000, fresh=False):
        with self.folder.claimed():
            catch_up(self.folder, Bucket(self.address), fresh=fresh)
        if fresh:
            self.folder.set_aside()
        self.folder.write_json("settings.json", {"batch_size": 1, "checkpoint_every": 1})
        self.folder.write_json("identity.json", {"steps": steps, "facts": {"--lr": lr}})
        record_generation(self.folder, self.address)
        self.pusher = Pusher(self.folder, Bucket(self.address))
        return self

    def reach(self, step, *, score=None, numbers=10, push=True):
        tensors = {"model": {"weight": torch.full([numbers], float(step))}}
        self.store.write(Checkpoint(step=step, tensors=tensors, state={"by": self.folder.path.name}, score=score))
        self.store.prune(2)
        if push:
            self.pusher.push()
        return self

    @property
    def newest(self):
        name = next(self.store.whole(self.store.names()[:1], pytest.fail))
        snapshot = self.store.read(name)
        return snapshot.step, snapshot.state["by"]


@pytest.fixture
def machine(s3, tmp_path):
    return lambda name: Machine(tmp_path / name, s3)


def test_a_new_machine_gets_the_newest_and_the_best_and_the_bucket_keeps_two_steps(machine, s3):
    a = machine("a").start().reach(10, score=[1.0], numbers=10**6)
    s3.carried = 0
    a.reach(20).reach(30).reach(40)
    assert s3.carried < 10**6, "the best checkpoint was sent again"
    assert [name.split("-")[2] for name in s3.saves()] == ["0000000030", "0000000040"]
    assert not any("step-0000000020" in key for key in s3.objects())
    assert machine("b").start().store.names() == ["step-0000000040", "step-0000000010-validated"]


def test_a_stale_machine_changes_nothing_and_catches_up_at_its_next_start(machine, s3):
    a = machine("a").start().reach(10)
    machine("b").start().reach(50)
    before = s3.objects()
    assert a.reach(20).pusher.ahead.position.step == 50
    assert s3.objects() == before
    assert a.start().newest == (50, "b")
    assert CheckpointStore(a.folder.path / "previous/1/checkpoints").newest_step() == 20


@pytest.mark.parametrize("change", [{"fresh": True}, {"lr": 0.5}, {"steps": 2000}])
def test_a_changed_run_is_newer_than_any_step_of_the_one_before(machine, s3, change):
    a = machine("a").start().reach(100)
    earlier = s3.objects()
    machine("b").start(**change).reach(110)
    assert set(earlier) <= set(s3.objects())
    a.reach(900)
    assert any(name.startswith("run-0001/step-0000000900") for name in s3.saves())
    assert machine("c").start(**change | {"fresh": False}).newest == (110, "b")


def test_two_runs_never_share_an_address(machine):
    a, b = machine("a").start(), machine("b").start(lr=0.2)
    a.reach(10)
    with pytest.raises(Taken):
        b.reach(20)
    with pytest.raises(InputError, match="--lr was 0.1, and is now 0.2"):  # noqa: RUF043
        b.start(lr=0.2)
    assert b.newest == (20, "b")


def test_a_folder_is_not_replaced_by_a_later_run_of_other_settings(machine):
    a = machine("a").start().reach(10)
    machine("b").start(lr=0.2, fresh=True).reach(5)
    with pytest.raises(InputError, match="holds a different run"):
        a.start()
    assert a.newest == (10, "a")


def test_a_checkpoint_that_is_damaged_here_comes_back_from_the_bucket(machine):
    a = machine("a").start().reach(10)
    (a.store.folder / "step-0000000010/model.safetensors").write_bytes(b"rot")
    assert a.start().newest == (10, "a")


def test_what_was_sent_is_safe_in_an_outage_and_what_was_not_is_not(machine, s3):
    a = machine("a").start().reach(10)
    s3.cut()
    assert a.start().pusher.push().step == 10
    with pytest.raises(Unreachable):
        a.reach(20)


def test_an_earlier_generation_can_be_pulled(machine, s3, tmp_path):
    a = machine("a").start().reach(10)
    a.folder.write_json("summary.json", {"status": "done", "steps": 10})
    a.pusher.push()
    machine("b").start(fresh=True).pusher.push()
    assert "--generation 1" in kiln("runs", "pull", s3.address, cwd=tmp_path, status=2).stderr
    assert "done, 10 steps" in kiln("runs", "pull", s3.address, "--generation=1", cwd=tmp_path).stdout


def test_an_upload_that_breaks_does_not_count_and_its_parts_are_cleared(machine, s3):
    a = machine("a").start().reach(10)
    s3.cut(after=20 * 2**20)
    with pytest.raises(Unreachable):
        a.reach(20, numbers=12 * 2**20)

    def begun():
        return s3.fs.call_s3("list_multipart_uploads", Bucket="tests", Prefix=s3.path[6:]).get("Uploads", [])

    assert begun()
    s3.restore()
    b = machine("b").start()
    assert b.newest == (10, "a")
    b.reach(30).reach(40)
    assert not begun()
    assert not any("step-0000000020" in key for key in s3.objects())


@pytest.mark.parametrize("name", ["model.safetensors", "save.json", "events.jsonl"])
def test_a_damaged_save_is_skipped_and_can_be_replaced(machine, s3, name, capsys):
    a = machine("a").start()
    (a.folder.path / "events.jsonl").write_text("{}\n")
    a.reach(10).reach(20)
    key = f"{s3.path}/" + next(key for key in s3.objects() if "step-0000000020-" in key and key.endswith(name))
    s3.fs.pipe_file(key, bytes(s3.fs.size(key)))
    b = machine("b").start()
    assert b.newest == (10, "a")
    assert "is damaged" in capsys.readouterr().err
    b.reach(20)
    assert machine("c").start().newest == (20, "b")


def test_only_a_machine_with_a_checkpoint_starts_in_an_outage(machine, s3, capsys):
    a = machine("a").start().reach(10)
    s3.cut()
    assert a.start().newest == (10, "a")
    assert "training resumes" in capsys.readouterr().err
    with pytest.raises(Unreachable):
        machine("b").start()


@pytest.mark.release
def test_whatever_the_machines_do_a_new_one_gets_the_furthest_step_that_was_sent(machine):
    rng, furthest = random.Random(0), 0
    machines = [machine(name).start() for name in "abc"]
    for turn in range(40):
        one, move = rng.choice(machines), rng.random()
        if move < 0.1:
            shutil.rmtree(one.folder.path)
        if move < 0.25:
            assert one.start().store.newest_step() >= furthest
            continue
        step, is_sent = one.store.newest_step() + rng.randint(1, 9), move > 0.4
        one.reach(step, score=[rng.random()] if rng.random() < 0.3 else None, push=is_sent)
        furthest = max(furthest, step * is_sent)
        if turn % 5 == 0 and furthest:
            assert machine(f"new-{turn}").start().newest[0] == furthest


@pytest.mark.parametrize(
    ("variables", "address", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, None, "refused: SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": READER}, None, "refused: AccessDenied"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, None, "there are no credentials"),
        ({"AWS_ENDPOINT_URL": "no-scheme"}, None, "begins with https://"),
        ({}, f"s3://key:{SECRET}@tests/run", "keys go in"),
        ({}, "oss://tests/run", "for OSS too"),
    ],
)
def test_what_cannot_work_is_refused_before_training(s3, tmp_path, variables, address, words):
    result = kiln("train", "--sync", address or s3.address, cwd=tmp_path, status=2, **variables)
    assert words in result.stderr
    assert SECRET not in result.stderr
    assert "Traceback" not in result.stderr
