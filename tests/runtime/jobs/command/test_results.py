"""No start of `train` loses a result or leaks a secret. These are real processes."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from kiln.errors import InputError
from kiln.rundir.manage import keep_earlier_files
from kiln.rundir.records import CommandRecord
from tests.faults.commands import Command
from tests.faults.runs import free_port, wait_until
from tests.runtime.commands import kiln
from tests.runtime.training import TRAIN, environment

FROM_SCRATCH = """
import os, pathlib, shutil, sys
out = pathlib.Path(os.environ["KILN_OUT"])
step = int((out / "ckpt.pt").read_text()) if "--resume" in sys.argv else 0
if "--clear" in sys.argv:
    shutil.rmtree(out), out.mkdir()
(out / "ckpt.pt").write_text(str(step + int(os.environ["STEPS"])))
(out / "vocab.bin").write_text("the same")
print("loss", file=open(out / "losses.csv", "a"))
sys.exit(75)
"""


def files_in(folder, pattern):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob(pattern)}


@pytest.mark.parametrize("words", [[], ["--clear"]])
def test_a_script_that_starts_from_scratch_destroys_no_checkpoint(tmp_path, words):
    (tmp_path / "a.py").write_text(FROM_SCRATCH)
    run = Command(tmp_path, "run", "a.py", *words)
    assert "resumes only if it looks for its checkpoint" in run.finish(status=75, STEPS="900")
    assert "ckpt.pt; the earlier start's are in run/previous/1" in run.finish(status=75, STEPS="2")
    run.finish(status=75, STEPS="1")
    assert sorted(files_in(run.path, "ckpt.pt").values()) == ["1", "2", "900"]
    assert list(files_in(run.path, "*.bin")) == ["vocab.bin"] and list(files_in(run.path, "*.csv")) == ["losses.csv"]
    assert not list(tmp_path.rglob("*kiln-kept*"))


def test_resume_args_are_added_on_later_starts_and_by_a_rerun(tmp_path):
    (tmp_path / "a.py").write_text(FROM_SCRATCH)
    run = Command(tmp_path, "run", "--resume-args=--resume", "a.py", STEPS="5")
    assert "starts it again, with --resume" in run.finish(status=75)
    run.finish(status=75)
    kiln("runs", "rerun", "run", cwd=tmp_path, status=75, STEPS="5")
    assert files_in(run.path, "ckpt.pt") == {"ckpt.pt": "15"}
    run.flags.insert(0, "--fresh")
    run.finish(status=75)
    assert (run.path / "ckpt.pt").read_text() == "5"
    assert "needs a run folder" in kiln("train", "--resume-args=x", "a.py", cwd=tmp_path, status=2).stderr


def test_another_command_destroys_no_result_whatever_its_name_and_even_if_it_resumes(tmp_path):
    first = "cd run; mkdir fold0 fold1; echo A | tee fold0/m.bin fold1/m.bin lr1.pt; touch -d -1hour fold0/*"
    second = "cd run; rm lr1.pt; for f in fold0/m.bin fold1/m.bin lr3.pt; do echo B > $f; done"
    for script in (first, second):
        Command(tmp_path, "run", "--resume-args=", "--", "sh", "-c", script).finish()
    assert files_in(tmp_path / "run/previous/1", "*.*") == dict.fromkeys(
        ["fold0/m.bin", "fold1/m.bin", "lr1.pt"], "A\n"
    )


def test_resume_args_wait_for_a_checkpoint(tmp_path):
    script = 'echo 1 > run/args.pkl; echo "given $0"; exit 1'
    assert "given resume" not in Command(
        tmp_path, "run", "--resume-args=resume", "--max-restarts=1", "--", "sh", "-c", script
    ).finish(status=1)


def test_a_checkpoint_on_another_disk_is_copied(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        script = (
            f"ln -sfn {disk} run/ck; rm -rf run/ck/*; mkdir run/ck/step_$N; echo $N > run/ck/step_$N/m.bin; exit 75"
        )
        for step in ("9000", "1"):
            Command(tmp_path, "run", "--", "sh", "-c", script, N=step).finish(status=75)
    assert files_in(tmp_path / "run/previous", "m.bin") == {"1/ck/step_9000/m.bin": "9000\n"}


def test_without_room_for_a_copy_a_start_is_refused_unless_it_is_known_to_resume(tmp_path, monkeypatch):
    Command(tmp_path, "run", "--", "sh", "-c", "echo 1 > run/ckpt.pt; exit 75").finish(status=75)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1))
    with pytest.raises(InputError, match="no room for a copy"):
        keep_earlier_files(CommandRecord(tmp_path / "run"), {}, continues=True, is_resuming=False)
    keep_earlier_files(CommandRecord(tmp_path / "run"), {}, continues=True, is_resuming=True)


@pytest.mark.ci
@pytest.mark.skipif(os.getuid() != 0, reason="it mounts a small disk")
def test_a_command_that_fills_the_disk_and_succeeds_is_done(tmp_path):
    (tmp_path / "disk").mkdir()
    train = " ".join([*TRAIN, "--out=disk/run -- sh -c 'cat /dev/zero > disk/run/big; seq 9999'"])
    script = f"mount -t tmpfs -o size=2m none disk && {train} >/dev/null && {sys.executable} -m kiln runs list disk"
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert " done " in result.stdout, result.stderr


@pytest.mark.ci
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (
            '(sleep 4; echo 1 > "$KILN_OUT/model.bin") >/dev/null & '
            'while sleep 1; do echo 1; done > "$KILN_OUT/gpu.log" &',
            None,
        ),
        (
            'mkdir ../d$$; ln -s ../d$$ out; seq 999999 > out/model.x; echo 1 > "$KILN_OUT/a.json"',
            "model.x, outside run",
        ),
        ('mkdir disk; ln -s "$PWD/disk" "$KILN_OUT/out"; echo 1 > "$KILN_OUT/out/model.bin"', None),
        ('mkdir out; echo 1 > out/model.bin; echo 1 > "$KILN_OUT/scores.csv"', "out/model.bin, outside run"),
        ('echo 1 > "$KILN_OUT/train.log"', "nothing but logs"),
        ('echo 1 > "$KILN_OUT/a.pt"; echo 1 > "$KILN_OUT/cartpole.env"', "cartpole.env, which may hold credentials"),
        ("""printf '["db://a:%s@b"]' $$ > "$KILN_OUT/answers.json\"""", "answers.json holds text that looks like"),
        ('echo 1 > "$KILN_OUT/model.bin"; echo A=1 > "$KILN_OUT/.env"', None),
    ],
    ids=[
        "a background process",
        "behind a link in the working directory",
        "a link",
        "elsewhere",
        "only logs",
        "held back",
        "masked",
        ".env",
    ],
)
def test_the_machine_powers_off_only_if_the_bucket_has_the_result(s3, tmp_path, hook, script, reason):
    flags = [
        "--sync",
        s3.address,
        "--shutdown-when=done",
        f"--shutdown-command=touch {tmp_path}/off",
        "--stall-timeout=6s",
    ]
    said = Command(tmp_path, "run", *flags, "--notify", hook.url, "--", "sh", "-c", script).finish()
    assert (tmp_path / "off").exists() == any(key.endswith("model.bin") for key in s3.objects()) == (not reason)
    assert not reason or (reason in said and reason in hook.posts[-1]["cause"])


@pytest.mark.ci
def test_a_run_does_not_power_off_what_another_has_left_only_on_the_machine(s3, tmp_path):
    flags = ["--shutdown-when=done", f"--shutdown-command=touch {tmp_path}/off"]
    waiting = Command(tmp_path, "b", *flags, "--", "sh", "-c", "echo ready; until [ -e go ]; do sleep 0.1; done")
    with waiting.started() as process:
        process.wait_until(lambda: "ready" in waiting.log(), "the start")
        Command(tmp_path, "a", *flags, "--sync", s3.address, "--", "sh", "-c", "echo 1 > m.pt; exit 9").finish(status=9)
        (tmp_path / "go").touch()
        assert "has results only here" in process.ends_with(0)
    assert not (tmp_path / "off").exists()


@pytest.mark.parametrize("words", [["a.py"], ["--task=a.py", "--out=runs"]], ids=["a script", "a task"])
def test_a_detached_log_has_no_secret(tmp_path, words):
    (tmp_path / "a.py").write_text(
        "import os; print(os.environ['HF_TOKEN'], 'ended'); raise OSError(os.environ['HF_TOKEN'])"
    )
    subprocess.run(
        [*TRAIN, "--detach", *words], cwd=tmp_path, env=environment(HF_TOKEN="s3cret-value-0123"), capture_output=True
    )
    (log,) = (tmp_path / "runs").glob("*.log")
    wait_until(lambda: "OSError: ***" in log.read_text(), "the error", every=0.1)
    assert "*** ended" in log.read_text() and "s3cret" not in log.read_text()


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.ci)])
def test_ranks_on_one_machine_listen_on_loopback_alone(tmp_path, nodes):
    waits = "import time, torch\ntorch.distributed.init_process_group('gloo')\nopen('ready', 'w')\ntime.sleep(99)"
    (tmp_path / "a.py").write_text(waits)
    job = {"WORLD_SIZE": str(nodes), "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
    run = Command(tmp_path, "run", "--torchrun", f"--nproc-per-node={3 - nodes}", "a.py", **job)
    with ExitStack() as held:
        jobs = [held.enter_context(run.started(RANK=str(node))) for node in range(nodes)]
        jobs[0].wait_until((tmp_path / "ready").exists, "the ranks", every=0.1)
        processes = [
            each for job in jobs for each in (psutil.Process(job.pid), *psutil.Process(job.pid).children(True))
        ]
        found = [it.laddr.ip for each in processes for it in each.net_connections("tcp") if it.status == "LISTEN"]
    assert len(found) >= 3 and set(found) == {"127.0.0.1"}
