"""NCCL's known faults: the variables that avoid them, and the cause and fix of an error."""

import re
from collections.abc import Mapping

from kiln.system.checks.cuda_failures import gist
from kiln.system.checks.shared_memory import MORE_SHARED_MEMORY
from kiln.system.machine import Machine
from kiln.system.manifest import parse_version

_FIRST_DRIVER_TO_SHARE_HOST_MEMORY = (580,)
"""Older ones fail NCCL's cuMem host buffers on GPUs with no P2P: https://github.com/NVIDIA/nccl/issues/1838"""
_FIRST_DRIVER_TO_DENY_P2P = (550, 40, 7)
"""Older ones claim P2P for the GeForce RTX 40 series, which has none, and NCCL hangs."""

# The first pattern that matches wins.
_FIXES = (
    (
        r"Duplicate GPU",
        "give each rank its own GPU: start one `train` per node, or one per GPU with its own CUDA_VISIBLE_DEVICES.",
    ),
    (r"/dev/shm|shared memory segment", MORE_SHARED_MEMORY),
    (r"peer access is not supported", "set NCCL_CUMEM_HOST_ENABLE=0, and failing that NCCL_P2P_DISABLE=1."),
    (
        r"socket|interface|Bootstrap",
        "set NCCL_SOCKET_IFNAME to the interface that connects the nodes, and open their firewalls to each other.",
    ),
    (r"ibv_|NET/IB", "start the container with `--ulimit memlock=-1` and /dev/infiniband, or set NCCL_IB_DISABLE=1."),
)
_ANY_FIX = "set NCCL_DEBUG=INFO to see the link that fails. Try NCCL_P2P_DISABLE=1, or a larger --shm-size."


def nccl_variables(machine: Machine, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for this driver and these GPUs. The user's own choices stay."""
    try:
        driver = parse_version(machine.driver or "")
    except ValueError:
        return {}
    wanted = {"NCCL_CUMEM_HOST_ENABLE": "0"} if driver < _FIRST_DRIVER_TO_SHARE_HOST_MEMORY else {}
    has_rtx_40 = any(re.search(r"RTX 40[5-9]0", gpu.name) for gpu in machine.gpus)
    if has_rtx_40 and driver < _FIRST_DRIVER_TO_DENY_P2P and "NCCL_P2P_LEVEL" not in environ:
        wanted["NCCL_P2P_DISABLE"] = "1"
    return {name: value for name, value in wanted.items() if name not in environ}


def explain_nccl_failure(message: str) -> tuple[str, str]:
    """The cause, as a clause, and the fix. torch puts NCCL's own account last, after "Last error:"."""
    kind, last = re.search(r"\bnccl[A-Z]\w+(?=: )", message), gist(message.partition("Last error:")[2])
    cause = ": ".join(filter(None, [kind[0], last])) if kind else gist(message)
    return cause, next((fix for pattern, fix in _FIXES if re.search(pattern, cause, re.IGNORECASE)), _ANY_FIX)
