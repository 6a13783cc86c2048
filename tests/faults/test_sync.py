"""`train --sync` as processes, with a real S3 server behind a link that breaks."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from kiln.launch.rank import STARTED_AT
from tests.faults.runs import TASK, Folder, Run, free_port
from tests.runtime.commands import KILN, kiln
from tests.runtime.training import contents, environment
from tests.support.s3 import KEY, SECRET

pytestmark = pytest.mark.ci

FLAGS = ("--max-steps=60", "--checkpoint-every=5")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("whole"), "run", *FLAGS)
    run.finish()
    return run.outcome()


def test_a_run_killed_within_an_upload_ends_on_an_empty_disk_with_the_same_weights(s3, tmp_path, whole):
    run = Run(tmp_path, "run", *FLAGS, "--sync", s3.address)
    with run.started(FAULT_STEP_SECONDS="0.3") as process:
        process.wait_until(lambda: s3.newest_step() >= 10, "an upload", every=0.2)
        s3.cut(after=2**21)
        process.wait_until(lambda: s3.allowance <= 0, "half an upload")
    sent = s3.newest_step()
    assert sent < max(run.steps())
    shutil.rmtree(run.path)
    s3.restore()

    log = run.finish()
    assert f"resuming after step {sent}" in log
    assert run.outcome() == whole
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    assert "home: done, 60 steps" in kiln("runs", "pull", s3.address, "home", cwd=tmp_path).stdout
    assert (tmp_path / "home/model.safetensors").read_bytes() == (run.path / "model.safetensors").read_bytes()
    assert not (tmp_path / "home/checkpoints").exists()
    kiln("runs", "pull", s3.address, "home", cwd=tmp_path)
    assert not (tmp_path / "home/previous").exists()
    kiln("runs", "pull", s3.address, "all", "--checkpoints", cwd=tmp_path)
    assert Folder(tmp_path / "all").outcome() == whole
    kiln("runs", "delete", "--yes", "run", "home", cwd=tmp_path)
    assert not run.path.exists()
    assert not (tmp_path / "home").exists()


@pytest.mark.release
def test_an_outage_stops_no_step_and_the_same_command_sends_the_result(s3, tmp_path, whole):
    run = Run(tmp_path, "run", *FLAGS, "--sync", s3.address, "--sync-timeout=3s")
    with run.started(FAULT_STEP_SECONDS="0.05") as process:
        process.wait_for_steps(1)
        s3.cut()
        log = process.ends_with(1)
    assert "error: the run's latest state is only in run" in log
    assert run.outcome() == whole
    s3.restore()
    assert f"{s3.address} has step 60" in run.finish()
    assert s3.manifests()[-1].finished


@pytest.mark.release
def test_another_run_is_refused_also_before_the_first_checkpoint(s3, tmp_path):
    with Run(tmp_path, "first", "--sync", s3.address).started(FAULT_STEP_SECONDS="100") as process:
        process.wait_until(s3.manifests, "the start to be told", every=0.2)
        assert "holds a different run" in Run(tmp_path, "second", "--sync", s3.address, "--lr=0.5").finish(status=2)
    assert {key.partition("/")[0] for key in s3.objects()} == {"folder-0001"}


@pytest.mark.release
def test_ranks_that_are_stopped_send_their_last_step_and_one_process_goes_on(s3, tmp_path):
    flags = ("--max-steps=400", "--sync", s3.address)
    first = Run(tmp_path, "first", *flags, "--nproc-per-node=2")
    with first.started(FAULT_STEP_SECONDS="0.1") as process:
        process.wait_for_steps(3)
        process.signal_group(signal.SIGTERM)
        process.ends_with(143)
    assert s3.newest_step() == first.steps()[-1]
    second = Run(tmp_path, "second", *flags)
    second.finish()
    assert second.steps() == list(range(1, 401))
    assert [event["lost_steps"] for event in second.events("resume")] == [0]


@pytest.mark.release
def test_a_time_limit_keeps_back_what_the_link_needs(s3, tmp_path):
    run = Run(tmp_path, "run", "--max-steps=300", "--sync", s3.address, "--time-limit=10h")
    pace = run.path / ".sync/pace.json"
    with run.started(FAULT_STEP_SECONDS="5") as process:
        process.wait_until(pace.exists, "the link to be tried", every=0.2)
    assert s3.newest_step() == 1

    def after(hours, status):
        pace.write_text('{"seconds_a_byte": 1}')
        return run.finish(status=status, **{STARTED_AT: str(time.time() - hours * 3600)})

    assert "and finish after --time-limit" in after(5.1, status=75)
    assert s3.newest_step() == run.steps()[-1] < 300
    after(4.5, status=0)


@pytest.mark.release
def test_two_machines_go_on_from_the_bucket_and_each_powers_off(s3, tmp_path):
    flags = ("--max-steps=60", "--sync", s3.address, "--shutdown-when=ended")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def nodes(name, **variables):
        for rank in "01":
            (disk := tmp_path / f"{name}-{rank}").mkdir()
            run = Run(disk, "run", *flags, f"--shutdown-command=touch {disk}/off")
            yield held.enter_context(run.started(RANK=rank, **job, **variables))

    with ExitStack() as held:
        host, guest = nodes("first", FAULT_STEP_SECONDS="0.3")
        host.wait_for_steps(3)
        guest.send_signal(signal.SIGTERM)
        host.ends_with(143), guest.ends_with(143)
        stopped_at = host.folder.steps()[-1]
        host, guest = nodes("second")
        assert f"resuming after step {stopped_at}" in host.ends_with(0)
        guest.ends_with(0)
    assert host.folder.steps() == list(range(1, 61))
    assert s3.manifests()[-1].finished
    assert len(list(tmp_path.glob("*/off"))) == 4


@pytest.mark.release
def test_fit_syncs_with_keys_from_a_file(s3, tmp_path, monkeypatch):
    (keys := tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    shutil.copy(TASK, tmp_path)
    program = f"import kiln, task; kiln.fit(task.Faulty(), max_steps=5, sync={s3.address!r})"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment(), check=True)
    assert "home: done, 5 steps" in kiln("runs", "pull", s3.address, "home", cwd=tmp_path).stdout


@pytest.mark.release
def test_a_study_that_is_killed_ends_on_another_machine(s3, tmp_path):
    flags, tune = ("--epochs=2", "--trials=2", "--checkpoint-every=2", "--sync", s3.address), [*KILN, "tune"]
    with Run(tmp_path, "first", *flags).started(program=tune, FAULT_STEP_SECONDS="0.3") as process:
        process.wait_until(lambda: sum("trials/1/checkpoints" in key for key in s3.objects()) > 4, "uploads", every=0.2)
    second = Run(tmp_path, "second", *flags)
    assert "2 trials, 1 finished" in second.finish(program=tune)
    assert Folder(second.path / "trials/1").events("resume")
    assert "home: done" in kiln("runs", "pull", s3.address, "home", cwd=tmp_path).stdout
    assert contents(tmp_path / "home/trials") == contents(second.path / "trials")
    assert (
        "holds a study" in kiln("train", "--out=x", "--sync", s3.address, "--", "true", cwd=tmp_path, status=2).stderr
    )
    kiln("runs", "delete", "--yes", "home", "second", cwd=tmp_path)
    assert not (tmp_path / "home").exists() and not second.path.exists()
