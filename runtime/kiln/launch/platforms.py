"""Reads the cluster layout from the variables of Kubeflow, Slurm or SCNet, which use the same names differently."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kiln.errors import InputError

_USUAL_PORT = 29500


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A node is one instance of the command: usually a machine, and on Slurm a task."""

    nodes: int = 1
    node: int = 0
    address: str = "127.0.0.1"
    """Of node 0."""
    port: int = _USUAL_PORT
    processes: int | None = None
    """Processes per node, if the platform sets that."""
    first_gpu: int = 0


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
    return Cluster(
        nodes=nodes,
        node=_number(variables, "PET_NODE_RANK", "RANK"),
        address=_text(variables, "PET_MASTER_ADDR", "MASTER_ADDR")[1],
        port=_number(variables, "PET_MASTER_PORT", "MASTER_PORT", default=_USUAL_PORT),
        processes=processes,
    )


def _slurm(variables: Mapping[str, str]) -> Cluster:
    machines = _number(variables, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", default=1)
    tasks = _number(variables, "SLURM_NTASKS", default=machines)
    # A batch script sees the whole job's size, but without srun it is the only task.
    if tasks == 1 or (variables.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in variables):
        return Cluster()
    hosts = _text(variables, "MASTER_ADDR", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")[1]
    return Cluster(
        nodes=tasks,
        node=_number(variables, "SLURM_PROCID"),
        address=re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0],  # gpu[03-05,07],big1 begins with gpu03
        # Jobs may share a machine.
        port=_number(variables, "MASTER_PORT", default=20000 + _number(variables, "SLURM_JOB_ID", default=0) % 10000),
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
