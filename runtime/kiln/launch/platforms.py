"""Reads the cluster layout from the variables of Kubeflow, Slurm or SCNet, which use the same names differently."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kiln.errors import InputError
from kiln.launch import endpoint, slurm_task

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 29500
_C10D_PORT = 29400
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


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
    is_host = said in _YES if said else endpoint.hosts(address, port)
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
    if tasks == 1 or slurm_task.runs_alone(variables):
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
