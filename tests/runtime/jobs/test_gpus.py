"""The GPUs are those of the driver's stub; the processes are real."""

import subprocess

import pytest

from kiln.cli.system import processes_on_gpus, program_of, shares_numbers_with_driver
from tests.runtime.commands import KILN, kiln, kiln_json
from tests.runtime.nvml_stub import GB, Card, stub_environment
from tests.runtime.training import environment
from tests.support.commands import hear_ctrl_c


@pytest.fixture
def sleepers():
    processes = [subprocess.Popen(["sleep", "500"]) for _ in range(2)]
    yield processes
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.ci
def test_only_a_named_process_on_a_gpu_is_stopped(tmp_path, sleepers):
    leftover, bystander = sleepers
    gpus = stub_environment([Card(), Card(used_bytes=6 * GB, pid=leftover.pid, utilization=87)])
    listed = kiln("gpus", cwd=tmp_path, **gpus).stdout
    assert "87%" in listed and "6.0 GB of 24.0 GB" in listed and str(leftover.pid) in listed
    (process,) = kiln_json("gpus", cwd=tmp_path, **gpus)["processes"]
    assert (process["pid"], process["card"], process["used_bytes"]) == (leftover.pid, 1, 6 * GB)
    kiln("gpus", "--kill", leftover.pid, "--kill", bystander.pid, cwd=tmp_path, status=2, **gpus)
    assert leftover.poll() is None
    # In a container the driver's PID may belong to another process, and this one has no GPU open.
    on_the_host = shares_numbers_with_driver()
    kiln("gpus", "--kill", leftover.pid, cwd=tmp_path, status=0 if on_the_host else 2, **gpus)
    assert (leftover.poll(), bystander.poll()) == (-15 if on_the_host else None, None)


def test_a_container_s_holders_are_found_by_their_open_files_and_shown_without_secrets(tmp_path):
    with (tmp_path / "nvidia0").open("w") as device_file:  # stands in for the device file
        holder = subprocess.Popen(["sleep", "500", "7777"], stdout=device_file)
    try:
        assert processes_on_gpus(rf"{tmp_path}/nvidia\d+") == [holder.pid]
        assert program_of(holder.pid) == "sleep 500"
    finally:
        holder.kill()
        holder.wait()


def test_watch_refreshes(tmp_path):
    variables = environment(**stub_environment([Card()]))
    with subprocess.Popen(
        [*KILN, "gpus", "--watch"], env=variables, stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    ) as watch:
        gpus = (line for line in watch.stdout if "RTX 3090" in line)
        assert next(gpus) == next(gpus)
        watch.send_signal(2)
    assert watch.returncode == 0


def test_a_broken_driver_is_an_error(tmp_path):
    assert "kiln check" in kiln("gpus", cwd=tmp_path, status=3, **stub_environment(init_error=18)).stderr
