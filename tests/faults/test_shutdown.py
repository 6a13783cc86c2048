"""--shutdown-when. Its command is always replaced: by one that leaves a file."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from kiln.launch.processes import HangDetector
from tests.faults.runs import TASK, Folder, Run, free_port, hear_signals, wait_until
from tests.runtime.commands import KILN, kiln
from tests.runtime.training import TRAIN, environment

pytestmark = pytest.mark.ci

STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.default_int_handler)
print(os.getpid(), subprocess.Popen(["sleep", "900"]).pid, file=open("pids", "a"), flush=True)
try:
    for n in range(12):
        print("epoch", n)
        time.sleep(1)
    time.sleep(900)
finally:
    while True:
        print("saving")
        time.sleep(1)
"""


def is_running(pid):
    return subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True).stdout.strip() not in (b"", b"Z")


@pytest.fixture
def off(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_SHUTDOWN_COMMAND", f"echo off >> {tmp_path}/off")
    return tmp_path / "off"


def test_done_waits_for_the_upload_and_is_not_stored(s3, tmp_path, off):
    run = Run(tmp_path, "run", "--max-steps=10", "--sync", s3.address, "--sync-timeout=1s", "--shutdown-when=done")
    with run.started(FAULT_STEP_SECONDS="0.1") as process:
        process.wait_for_steps(1)
        s3.cut()
        process.wait_until(lambda: "STILL ON AND BILLING" in process.log.read_text(), "the wait", every=0.2)
        assert run.summary()["status"] == "done"
        assert not off.exists()
        s3.restore()
        process.ends_with(0)
    assert off.read_text() == "off\n"
    assert s3.manifests()[-1].finished
    assert "shutdown" not in (run.path / "settings.json").read_text()


@pytest.mark.parametrize("when", ["done", "ended"])
def test_a_failure(tmp_path, off, when):
    (tmp_path / "bug-0").touch()
    assert "a bug in the task" in Run(tmp_path, "run", f"--shutdown-when={when}").finish(status=1)
    assert off.exists() == (when == "ended")


@pytest.mark.release
def test_after_a_kill_the_last_checkpoint_is_sent_first(s3, tmp_path, off):
    run = Run(
        tmp_path, "run", "--max-steps=9999", "--checkpoint-every=2", "--sync", s3.address, "--shutdown-when=ended"
    )
    with run.started(FAULT_STEP_SECONDS="0.1") as process:
        process.wait_for_steps(1)
        s3.cut()
        process.wait_for_steps(6)
        os.kill(process.trainer(), signal.SIGKILL)
        process.wait_until(lambda: "STILL ON AND BILLING" in process.log.read_text(), "the wait", every=0.2)
        s3.restore()
        process.ends_with(137)
    assert off.exists()
    assert s3.newest_step() == int(run.last_checkpoint().name[5:15])


@pytest.mark.release
def test_a_stall_ends_the_run_and_slow_steps_do_not(tmp_path, off):
    run = Run(tmp_path, "run", "--max-steps=9999", "--shutdown-when=ended", "--stall-timeout=15s")
    with run.started(FAULT_STEP_SECONDS="1") as process:
        process.wait_for_steps(17)
        os.kill(process.trainer(), signal.SIGSTOP)
        assert "the run has stalled" in process.ends_with(1)
        assert subprocess.run(["pgrep", "--runstates=T", f"--pgroup={process.pid}"]).returncode == 1
    assert off.exists()


def test_ctrl_c_and_a_second_command_leave_the_machine_on_and_a_lost_connection_does_not(tmp_path, off):
    run = Run(tmp_path, "run", "--max-steps=9999", "--shutdown-when=ended", FAULT_STEP_SECONDS="0.1")
    with run.started() as process:
        process.wait_for_steps(1)
        assert "another command is running" in run.finish(status=2)
        process.signal_group(signal.SIGINT)
        process.ends_with(130)
    assert run.summary()["status"] == "stopped"
    assert not off.exists()
    with run.started() as process:
        process.wait_for_steps(1)
        process.signal_group(signal.SIGHUP)
        process.ends_with(129)
    assert run.events("signal")[-1]["cause"] == "SIGHUP"
    assert off.exists()


@pytest.mark.release
def test_of_two_scripts_the_last_powers_off(tmp_path, off):
    (tmp_path / "wait.py").write_text(
        "import os, time\nopen('up', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)"
    )
    (tmp_path / "quick.py").write_text("")
    with subprocess.Popen(
        [*TRAIN, "--shutdown-when=done", "wait.py"], cwd=tmp_path, env=environment(), stdin=subprocess.DEVNULL
    ) as slow:
        wait_until((tmp_path / "up").exists, "the script")
        assert (
            "stays on for another run"
            in kiln("train", "--shutdown-when=done", "quick.py", cwd=tmp_path, TMPDIR=str(tmp_path)).stderr
        )
        assert not off.exists()
        (tmp_path / "go").touch()
    assert (slow.returncode, off.read_text()) == (0, "off\n")


def test_a_typo_powers_off_only_a_machine_that_nobody_watches(tmp_path, off):
    def status(**options):
        command = [*TRAIN, "--data=typo", "--shutdown-when=ended"]
        options |= {"capture_output": True, "start_new_session": True, "stdin": subprocess.DEVNULL}
        return subprocess.run(command, cwd=tmp_path, env=environment(), **options).returncode

    terminal = os.ttyname(pty.openpty()[1])
    assert status(preexec_fn=lambda: os.open(terminal, os.O_RDWR)) == 2
    assert not off.exists()
    assert status() == 2
    assert off.exists()


@pytest.mark.release
def test_before_the_first_batch_idle_reading_is_a_stall_and_copying_or_waiting_for_a_copy_is_not(tmp_path):
    programs = {
        "idle": "while True: open('/dev/zero', 'rb', 0).read(200); time.sleep(0.1)",
        "copying": "while True: open('/dev/zero', 'rb', 0).read(200_000); time.sleep(0.1)",
        "waiting": "fcntl.flock(open('lock'), fcntl.LOCK_EX)",
    }
    (heartbeat := tmp_path / "heartbeat").touch()
    os.utime(heartbeat, (0, 0))
    with (tmp_path / "lock").open("w") as lock, ExitStack() as held:
        fcntl.flock(lock, fcntl.LOCK_EX)
        watches = {}
        for name, program in programs.items():
            command = [sys.executable, "-c", f"import fcntl, time; print(flush=True)\n{program}"]
            process = held.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE))
            held.callback(process.kill)
            process.stdout.readline()
            watches[name] = HangDetector(lambda pid=process.pid: [psutil.Process(pid)], heartbeat)
        for _ in range(3):
            time.sleep(1)
            silences = {name: watch.silence() for name, watch in watches.items()}
    assert [name for name, seconds in silences.items() if seconds > 1.5] == ["idle"]


def test_a_command_that_cannot_work_is_told(tmp_path):
    (tmp_path / "quick.py").write_text("")
    for command, status, words in (("no-such-program now", 2, "needs no-such-program"), ("false", 1, "still on")):
        flags = ["--shutdown-when=done", f"--shutdown-command={command}"]
        assert words in kiln("train", *flags, "quick.py", cwd=tmp_path, status=status).stderr


@pytest.mark.release
def test_a_detached_study_powers_off_once(tmp_path, off):
    flags = ["--task", TASK, "--trials=2", "--max-steps=3", "--out=study", "--detach"]
    kiln("tune", *flags, cwd=tmp_path, KILN_SHUTDOWN_WHEN="ended")
    wait_until(off.exists, "the power-off", every=0.2)
    time.sleep(1)
    assert off.read_text() == "off\n"
    assert '"status": "done"' in (text := (tmp_path / "study/study.json").read_text())
    assert "shutdown" not in text.replace(str(TASK), "").replace(str(tmp_path), "")


@pytest.mark.release
def test_a_study_with_slow_steps_has_not_stalled_and_one_whose_trial_hangs_has(tmp_path, off):
    run = Run(tmp_path, "study", "--trials=1", "--max-steps=9999", "--shutdown-when=ended", "--stall-timeout=8s")
    trial = Folder(run.path / "trials/0")
    with run.started(program=[*KILN, "tune"], FAULT_STEP_SECONDS="1") as process:
        process.wait_until(lambda: len(trial.steps()) > 12, "slow steps", every=0.2)
        for each in psutil.Process(process.trainer()).children(recursive=True):
            each.suspend()
        assert "the run has stalled" in process.ends_with(1)
    assert off.exists()


@pytest.mark.release
@pytest.mark.parametrize("launch", [[], ["--torchrun", "--nproc-per-node=2"]], ids=["alone", "torchrun"])
def test_a_script_stalls_once_it_falls_silent(tmp_path, off, launch):
    (tmp_path / "hang.py").write_text(STUBBORN)
    run = Run(tmp_path, "script")
    run.flags = ["--shutdown-when=ended", "--stall-timeout=8s", *launch, "hang.py"]
    with run.started() as process:
        log = process.ends_with(1)
    assert log.index("epoch 11") < log.index("hang.py has stalled")
    assert off.exists()
    assert not any(is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@pytest.mark.release
def test_a_detached_script_powers_off_at_its_end(tmp_path, off):
    (tmp_path / "quick.py").write_text("print('hello')")
    kiln("train", "--detach", "--shutdown-when=done", "quick.py", cwd=tmp_path)
    wait_until(off.exists, "the power-off", every=0.2)
    assert "hello" in (tmp_path / "runs/quick.log").read_text()


@pytest.mark.release
def test_on_a_terminal_ctrl_c_calls_the_power_off_off(tmp_path, off):
    (tmp_path / "quick.py").write_text("")
    screen, terminal = pty.openpty()
    command = [*TRAIN, "--shutdown-when=done", "quick.py"]
    options = {"stdin": terminal, "stderr": terminal, "preexec_fn": hear_signals}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **options) as process, os.fdopen(screen) as lines:
        os.close(terminal)
        next(line for line in lines if "Ctrl-C keeps it on" in line)
        process.send_signal(signal.SIGINT)
        assert "the machine stays on" in next(lines)
    assert (process.returncode, off.exists()) == (0, False)


@pytest.mark.release
def test_only_the_first_machine_of_a_script_has_to_print(tmp_path, off):
    (tmp_path / "quiet.py").write_text(
        "import os, time\nfor _ in range(15):\n    time.sleep(1)\n    os.environ['RANK'] == '0' and print('step')"
    )
    run = Run(tmp_path, "script", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    run.flags = ["--shutdown-when=ended", "--torchrun"]
    with (
        run.started("--stall-timeout=2m", "quiet.py", RANK="0") as host,
        run.started("--stall-timeout=5s", "quiet.py", RANK="1") as guest,
    ):
        host.ends_with(0), guest.ends_with(0)
    assert "alone has no effect" in kiln("train", "--stall-timeout=5s", "quiet.py", cwd=tmp_path, status=2).stderr


@pytest.mark.release
def test_a_script_hears_a_terminals_ctrl_c_once(tmp_path, off):
    (tmp_path / "count.py").write_text(
        "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [2])\nprint('up', flush=True)\n"
        "signal.sigwait([2])\nprint('twice' if signal.sigtimedwait([2], 2) else 'once')"
    )
    screen, terminal = pty.openpty()
    name = os.ttyname(terminal)
    options = {"start_new_session": True, "preexec_fn": lambda: (hear_signals(), os.open(name, os.O_RDWR))}
    options |= {"stdin": terminal, "stdout": subprocess.PIPE}
    command = [*TRAIN, "--shutdown-when=ended", "count.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **options) as process:
        process.stdout.readline()
        for number in (signal.SIGSTOP, signal.SIGCONT) * 2:  # as Ctrl-Z and fg do
            time.sleep(0.25)
            process.send_signal(number)
        process.send_signal(signal.SIGSTOP)  # so that an echo would not merge with the first
        os.write(screen, b"\x03")
        time.sleep(0.5)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == b"once\n"
    assert not off.exists()


@pytest.mark.release
def test_the_ranks_of_a_script_end_with_a_train_that_is_killed(tmp_path):
    (tmp_path / "hang.py").write_text(STUBBORN)
    run = Run(tmp_path, "script")
    run.flags = ["--torchrun", "--nproc-per-node=1", "hang.py"]
    with run.started() as process:
        process.wait_until(lambda: "epoch" in process.log.read_text(), "the script")
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert wait_until(lambda: not any(map(is_running, pids)), "the ranks to end", every=0.2)
