"""Reads the cluster layout from the variables of Kubeflow, Slurm or SCNet, which use the same names differently."""

import os
import re
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import psutil

from kiln.errors import InputError
from kiln.signals import is_ignored

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 29500
_C10D_PORT = 29400
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_HOSTED = "KILN_HOSTED_ENDPOINT"
"""For a `train` that this command starts, which is the same node."""


@dataclass(frozen=True, kw_only=True)
class Elastic:
    """The settings of torchrun's rendezvous, for a job whose nodes have no fixed ranks."""

    min_nodes: int
    id: str
    options: Mapping[str, str]
    max_restarts: int | None


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A node is one instance of the command: usually a machine, and on Slurm a task."""

    nodes: int = 1
    node: int = 0
    address: str = LOOPBACK
    """Of node 0."""
    port: int = _USUAL_PORT
    processes: int | None = None
    """Processes per node, if the platform sets that."""
    first_gpu: int = 0
    elastic: Elastic | None = None
    """If set, `nodes` is the most nodes, and `node` is 0 on the rendezvous' host and 1 on all others."""


def read_cluster(environ: Mapping[str, str]) -> Cluster:
    variables = {name: text.strip() for name, text in environ.items() if text.strip()}
    for name, read in (("PET_NNODES", _kubeflow), ("SLURM_PROCID", _slurm), ("WORLD_SIZE", _scnet)):
        if name in variables:
            cluster = read(variables)
            if cluster.node >= cluster.nodes or cluster.port > 65535:
                cause = f"the environment makes this node {cluster.node} of {cluster.nodes}, on port {cluster.port}."
                fix = f"node ranks start at 0, and the highest port is 65535; unset {name} to train on one node."
                raise InputError(cause, fix)
            return cluster
    return Cluster()


def _kubeflow(variables: Mapping[str, str]) -> Cluster:
    """Its WORLD_SIZE, if any, is replicas × processes. An elastic job's size is MIN:MAX."""
    nodes = _number({"PET_NNODES": variables["PET_NNODES"].rpartition(":")[2]}, "PET_NNODES")
    each = variables.get("PET_NPROC_PER_NODE", "auto")
    processes = None if each in ("auto", "cpu", "gpu") else _number(variables, "PET_NPROC_PER_NODE")
    if nodes == 1:
        return Cluster(processes=processes)
    has_fixed_rank = {"PET_NODE_RANK", "RANK"} & variables.keys() and {
        "PET_MASTER_ADDR",
        "MASTER_ADDR",
    } & variables.keys()
    if "PET_RDZV_ENDPOINT" in variables and not has_fixed_rank:
        return _elastic(variables, nodes, processes)
    return Cluster(
        nodes=nodes,
        node=_number(variables, "PET_NODE_RANK", "RANK"),
        address=_text(variables, "PET_MASTER_ADDR", "MASTER_ADDR")[1],
        port=_number(variables, "PET_MASTER_PORT", "MASTER_PORT", default=_USUAL_PORT),
        processes=processes,
    )


def _elastic(variables: Mapping[str, str], nodes: int, processes: int | None) -> Cluster:
    if (backend := variables.get("PET_RDZV_BACKEND", "c10d")) != "c10d":
        fix = "use c10d (rdzvBackend in a PyTorchJob), or make the command `torchrun -m kiln train …`."
        raise InputError(f"train cannot use the rendezvous backend {backend!r}.", fix)
    least = _number({"PET_NNODES": variables["PET_NNODES"].partition(":")[0]}, "PET_NNODES")
    if not 0 < least <= nodes or variables["PET_NNODES"].count(":") > 1:
        raise InputError(f"PET_NNODES cannot be {variables['PET_NNODES']!r}.", "set it to MIN:MAX, such as 1:4.")
    found = re.fullmatch(r"(?:\[([\w:.]+)\]|([\w.-]+))(?::(\d+))?", variables["PET_RDZV_ENDPOINT"], re.ASCII)
    if not found or not 0 < (port := int(found[3] or _C10D_PORT)) < 65536:
        raise InputError(f"PET_RDZV_ENDPOINT cannot be {variables['PET_RDZV_ENDPOINT']!r}.", "set it to HOST:PORT.")
    pairs = [pair.partition("=") for pair in variables.get("PET_RDZV_CONF", "").split(",") if pair.strip()]
    options = {key.strip(): value.strip() for key, _, value in pairs}
    if not all([*options, *options.values()]):
        raise InputError(f"PET_RDZV_CONF cannot be {variables['PET_RDZV_CONF']!r}.", "set it to KEY=VALUE,KEY=VALUE.")
    address, said = found[1] or found[2], options.pop("is_host", "").lower()
    if said and said not in (*_YES, *_NO):
        raise InputError(f"PET_RDZV_CONF cannot be {variables['PET_RDZV_CONF']!r}.", "set is_host to 1 or 0.")
    is_host = said in _YES if said else _hosts_rendezvous(address, port)
    elastic = Elastic(
        min_nodes=least,
        id=variables.get("PET_RDZV_ID", "none"),
        options=options,
        max_restarts=_number(variables, "PET_MAX_RESTARTS") if "PET_MAX_RESTARTS" in variables else None,
    )
    return Cluster(nodes=nodes, node=int(not is_host), address=address, port=port, processes=processes, elastic=elastic)


def _slurm(variables: Mapping[str, str]) -> Cluster:
    machines = _number(variables, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", default=1)
    tasks = _number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=machines)
    if tasks == 1 or _runs_alone(variables):
        return Cluster()
    job, step = (_number(variables, name, default=0) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    hosts = _text(variables, "MASTER_ADDR", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")[1]
    is_one_machine = machines == 1 and {"SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"} & variables.keys()
    hosts = LOOPBACK if is_one_machine and "MASTER_ADDR" not in variables else hosts
    return Cluster(
        nodes=tasks,
        node=_number(variables, "SLURM_PROCID"),
        address=re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0],  # gpu[03-05,07],big1 begins with gpu03
        # Jobs may share a machine, and so may the steps of one job.
        port=_number(variables, "MASTER_PORT", default=20000 + (job + step * 1009) % 10000),
        processes=1 if tasks > machines else None,
        first_gpu=_number(variables, "SLURM_LOCALID", default=0),
    )


def _scnet(variables: Mapping[str, str]) -> Cluster:
    """WORLD_SIZE counts instances, and RANK is the instance's index."""
    if (nodes := _number(variables, "WORLD_SIZE")) == 1:
        return Cluster()
    address, port = _text(variables, "MASTER_ADDR")[1], _number(variables, "MASTER_PORT", default=_USUAL_PORT)
    return Cluster(nodes=nodes, node=_number(variables, "RANK"), address=address, port=port)


def _text(variables: Mapping[str, str], *names: str) -> tuple[str, str]:
    for name in names:
        if name in variables:
            return name, variables[name]
    raise InputError(f"the job has several nodes, but {names[0]} is not set.", "set it on every node.")


def _number(variables: Mapping[str, str], *names: str, default: int | None = None) -> int:
    if default is not None and not any(name in variables for name in names):
        return default
    name, text = _text(variables, *names)
    if not text.isdecimal():
        raise InputError(f"{name} cannot be {text!r}.", "set it to a non-negative integer.")
    return int(text)


def _hosts_rendezvous(address: str, port: int) -> bool:
    """Which makes this command node 0 of an elastic job."""
    endpoint = f"{address}:{port}"
    if os.environ.get(_HOSTED) != endpoint and _is_this_machine(address) and _claim(port):
        os.environ[_HOSTED] = endpoint
    return os.environ.get(_HOSTED) == endpoint


def _is_this_machine(address: str) -> bool:
    # A pod knows its own name before the cluster's DNS does.
    if socket.gethostname() in (address, address.partition(".")[0]):
        return True
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, found in socket.getaddrinfo(address, 0, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(found)
                return True
    return False


@cache
def _claim(port: int) -> socket.socket | None:
    """Of several commands on one machine, the first wins. The kernel frees an abstract name when its holder exits."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0kiln-rendezvous-{port}")
    except OSError:
        claim.close()
        return None
    return claim


def _runs_alone(variables: Mapping[str, str]) -> bool:
    """A batch script sees the whole job's size. And in `srun -n4 --pty bash`, only one task gets what is typed."""
    if variables.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in variables:
        return True
    # Variables cannot tell the rest, because srun and sbatch pass on those of the step that they are called in.
    with suppress(KeyError, OSError, ValueError, psutil.Error):
        task = psutil.Process(int(variables["SLURM_TASK_PID"]))
        if any(word.endswith("/slurm_script") for word in task.cmdline()[:3]):
            return True
        # An interactive shell ignores Ctrl-Z, and gives each command a process group of its own, as `timeout` does too.
        return bool(task.terminal()) and os.getpgid(task.pid) != os.getpgrp() and is_ignored(signal.SIGTSTP, task.pid)
    return False
