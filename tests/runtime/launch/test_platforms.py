import os
import pty
import socket
import sys

import pytest

from kiln.errors import InputError
from kiln.launch.platforms import Cluster, Elastic, read_cluster
from tests.faults.runs import free_port
from tests.runtime.training import environment

SCNET = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "worker-0", "MASTER_PORT": "23456"}
KUBEFLOW = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "job-0", "PET_MASTER_PORT": "29400"}
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1230042"}
SLURM |= {"SLURM_JOB_NODELIST": "rack[2,4]-gpu[03-05,07],big1"}
ON_SLURM = {"address": "rack2-gpu03", "port": 20042}
ELASTIC = {"PET_NNODES": "1:3", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "job-worker-0:23456"}
ELASTIC |= {"PET_RDZV_CONF": "is_host=0"}  # so that no name is looked up


@pytest.mark.parametrize(
    ("environ", "cluster"),
    [
        ({}, Cluster()),
        (SCNET, Cluster(nodes=2, node=1, address="worker-0", port=23456)),
        (SCNET | {"WORLD_SIZE": "1", "RANK": "0"}, Cluster()),
        (
            KUBEFLOW | {"PET_NPROC_PER_NODE": "4", "WORLD_SIZE": "8", "RANK": "1"},
            Cluster(nodes=2, node=1, address="job-0", port=29400, processes=4),
        ),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": "auto"}, Cluster(nodes=2, node=1, address="job-0", port=29400)),
        (SLURM, Cluster(nodes=2, node=1, **ON_SLURM)),
        (
            SLURM | {"SLURM_NTASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "2"},
            Cluster(nodes=8, node=6, processes=1, first_gpu=2, **ON_SLURM),
        ),
        (SLURM | {"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, Cluster()),
        (SLURM | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, Cluster(nodes=2, node=1, **ON_SLURM)),
        (SLURM | {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, Cluster()),
        (SLURM | {"SLURM_STEP_ID": "1"}, Cluster(nodes=2, node=1, address="rack2-gpu03", port=21051)),
        (ELASTIC | KUBEFLOW | {"PET_NNODES": "1:3"}, Cluster(nodes=3, node=1, address="job-0", port=29400)),
        (ELASTIC | {"PET_NNODES": "1:1"}, Cluster()),
        (
            ELASTIC
            | {"PET_RDZV_ID": "pets", "PET_MAX_RESTARTS": "9", "PET_RDZV_CONF": "is_host=1,last_call_timeout=5"},
            Cluster(
                nodes=3,
                address="job-worker-0",
                port=23456,
                elastic=Elastic(min_nodes=1, id="pets", options={"last_call_timeout": "5"}, max_restarts=9),
            ),
        ),
    ],
)
def test_each_platforms_meaning(environ, cluster):
    assert read_cluster(environ) == cluster


@pytest.mark.parametrize(
    ("change", "said"),
    [({"MASTER_ADDR": ""}, "MASTER_ADDR is not set"), ({"RANK": "2"}, "node 2 of 2"), ({"WORLD_SIZE": "two"}, "'two'")],
)
def test_variables_that_make_no_job_are_refused(change, said):
    with pytest.raises(InputError, match=said):
        read_cluster(SCNET | change)


@pytest.mark.parametrize(
    "change",
    [
        {"PET_RDZV_BACKEND": "etcd"},
        {"PET_NNODES": "4:3"},
        {"PET_NNODES": "0:3"},
        {"PET_RDZV_ENDPOINT": "job-worker-0:99999"},
        {"PET_RDZV_ENDPOINT": "http://job-worker-0"},
        {"PET_RDZV_CONF": "is_host"},
        {"PET_RDZV_CONF": "is_host=maybe"},
        {"PET_NNODES": "1:2:3"},
        {"PET_MAX_RESTARTS": "many"},
    ],
)
def test_elastic_settings_that_make_no_job_are_refused(change):
    with pytest.raises(InputError, match=repr(*change.values())):
        read_cluster(ELASTIC | change)


def test_of_the_commands_on_the_endpoints_machine_only_the_first_is_node_0(monkeypatch):
    monkeypatch.setenv("KILN_HOSTED_ENDPOINT", "")

    def node(port):
        return read_cluster({"PET_NNODES": "2", "PET_RDZV_ENDPOINT": f"{socket.gethostname()}.team.svc:{port}"}).node

    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as earlier:
        taken = server.getsockname()[1]
        earlier.bind(f"\0kiln-rendezvous-{taken}")
        assert [node(taken), node(free := free_port()), node(free)] == [1, 0, 0]


@pytest.mark.parametrize(("shell", "nodes"), [("-ic", b"1"), ("-c", b"2")])
def test_only_an_interactive_shell_trains_alone(shell, nodes):
    code = "import os, kiln.launch.platforms as p; print(p.read_cluster(os.environ).nodes)"
    line = f"SLURM_TASK_PID=$$ timeout 100 {sys.executable} -c '{code}'; true"
    pid, terminal = pty.fork()
    if not pid:
        os.execvpe("bash", ["bash", "--norc", shell, line], environment(**SLURM))
    with os.fdopen(terminal, "rb") as shown:
        assert shown.readline().strip() == nodes
        os.waitpid(pid, 0)
