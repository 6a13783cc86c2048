"""`train --out DIR COMMAND`, as real processes."""

import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import time
import urllib.request

import pytest

from tests.faults.commands import Command
from tests.faults.runs import free_port, hear_signals, wait_until
from tests.faults.test_shutdown import is_running
from tests.runtime.commands import kiln, kiln_json
from tests.runtime.nvml_stub import Card, stub_environment
from tests.runtime.training import TRAIN, environment, run_train

ARGUMENTS = ["--epochs", "true", "--", "-m", "a b", "$HOME", "--out=x", ""]
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('KILN_OUT')])); sys.exit(7)"
SAVING = """
import os, signal, sys, time
got = []
signal.signal(signal.SIGTERM, lambda number, frame: got.append(number))
print("ready", os.getpid())
while not got:
    time.sleep(0.02)
time.sleep(1)
print("saved after", len(got), "signal")
"""


@pytest.mark.parametrize("out", [[], ["--out", "run"]])
@pytest.mark.parametrize("words", [["show.py"], ["show.sh"], ["bare"], ["-m", "show"], ["--", "python3", "show.py"]])
def test_each_kind_of_command_gets_its_arguments_and_gives_its_status(tmp_path, out, words):
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "show.sh").write_text('[[ -n $BASH ]] && python3 show.py "$@"')
    (tmp_path / "bare").write_text('#!/bin/sh\npython3 show.py "$@"')
    (tmp_path / "python3").mkdir()
    result = run_train(*out, "--deterministic", *words, *ARGUMENTS, cwd=tmp_path)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == [ARGUMENTS, str(tmp_path / "run") if out else None]
    assert (tmp_path / "run").exists() == bool(out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sync", "s3://b/x", "a.py"], "--sync needs a run folder"),
        (["--out", "run", "--lr", "1", "a.py"], "--lr has no effect on a script"),
        (["--", "no-such-program"], "there is no program or script no-such-program"),
        (["sh", "-c", "true"], "put -- before it"),
        (["--", "A=1", "true"], "put `env` before"),
        (["--out", ".", "--fresh", "a.py"], "--fresh would move every file"),
        (["--out", "s3://b/x", "a.py"], "give the bucket's address to --sync"),
        (["-m"], "no module follows -m"),
        (["-m", "a.py"], "a.py is not a module's name"),
        (["windows.sh"], "Windows line endings"),
        (["--out", "used", "a.py"], "holds events.jsonl, which this run did not write"),
    ],
)
def test_refusals(tmp_path, words, message):
    (tmp_path / "a.py").touch()
    (tmp_path / "windows.sh").write_bytes(b"echo a\r\n")
    (tmp_path / "used").mkdir()
    (tmp_path / "used/events.jsonl").touch()
    result = run_train(*words, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert [each.name for each in tmp_path.glob("*/*")] == ["events.jsonl"]


def test_a_terminal_stays_one_and_ctrl_c_comes_once(tmp_path):
    asks = "import os; print(os.isatty(0), os.isatty(1), os.isatty(2), os.get_terminal_size()[0], input('name? '))"
    (tmp_path / "a.py").write_text(asks + SAVING.replace("SIGTERM", "SIGINT"))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 123, 0, 0))

    def take_terminal():
        hear_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    options = {"cwd": tmp_path, "env": environment(), "start_new_session": True, "preexec_fn": take_terminal}
    with subprocess.Popen([*TRAIN, "--out", "run", "a.py"], **streams, **options) as process:
        os.close(theirs)
        shown = b""
        for prompt, typed in ((b"name? ", b"Ada\n"), (b"ready", b"\x03"), (b"the run is in", b"")):
            while prompt not in shown:
                shown += os.read(ours, 1000)
            os.write(ours, typed)
    os.close(ours)
    assert process.returncode == 0
    assert b"True True True 123 Ada\r\n" in shown and b"\r\r" not in shown
    assert "saved after 1 signal" in (tmp_path / "run/kiln.log").read_text()


@pytest.mark.ci
@pytest.mark.parametrize("to", ["train", "the group", "kiln runs stop"])
@pytest.mark.parametrize(("words", "status"), [(["a.py"], 0), (["--", "sh", "-c", "python3 a.py; echo next"], 143)])
def test_a_stop_reaches_the_script_once_even_below_a_shell(tmp_path, to, words, status):
    (tmp_path / "a.py").write_text(SAVING)
    run = Command(tmp_path, "run", "--max-restarts=1", *words)
    with run.started() as process:
        process.wait_until(lambda: "ready" in run.log(), "the start")
        if to == "kiln runs stop":
            assert kiln("runs", "stop", "run", cwd=tmp_path).stdout == "run: stopped\n"
        else:
            (process.send_signal if to == "train" else process.signal_group)(signal.SIGTERM)
        assert "saved after 1 signal" in process.ends_with(status)
    assert [run.summary()[key] for key in ("status", "signal", "restarts")] == ["stopped", 15, 0]


@pytest.mark.ci
def test_no_process_outlives_a_killed_train(tmp_path):
    (tmp_path / "a.py").write_text(SAVING)
    run = Command(tmp_path, "run", "--", "sh", "-c", "setsid python3 a.py; echo next")
    with run.started() as process:
        process.wait_until(lambda: "ready" in run.log(), "the start")
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not is_running(int(run.log().split()[-1])), "the script's end")
    assert kiln_json("runs", "show", "run", cwd=tmp_path)["state"] == "killed"
    Command(tmp_path, "run", "--", "true").finish()
    assert [each["cause"] for each in run.events("fault")] == ["it was killed."]


@pytest.mark.parametrize(
    ("script", "own_status"), [(SAVING, 0), (SAVING + "time.sleep(900)", 137)], ids=["saves", "stays"]
)
def test_the_time_limit(tmp_path, script, own_status):
    (tmp_path / "a.py").write_text(script)
    run = Command(tmp_path, "run", "--time-limit=6s", "--max-restarts=1", "a.py")
    assert "saved after 1 signal" in run.finish(status=75)
    assert [run.summary()[key] for key in ("status", "time_limit", "exit_status")] == ["stopped", True, own_status]


@pytest.mark.ci
def test_a_crash_and_a_hang_restart_only_if_asked(tmp_path):
    script = 'echo x >> "$KILN_OUT/starts"; n=$(wc -l < "$KILN_OUT/starts"); sleep 900 & echo $! >> pids\n'
    (tmp_path / "a.sh").write_text(script + "case $n in 1|2) exit 9;; 3) wait;; *) kill $!;; esac")
    Command(tmp_path, "run", "a.sh").finish(status=9)
    run = Command(tmp_path, "run", "--max-restarts=5", "--stall-timeout=2s", "a.sh")
    log = run.finish()
    assert "restart 1 of 5: a.sh exited with status 9" in log and "restart 2 of 5: a.sh has stalled" in log
    assert (run.summary()["status"], run.summary()["restarts"], len(run.events("fault"))) == ("done", 2, 3)
    assert not any(map(is_running, (tmp_path / "pids").read_text().split()))


def test_it_is_a_run_like_any_other(tmp_path, hook):
    (tmp_path / "beside.py").write_text("OOM = 'CUDA out of memory. Tried to allocate <b>2 GiB'")
    ends = "import beside, pathlib\nif not pathlib.Path('mended').exists(): raise RuntimeError(beside.OOM)"
    (tmp_path / "a.py").write_text(f"import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n{ends}")
    port, gpu = free_port(), stub_environment([Card(utilization=80)] * 2) | {"KILN_SKIP_CHECK": "1"}
    flags = ["--allocator=default", f"--metrics-port={port}", "--price=$3600", f"--notify={hook.url}"]
    started = run_train("--out=runs/mine", "--detach", "--json", *flags, "a.py", cwd=tmp_path, **gpu)
    run = Command(tmp_path, "runs/mine")
    try:
        assert started.returncode == 0, started.stderr
        assert json.loads(started.stdout)["out"] == "runs/mine"
        wait_until(lambda: sum(bool(each["cards"]) for each in run.events("resources")) > 1, "readings")
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        assert 'kiln_gpu_utilization_ratio{gpu="1"' in metrics and "kiln_train_progress" not in metrics
        (job,) = kiln_json("runs", "list", cwd=tmp_path)
        assert (job["kind"], job["state"], job["model"]) == ("command", "running", "a.py")
    finally:
        (tmp_path / "go").touch()
    assert "a.py ran out of GPU memory" in kiln("runs", "logs", "--follow", "mine", cwd=tmp_path).stdout
    wait_until(lambda: hook.posts, "the notification")
    assert (hook.posts[0]["status"], "ran out of GPU memory" in hook.posts[0]["cause"]) == ("failed", True)
    assert "Traceback" in (run.path / "out-of-memory.txt").read_text()
    cost = run.summary()["cost"]
    assert cost["amount"] == pytest.approx(2 * (run.events("end")[0]["time"] - run.events("start")[0]["began"]), abs=1)
    kiln("report", "mine", cwd=tmp_path)
    page = (run.path / "report.html").read_text()
    assert all(
        text in page for text in ("GPU utilization", "Traceback", "gradient accumulation", "cost: $", "&lt;b&gt;")
    )

    (tmp_path / "mended").touch()
    kiln("runs", "rerun", run.path, cwd=tmp_path.parent)
    kiln("runs", "rerun", "mine", cwd=tmp_path)
    assert [each["state"] for each in kiln_json("runs", "list", cwd=tmp_path)] == ["done", "done"]
    kiln("runs", "delete", "--yes", "mine", "mine-2", cwd=tmp_path)
    assert not list((tmp_path / "runs").iterdir())


@pytest.mark.ci
def test_the_commands_own_files_are_never_touched(tmp_path):
    names = ["model.json", "settings.json", "summary.json"]
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.md").write_text("mine")
    time.sleep(0.02)
    run = Command(tmp_path, "run", "--", "sh", "-c", 'for f; do echo {} > "run/$f"; done', "run", *names)
    run.finish(), run.finish()
    assert kiln_json("runs", "show", "run", cwd=tmp_path)["summary"]["status"] == "done"
    assert "would still write there" in kiln("runs", "rerun", "run", cwd=tmp_path, status=2).stderr
    assert "holds the run of a script" in run_train("--out=run", cwd=tmp_path).stderr
    Command(tmp_path, "run", "--fresh", "--", "true").finish()
    kiln("runs", "delete", "--yes", "run", cwd=tmp_path)
    left = {str(each.relative_to(run.path)): each.read_text() for each in run.path.rglob("*") if each.is_file()}
    assert left == {"notes.md": "mine"} | {f"previous/1/{name}": "{}\n" for name in names}


def test_secrets_reach_the_command_and_not_the_folder(tmp_path, hook):
    (tmp_path / "a.py").write_text("import os, sys; print(sys.argv, os.environ['HF_TOKEN']); raise OSError(sys.argv)")
    words = [
        "--hub_token",
        "s3cret-1",
        "db=postgres://me:s3cret-2@host/db",
        "--use",
        "s3cret-3-long",
        "--max_new_tokens=1234",
    ]
    run = Command(tmp_path, "run", "--notify", hook.url, "a.py", *words, HF_TOKEN="s3cret-3-long")
    assert str(words)[1:] in run.finish(status=1)
    kiln("report", "run", cwd=tmp_path)
    assert not [each for each in run.path.rglob("*") if b"s3cret" in each.read_bytes()]
    assert "s3cret" not in json.dumps(hook.posts) and "--max_new_tokens=1234" in run.log()
    assert "were not stored" in kiln("runs", "rerun", "run", cwd=tmp_path, status=2).stderr


def test_all_output_reaches_a_slow_reader_and_the_log_outlives_one_that_leaves(tmp_path):
    command = [*TRAIN, "--out=run", "--", "seq", "30000"]
    expected = "".join(f"{number}\n" for number in range(1, 30001))
    for leaves in (False, True):
        with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, bufsize=0) as process:
            shown = process.stdout.read(1)
            while not leaves and (chunk := process.stdout.read(8192)):
                shown += chunk
                time.sleep(0.1)
        assert (process.returncode, shown.decode()) == (0, expected[:1] if leaves else expected)
    assert (tmp_path / "run/kiln.log").read_text().count(expected) == 2


@pytest.mark.ci
def test_the_result_is_uploaded_before_the_shutdown_even_if_the_command_is_killed(s3, tmp_path):
    save = "import os, signal, zipfile; os.chdir('run')\nwith zipfile.ZipFile('a.pt', 'w') as z: z.writestr('a', 'b')\n"
    (tmp_path / "a.py").write_text(save + "open('b.weights', 'w').write('half'); os.kill(os.getpid(), signal.SIGKILL)")
    pull = f"--shutdown-command={sys.executable} -m kiln runs pull {s3.address} home"
    Command(tmp_path, "run", "--sync", s3.address, "--shutdown-when=ended", pull, "a.py").finish(status=137)
    assert (tmp_path / "home/a.pt").read_bytes() == (tmp_path / "run/a.pt").read_bytes()
    assert (tmp_path / "home/unfinished/b.weights").exists() and not (tmp_path / "home/b.weights").exists()


@pytest.mark.release
def test_a_finished_command_does_not_run_again_only_to_upload(s3, tmp_path):
    script = 'echo ready; until [ -e go ]; do sleep 0.05; done; echo x >> "$KILN_OUT/result"'
    run = Command(tmp_path, "run", "--sync", s3.address, "--sync-timeout=1s", "--", "sh", "-c", script)
    with run.started() as process:
        process.wait_until(lambda: "ready" in run.log(), "the start")
        s3.cut()
        (tmp_path / "go").touch()
        assert "the run's latest state is only in run" in process.ends_with(1)
    s3.restore()
    run.flags.remove("--sync-timeout=1s")
    assert "only its upload was left" in run.finish()
    assert "home: done" in kiln("runs", "pull", s3.address, "home", cwd=tmp_path).stdout
    assert (tmp_path / "home/result").read_text() == "x\n"
    assert "holds the run of a script" in run_train("--sync", s3.address, cwd=tmp_path).stderr


@pytest.mark.release
@pytest.mark.parametrize(
    "words", [["a.py"], ["--", "sh", "-c", "sleep 900 & python3 a.py; echo next"]], ids=["python", "sh"]
)
def test_what_is_saved_on_ctrl_c_is_complete(s3, tmp_path, words):
    (tmp_path / "a.py").write_text(
        SAVING.replace("SIGTERM", "SIGINT") + "open('run/state', 'w').write('1'); sys.exit(130)"
    )
    run = Command(tmp_path, "run", "--sync", s3.address, *words)
    with run.started() as process:
        process.wait_until(lambda: "ready" in run.log(), "the start")
        process.signal_group(signal.SIGINT)
        assert "half-written" not in process.ends_with(130)
    assert [key for key in s3.objects() if key.endswith("/state")]


@pytest.mark.release
def test_a_command_that_clears_its_folder_is_still_synced_and_repaired(s3, tmp_path):
    (tmp_path / "a.py").write_text("""
import os, pathlib, pickle, shutil, time
state = pathlib.Path("run/state.pkl")
if not state.exists():
    shutil.rmtree("run"), os.mkdir("run")
    state.write_bytes(pickle.dumps("the first"))
    while not (pathlib.Path("run/.sync/files.json").exists() and "state.pkl" in open("run/.sync/files.json").read()):
        time.sleep(0.1)
    print('{"event": "validation", "time": 1}', file=open("run/events.jsonl", "a"))
    state.write_bytes(pickle.dumps("the second")[:-4])
print("resumed from", pickle.loads(state.read_bytes()))
""")
    log = Command(tmp_path, "run", "--sync", s3.address, "--max-restarts=1", "a.py").finish()
    assert "has cleared run" in log and "resumed from the first" in log
    assert "home: done" in kiln("runs", "pull", s3.address, "home", cwd=tmp_path).stdout
    assert "resumed from the first" in (tmp_path / "home/kiln.log").read_text()


@pytest.mark.release
def test_a_train_within_the_command_gets_a_folder_inside(tmp_path):
    Command(tmp_path, "run", "--", *TRAIN, "--max-steps=1").finish()
    assert [(job["path"], job["state"]) for job in kiln_json("runs", "list", "run", cwd=tmp_path)] == [
        ("run/digits-small-cnn", "done"),
        ("run", "done"),
    ]


@pytest.mark.release
def test_of_two_nodes_the_first_keeps_the_run_and_both_restart(tmp_path):
    script = "import os, sys; rank = os.environ['RANK']; print('rank', rank, sys.argv[1:])\n"
    (tmp_path / "mine.py").write_text(script + "if not os.path.exists(rank): open(rank, 'w'); sys.exit(5)")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run = Command(tmp_path, "run", "--torchrun", "--max-restarts=2", "-m", "mine", "$x")
    with run.started(RANK="0", **job) as first, run.started(RANK="1", **job) as second:
        assert "rank 1 ['$x']" in second.ends_with(0)
        first.ends_with(0)
    assert "rank 0 ['$x']" in run.log() and "rank 1" not in run.log()
    assert run.summary()["restarts"] >= 1 and len(run.events("end")) == 1
