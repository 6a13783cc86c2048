"""The real TensorBoard and W&B libraries read back what a run sent. W&B is offline, or aimed at a port of our own."""

import json
import signal
import socket
import struct
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

from kiln.rundir.manage import delete_job
from tests.faults.runs import Run, wait_until

pytestmark = pytest.mark.ci

OFFLINE = {"WANDB_MODE": "offline"}
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def wandb_at_home(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it takes connections, and never answers
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        yield


def board(run, tag):
    reader = EventAccumulator(str(run.path / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    points = reader.Tensors(tag) if tag in reader.Tags()["tensors"] else []
    return [(point.step, pytest.approx(make_ndarray(point.tensor_proto).item())) for point in points]


def wandb_records(run):
    """The files are LevelDB logs: blocks of 32 KiB, in which each piece of a record has a header of seven bytes."""
    records = []
    for path in sorted(run.path.glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while (at := at + (left if (left := -at % 2**15) < 7 else 0)) + 7 <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4) and at <= len(data):
                records.append(Record.FromString(whole))
                whole = b""
    return records


def of(kind, run):
    return [getattr(record, kind) for record in wandb_records(run) if record.HasField(kind)]


def history(run, key):
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item} for row in of("history", run)
    ]
    return [(row["_step"], row[key]) for row in rows if key in row]


def test_both_continue_one_run_after_a_kill(tmp_path):
    flags = "--epochs", 6, "--checkpoint-every", 20, "--tensorboard", "--wandb", "team/pets"
    run = Run(tmp_path, "run", *flags, WANDB_API_KEY=KEY, **OFFLINE)
    with run.started(FAULT_STEP_SECONDS="0.1") as process:
        process.wait_until(lambda: 25 in run.steps(), "step 25")
        process.signal_group(signal.SIGKILL)
    wait_until(lambda: of("exit", run), "the killed run's last words", every=0.2)
    assert ["killed" in alert.text for alert in of("alert", run)] == [True]
    run.finish()
    losses = [(event["step"], event["loss"]) for event in run.events("step")]
    wait_until(lambda: len(of("exit", run)) == 2 and len(board(run, "train/loss")) >= 54, "the rest", every=0.2)
    assert len(losses) == 54 and run.events("resume")[0]["lost_steps"]
    assert board(run, "train/loss") == history(run, "train/loss") == losses
    scores = [(event["step"], event["metrics"]["accuracy"]) for event in run.events("validation")]
    assert board(run, "val/accuracy") == scores and dict(history(run, "val/accuracy"))[54] == scores[-1][1]
    assert len({(each.run_id, each.entity, each.project) for each in of("run", run)}) == 1
    assert (of("run", run)[0].project, [each.exit_code for each in of("exit", run)]) == ("pets", [1, 0])
    assert not [path for path in run.path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert delete_job(run.path) == []


@pytest.mark.release
def test_a_failure_is_an_alert_and_no_key_means_offline(tmp_path):
    run = Run(tmp_path, "run", "--epochs", 500, "--wandb", "pets", FAULT_STEP_SECONDS="0.1")
    with run.started() as process:
        process.wait_until(lambda: any("logged offline" in each["cause"] for each in run.events("warning")), "a word")
        Path(tmp_path, "bug-0").touch()
        process.ends_with(1)
    (alert,) = wait_until(lambda: of("alert", run), "the alert", every=0.2)
    assert "a bug in the task" in alert.text and alert.level == "ERROR"


@pytest.mark.release
def test_a_server_that_hangs_holds_no_step_and_a_finished_run_catches_up(tmp_path):
    run = Run(tmp_path, "run", "--epochs", 2, "--wandb", "pets", WANDB_API_KEY=KEY)
    assert "W&B has not received the whole run yet" in run.finish()
    assert run.summary()["status"] == "done"
    run.flags = run.flags[:-2]
    assert "this run is finished" in run.finish("--tensorboard")
    wait_until(lambda: len(board(run, "train/loss")) == 18, "the curve", every=0.2)
