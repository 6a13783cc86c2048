"""The released import path of `kiln.system.machine`."""

from kiln.system.machine import Fault, FaultKind, Gpu, GpuProcess, Machine, probe

__all__ = ["Fault", "FaultKind", "Gpu", "GpuProcess", "Machine", "probe"]
