"""What a process on an emulated machine can ask the emulator: `import cuda_emulator`."""

import ctypes
import os
from functools import cache
from typing import NamedTuple

_driver = ctypes.PyDLL(None)
_driver.emu_total.restype = ctypes.c_long
_driver.emu_host_seconds.restype = ctypes.c_double


class Counts(NamedTuple):
    """In the order of `Counter` in native/driver.h."""

    launches: int
    """Operators, Triton kernels, collectives and copies within the device that the host launched one by one."""
    replays: int
    replayed_launches: int
    """The same kinds of work, inside replayed graphs."""
    compiled_launches: int
    """Triton's share of both."""
    captures: int
    syncs: int
    """Waits for the device, a stream, or an event that was not known to be done."""
    uploads: int
    downloads: int
    flops: int
    """See native/flops.h."""
    exchanged_bytes: int
    """Each collective's whole buffer, and twice that for an all-reduce. Of n ranks, each sends (n - 1) / n of it."""

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    """This process's totals. Subtract two to count what lies between them."""
    return Counts(*map(_driver.emu_total, range(len(Counts._fields))))


def modelled_seconds():
    """The counting mode's time.perf_counter. See native/meter.cpp."""
    return _driver.emu_host_seconds()


@cache
def kernels():
    """native/kernels.cpp, which can be loaded only after torch."""
    library = ctypes.CDLL(os.environ["CUDA_EMU_KERNELS"])
    library.emu_launch_seed.restype = ctypes.c_uint64
    return library
