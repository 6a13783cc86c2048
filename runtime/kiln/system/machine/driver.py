"""The driver and its GPUs, read through NVML in a child process."""

from dataclasses import dataclass
from typing import Any

from kiln.system.machine import isolation
from kiln.system.machine.info import Fault, FaultKind, Gpu, GpuProcess

# Without persistence mode, the driver wakes every GPU before it answers.
NVML_SECONDS = 20
TORCH_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class Driver:
    version: str | None = None
    cards: tuple[Gpu | Fault, ...] = ()
    """In PCI bus order. A broken GPU keeps its index."""
    fault: Fault | None = None


def read_driver() -> Driver:
    try:
        reply = isolation.call("kiln.system.machine.nvml:describe", seconds=NVML_SECONDS)
    except isolation.ChildHung as error:
        return Driver(fault=Fault(kind=FaultKind.HUNG, detail=str(error)))
    except isolation.ChildFailed as error:
        kind = FaultKind.NO_BINDING if "No module named 'pynvml'" in str(error) else FaultKind.OTHER
        return Driver(fault=Fault(kind=kind, detail=str(error)))
    if "fault" in reply:
        return Driver(fault=_fault(reply))
    gpus = tuple(_fault(entry) if "fault" in entry else _gpu(entry) for entry in reply["cards"])
    return Driver(version=reply["version"], cards=gpus)


def read_gpus_through_torch() -> tuple[Gpu, ...]:
    """Only the visible GPUs, in CUDA's order. Raises ChildFailed if CUDA cannot start."""
    return tuple(map(_gpu, isolation.call("kiln.system.machine.torch_gpus:describe", seconds=TORCH_SECONDS)))


def _fault(reply: dict[str, Any]) -> Fault:
    return Fault(kind=FaultKind(reply["fault"]), detail=reply.get("detail", ""), card=reply.get("card"))


def _gpu(reply: dict[str, Any]) -> Gpu:
    processes = tuple(GpuProcess(pid=pid, used_bytes=used) for pid, used in reply["processes"])
    return Gpu(**{**reply, "capability": tuple(reply["capability"]), "processes": processes})
