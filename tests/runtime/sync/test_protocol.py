"""--sync of `train`'s own runs, with a real S3 server. The test plays the trainer."""

import os

import pytest

from kiln.checkpoints import CheckpointDir
from kiln.errors import InputError
from kiln.settings.value_types import Address
from kiln.storage import Bucket, Unreachable
from kiln.sync.push import SyncConflictError
from tests.runtime.commands import kiln
from tests.runtime.sync.machines import TrainingMachine
from tests.support.s3 import READER, SECRET

pytestmark = pytest.mark.ci


class Machine(TrainingMachine):
    def reach(self, step, *, score=None, size=0):
        return self.save(step, os.urandom(size) if size else None, score=score).push()


@pytest.fixture
def machine(s3, tmp_path):
    return lambda name: Machine(tmp_path / name, Bucket(Address(s3.address)))


def test_a_new_machine_gets_the_newest_and_the_best_and_the_bucket_keeps_two_steps(machine, s3):
    a = machine("a").start().reach(10, score=[1.0], size=4 * 10**6)
    s3.carried = 0
    a.reach(20).reach(30).reach(40)
    assert s3.carried < 10**6, "the best checkpoint was sent again"
    assert [each.step for each in s3.manifests()] == [30, 40]
    assert not any("step-0000000020" in key for key in s3.objects())
    assert machine("b").start().checkpoints == ["step-0000000040", "step-0000000010-validated"]


def test_a_stale_machine_changes_nothing_and_catches_up_at_its_next_start(machine, s3):
    a = machine("a").start().reach(10)
    machine("b").start().reach(50)
    before = s3.objects()
    assert a.reach(20).sync.pusher.step_ahead == 50
    assert s3.objects() == before
    assert a.start().newest == (50, "b")
    assert CheckpointDir(a.path / "previous/1/checkpoints").newest_step() == 20


@pytest.mark.parametrize("change", [{"fresh": True}, {"lr": 0.5}, {"steps": 2000}])
def test_a_changed_run_is_newer_than_any_step_of_the_one_before(machine, s3, change):
    a = machine("a").start().reach(100)
    earlier = s3.objects()
    machine("b").start(**change).reach(110)
    assert set(earlier) <= set(s3.objects())
    a.reach(900)
    assert any(key.startswith("folder-0001") and "step-0000000900" in key for key in s3.objects())
    assert machine("c").start(**change | {"fresh": False}).newest == (110, "b")


def test_two_runs_never_share_an_address(machine):
    a, b = machine("a").start(), machine("b").start(lr=0.2)
    a.reach(10)
    with pytest.raises(SyncConflictError):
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
    (a.path / "checkpoints/step-0000000010/model.safetensors").write_bytes(b"rot")
    assert a.start().newest == (10, "a")


def test_what_was_sent_is_safe_in_an_outage_and_what_was_not_is_not(machine, s3):
    a = machine("a").start().reach(10)
    s3.cut()
    assert a.start().sync.push(is_last=True) == "step 10"
    with pytest.raises(Unreachable):
        a.reach(20)


def test_an_earlier_generation_can_be_pulled(machine, s3, tmp_path):
    a = machine("a").start().reach(10)
    a.exit(0)
    a.push()
    machine("b").start(fresh=True).push()
    assert "--generation 1" in kiln("runs", "pull", s3.address, cwd=tmp_path, status=2).stderr
    assert "done, 10 steps" in kiln("runs", "pull", s3.address, "--generation=1", cwd=tmp_path).stdout


def test_an_upload_that_breaks_does_not_count_and_its_parts_are_cleared(machine, s3):
    a = machine("a").start().reach(10)
    s3.cut(after=20 * 2**20)
    with pytest.raises(Unreachable):
        a.reach(20, size=48 * 2**20)

    def begun():
        return s3.fs.call_s3("list_multipart_uploads", Bucket="tests", Prefix=s3.path[6:]).get("Uploads", [])

    assert begun()
    s3.restore()
    b = machine("b").start()
    assert b.newest == (10, "a")
    b.reach(30).reach(40)
    assert not begun()
    assert not any("step-0000000020" in key for key in s3.objects())


def test_a_damaged_best_checkpoint_does_not_cost_the_newest(machine, s3, capsys):
    machine("a").start().reach(10, score=[1.0]).reach(20).reach(30)
    s3.fs.rm_file(f"{s3.path}/" + next(key for key in s3.objects() if key.endswith("validated/model.safetensors")))
    assert machine("b").start().checkpoints == ["step-0000000030"]
    assert "the older checkpoint checkpoints/step-0000000010-validated is damaged" in capsys.readouterr().err


def test_of_two_machines_that_finish_each_keeps_its_model(machine, s3):
    for each in [machine(name).start() for name in "ab"]:
        each.reach(10).exit(0, each.path.name.encode())
        each.push(is_last=True)
    assert len({each.files["model.safetensors"].sha256 for each in s3.manifests() if each.finished}) == 2


@pytest.mark.parametrize("name", ["model.safetensors", "/save-", "events.jsonl"])
def test_a_damaged_save_is_skipped_and_can_be_replaced(machine, s3, name, capsys):
    a = machine("a").start().reach(10).write({"events.jsonl": b"{}\n"})
    before = s3.objects()
    a.reach(20)
    key = f"{s3.path}/" + next(key for key in s3.objects() if key not in before and name in key)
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
    assert "the run resumes" in capsys.readouterr().err
    with pytest.raises(Unreachable):
        machine("b").start()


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
