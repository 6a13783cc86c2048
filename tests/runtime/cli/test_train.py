"""`train` as a process."""

import json
import re
import signal
import subprocess
import sys

import pytest

from kiln.settings.declaration import DECLARATIONS, flag_of
from tests.runtime.training import RUNTIME, TRAIN, environment, read_events, read_json, run_train


@pytest.fixture
def torch_stub(tmp_path):
    """Variables under which importing torch fails, and its metadata gives this version."""

    def variables(version="2.14.1"):
        stub = tmp_path / "stub"
        (stub / f"torch-{version}.dist-info").mkdir(parents=True)
        (stub / f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
        (stub / "torch.py").write_text("raise AssertionError('torch was imported')")
        return {"PYTHONPATH": str(stub), "CUDA_VISIBLE_DEVICES": ""}

    return variables


def start(*arguments, cwd):
    command, pipes = [*TRAIN, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment(CUDA_VISIBLE_DEVICES=""), text=True, **pipes)


def assert_refused(result, status, said):
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(r"error: .+\nfix:   .+\n", result.stderr)
    assert said in result.stderr


def test_no_arguments_train_digits_and_json_is_alone_on_stdout(tmp_path):
    result = run_train("--json", cwd=tmp_path, KILN_DEVICE="cpu")
    assert result.returncode == 0, result.stderr
    out = tmp_path / "runs/digits-small-cnn"
    summary = json.loads(result.stdout)
    assert summary == read_json(out / "summary.json")
    assert summary["val_accuracy"] >= 0.97
    assert len(read_events(out, "step")) == summary["steps"]
    assert read_json(out / "model.json")["classes"] == list("0123456789")
    assert re.search(r"^fused-optimizer +on +one kernel", result.stderr, re.MULTILINE)
    assert "\x1b" not in result.stderr


def test_help_all_lists_every_setting_without_torch(tmp_path, torch_stub):
    result = run_train("--help-all", cwd=tmp_path, COLUMNS="200", **torch_stub())
    assert result.returncode == 0, result.stderr
    plain = re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
    assert [name for name in DECLARATIONS if not re.search(rf"^  {flag_of(name)}[ ,]", plain, re.M)] == []


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--epochs", "three"], 2, "--epochs cannot be 'three'"),
        (["--epoch", "3"], 2, "--epochs"),
        (["--lr"], 2, "--help"),
        (["--data", "nowhere"], 2, "--data nowhere does not exist"),
        (["--data", "FILE"], 2, "differs only in letter case"),
        (["--data", "stub"], 2, "no images and no text"),
        (["--task", "file", "--model", "vgg11"], 2, "--model has no effect"),
        (["--time-limit", "soon"], 2, "such as 90s"),
        (["--val", "."], 2, "without --data"),
        (["--config", "c.toml"], 2, "cannot read c.toml"),
        (["--out", "file/run"], 2, "file/run"),
        (["--device", "cuda", "--json"], 3, "--device cpu"),
        (["missing.py"], 2, "no script missing.py"),
        (["stub"], 2, "train --data stub"),
        (["--epochs", "3", "file"], 2, "--epochs has no effect on a script"),
    ],
)
def test_bad_input_is_refused_without_torch(tmp_path, torch_stub, arguments, status, said):
    (tmp_path / "file").touch()
    assert_refused(run_train(*arguments, cwd=tmp_path, **torch_stub()), status, said)
    assert not (tmp_path / "runs").exists()


def test_an_old_torch_names_an_image_and_still_runs_scripts(tmp_path, torch_stub):
    variables = torch_stub("1.13.1+cu117")
    assert_refused(run_train(cwd=tmp_path, **variables), 3, "torchkiln:2.4.1-cuda12.1-runtime")
    (tmp_path / "mine.py").write_text("import sys; print(sys.argv); sys.exit(7)")
    result = run_train("mine.py", "--help", "--epochs", "x", "--", "a b", cwd=tmp_path, **variables)
    assert (result.returncode, result.stdout) == (7, "['mine.py', '--help', '--epochs', 'x', '--', 'a b']\n")


def test_a_script_takes_the_process_and_its_signals(tmp_path):
    (tmp_path / "mine.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    with start("mine.py", cwd=tmp_path) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_a_script_does_not_start_without_the_gpu_that_was_asked_for(tmp_path, torch_stub):
    (tmp_path / "mine.py").write_text("print('ran')")
    assert_refused(run_train("--device", "cuda", "mine.py", cwd=tmp_path, **torch_stub()), 3, "--device cpu")


def test_the_train_program_takes_flags_and_variables(tmp_path):
    command = [sys.executable, "-c", "from kiln.cli import train_main; train_main()", "--no-pretrained"]
    result = subprocess.run(command, cwd=tmp_path, env=environment(KILN_LR="-1"), capture_output=True, text=True)
    assert_refused(result, 2, "KILN_LR cannot be '-1'")


def test_the_example_script_runs_unchanged(tmp_path):
    result = run_train(RUNTIME.parent / "examples/script.py", "--steps", 50, cwd=tmp_path, OMP_NUM_THREADS="1")
    assert float(result.stdout.split()[-1]) > 0.9, result.stderr


@pytest.mark.ci
def test_a_script_gets_the_process_wide_settings_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('site')")
    (tmp_path / "mine.py").write_text(
        "import sys; assert 'torch' not in sys.modules\n"
        "import torch; print(torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())"
    )
    result = run_train("--threads", 1, "--deterministic", "mine.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert result.stdout == "site\nsite\n1 True\n", result.stderr


def test_through_torchrun_a_script_keeps_its_arguments_its_signals_and_its_status(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))\n"
        "os.write(1, f\"{os.environ['RANK']} {sys.argv[1:]}\\n\".encode()); time.sleep(100)"
    )
    with start("--torchrun", "--nproc-per-node", 2, "mine.py", "--n", "$$ $local_rank", "--", cwd=tmp_path) as process:
        lines = sorted(process.stdout.readline() for _ in range(2))
        process.send_signal(signal.SIGUSR1)
        assert "Traceback" not in process.stderr.read()
    assert lines == [f"{rank} ['--n', '$$ $local_rank', '--']\n" for rank in (0, 1)]
    assert process.returncode == 7


@pytest.mark.ci
@pytest.mark.parametrize(("flags", "threads"), [([], 3), (["--threads", 2], 2), (["--nproc-per-node", 2], 3)])
def test_omp_num_threads_is_the_default_of_threads(tmp_path, flags, threads):
    result = run_train("--max-steps", 1, "--json", *flags, cwd=tmp_path, OMP_NUM_THREADS="3")
    assert json.loads(result.stdout)["plan"]["threads"]["value"] == threads, result.stderr


@pytest.mark.ci
def test_the_omp_num_threads_that_torchrun_sets_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    result = run_train("--max-steps", 1, "--json", "--nproc-per-node", 2, cwd=tmp_path)
    assert "OMP_NUM_THREADS" not in json.loads(result.stdout)["plan"]["threads"]["reason"]
