"""An all-reduce with one process per device."""

import os
import tempfile
from datetime import timedelta

import torch
from torch import distributed
from torch.multiprocessing.spawn import spawn


def run(devices: list[str]) -> str:
    backend = "gloo" if devices[0] == "cpu" else "nccl"
    # All ranks are on this machine, whose host name may not resolve.
    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank, args=(devices, backend, f"{folder}/store"), nprocs=len(devices))
    return backend


def _rank(rank: int, devices: list[str], backend: str, store: str) -> None:
    if backend == "nccl":
        torch.cuda.set_device(devices[rank])
    size = len(devices)
    distributed.init_process_group(
        backend, store=distributed.FileStore(store, size), rank=rank, world_size=size, timeout=timedelta(seconds=90)
    )
    values = torch.full((2**18,), rank + 1.0, device=devices[rank])
    distributed.all_reduce(values)
    if not bool((values == size * (size + 1) / 2).all()):
        raise RuntimeError(f"rank {rank} got a wrong sum")
    distributed.destroy_process_group()
