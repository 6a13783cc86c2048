"""Elastic jobs on loopback, with the variables that Kubeflow's training operator sets for an `elasticPolicy`."""

import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.faults.runs import Run, free_port

pytestmark = pytest.mark.release

SCRIPT = Path(__file__).with_name("elastic_script.py")
SLOW = {"FAULT_STEP_SECONDS": "0.1"}


@pytest.fixture
def node():
    """Starts one. Without `is_host`, the first on this machine hosts the rendezvous."""
    port = free_port()
    job = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": f"127.0.0.1:{port}", "PET_RDZV_ID": "pets"}
    job |= {"PET_RDZV_CONF": "last_call_timeout=3", "PET_NPROC_PER_NODE": "auto"}
    with ExitStack() as held:

        def start(run, *flags, **variables):
            return held.enter_context(run.started(*flags, **job | variables))

        start.port = port
        yield start


def script_in(folder):
    run = Run(folder, "run")
    run.flags = ["--torchrun", SCRIPT]
    return run


def last_step(folder):
    with suppress(FileNotFoundError, IndexError):
        return (folder / "steps").read_text().splitlines()[-1]


def wait_for_ranks(process, count):
    starts = len(process.folder.events("start"))
    process.wait_until(
        lambda: [event["ranks"] for event in process.folder.events("start")[starts:]][-1:] == [count], f"{count} ranks"
    )
    process.wait_for_steps(3)


def test_a_job_starts_small_grows_and_loses_no_step_to_a_preempted_node(tmp_path, node):
    run = Run(tmp_path, "run", "--max-steps", 10**6, "--max-restarts", 0, PET_NNODES="1:2", **SLOW)
    host = node(run)
    wait_for_ranks(host, 1)
    guest = node(run)
    wait_for_ranks(host, 2)
    guest.send_signal(signal.SIGTERM)
    wait_for_ranks(host, 1)
    guest.ends_with(143)
    host.send_signal(signal.SIGTERM)
    said = host.ends_with(143)
    assert "a node has joined" in said
    assert "node 1 has left" in said
    assert [event["lost_steps"] for event in run.events("resume")] == [0, 0]


def test_a_job_outlives_a_killed_node_and_a_killed_host_and_learns_what_one_process_does(tmp_path, node):
    flags = "--max-steps", 150, "--checkpoint-every", 4, "--precision", "fp32"
    alone, run = (Run(tmp_path, name, *flags, FAULT_PLAIN="1", PET_NNODES="1") for name in ("alone", "run"))
    alone.finish()
    run.variables |= {"PET_NNODES": "2:3"} | SLOW
    host = node(run)
    host.wait_until(lambda: "2 to 3 nodes to join" in host.log.read_text(), "its notice")
    first, second = node(run), node(run)
    wait_for_ranks(host, 3)
    first.signal_group(signal.SIGKILL)
    wait_for_ranks(host, 2)
    host.signal_group(signal.SIGKILL)
    host.wait()
    assert "Traceback" not in node(run).ends_with(0) + second.ends_with(0)
    losses = [[event["loss"] for event in folder.events("step")] for folder in (run, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3, abs=1e-5)


def test_a_signal_to_the_host_stops_every_node_and_so_does_a_bug(tmp_path, node):
    run = Run(tmp_path, "run", "--max-steps", 10**6, PET_NNODES="2", **SLOW)
    guest, host = node(run, PET_RDZV_CONF="is_host=0"), node(run)
    wait_for_ranks(host, 2)
    host.send_signal(signal.SIGTERM)
    assert all("stopped by SIGTERM" in process.ends_with(143) for process in (host, guest))
    (tmp_path / "bug-1").touch()
    assert all("ZeroDivisionError" in process.ends_with(1) for process in [node(run), node(run)])


def test_a_script_is_started_again_whenever_the_nodes_change(tmp_path, node):
    run = script_in(tmp_path)
    run.variables |= {"PET_NNODES": "1:3", "PET_MAX_RESTARTS": "1"}
    host = node(run, NAME="host")

    def wait_for(ranks):
        host.wait_until(lambda: last_step(tmp_path) == f"host pets {ranks}", f"{ranks} ranks")

    wait_for(1)
    guests = [node(run, NAME="guest") for _ in range(2)]
    wait_for(3)
    guests[0].send_signal(signal.SIGTERM)
    wait_for(2)
    guests[0].ends_with(143)
    guests[1].signal_group(signal.SIGKILL)
    wait_for(1)
    last = node(run, NAME="guest")
    wait_for(2)
    (tmp_path / "finish").touch()
    assert "restarting the script" in host.ends_with(0)
    last.ends_with(0)


def test_a_failing_script_keeps_its_status_once_the_restarts_are_used_up(tmp_path, node):
    (tmp_path / "bug").touch()
    for process in [node(script_in(tmp_path), PET_NNODES="2", PET_MAX_RESTARTS="1") for _ in range(2)]:
        said = process.ends_with(7)
        assert (said.count("restarting the script"), said.count("PET_MAX_RESTARTS 1 is used up")) == (1, 1)


def test_what_keeps_a_job_from_starting_is_named(tmp_path, node):
    run = Run(tmp_path, "run", PET_NNODES="2:3")
    assert "waiting for 2 to 3 nodes to join" in node(run, "--join-timeout", "8s").ends_with(1)
    assert "refuses PET_RDZV_CONF" in node(run, PET_RDZV_CONF="last_call_timeout=soon").ends_with(2)
    with socket.create_server(("127.0.0.1", node.port)):
        assert "cannot host the rendezvous" in node(run).ends_with(1)


def test_a_script_with_a_run_folder_is_recorded_by_the_host(tmp_path, node):
    run = script_in(tmp_path)
    run.flags = ["--out", "run", *run.flags]
    (tmp_path / "finish").touch()
    for process in [node(run, PET_NNODES="2", NAME="any") for _ in range(2)]:
        process.ends_with(0)
    assert (last_step(tmp_path), run.summary()["status"]) == ("any pets 2", "done")


def test_a_spare_node_exits_with_the_job(tmp_path, node):
    run = Run(tmp_path, "run", "--max-steps", 10**6, PET_NNODES="2", **SLOW)
    host = node(run, PET_RDZV_CONF="is_host=1")
    guest = node(run, PET_RDZV_CONF="is_host=0")
    wait_for_ranks(host, 2)
    spare = node(run, PET_RDZV_CONF="is_host=0")
    spare.wait_until(lambda: "waiting for" in spare.log.read_text(), "the wait")
    host.wait_for_steps(100)
    host.send_signal(signal.SIGTERM)
    for each in (host, guest, spare):
        each.ends_with(143)
