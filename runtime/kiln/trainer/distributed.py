"""A team of several ranks, on torch.distributed."""

import atexit
import os
import re
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kiln.errors import PeerLost
from kiln.launch.rank import world_size
from kiln.plan import Variant
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.tasks.blocks import blocks_of
from kiln.trainer.device import Device
from kiln.trainer.failures import is_out_of_memory
from kiln.trainer.strategy import Strategy, Value

_FROM_A_COLLECTIVE = re.compile(
    r"gloo/transport|Gloo connect|pair closure|Connection (closed|reset) by peer|nccl\w+Error"
)
_joined: list[Strategy] = []


def init_strategy(settings: Settings | None = None) -> Strategy:
    """A process joins once."""
    if world_size() == 1:
        return Strategy()
    if not _joined:
        with _watching():
            _joined.append(DistributedStrategy(settings or Settings()))
    return _joined[0]


class DistributedStrategy(Strategy):
    """Decisions go over gloo on every device, so that they never wait for the card."""

    def __init__(self, settings: Settings) -> None:
        patience, self._timeout = (
            timedelta(seconds=seconds_of(time)) for time in (settings.join_timeout, settings.peer_timeout)
        )
        if not dist.is_initialized():
            # torchrun keeps its store across its own restarts, and the last attempt's addresses are still in it.
            store, rank, size = next(dist.rendezvous("env://", timeout=patience))
            store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
            atexit.register(_leave)
        self.rank, self.world_size, self.sharded = dist.get_rank(), dist.get_world_size(), settings.shard
        self._deterministic = settings.deterministic
        self._patient: Any = dist.new_group(backend="gloo", timeout=patience)
        self._quick: Any = dist.new_group(backend="gloo", timeout=self._timeout)
        self._maths: Any = self._quick

    def all_gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        table = torch.zeros(self.world_size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self._quick)
        return table.tolist()

    def all_gather(self, value: Value, *, patient: bool = False) -> list[Value]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self._patient if patient else self._quick)
        return values

    def _broadcast(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._patient)
        return value if self.is_global_zero else box[0]

    def all_reduce_mean(self, scalar: Tensor) -> Tensor:
        dist.all_reduce(scalar, group=self._maths)
        return scalar / self.world_size

    def setup_model(self, model: nn.Module, device: Device, variant: Variant, *, skips_parameters: bool) -> nn.Module:
        on_card = device.target.type == "cuda"
        if on_card and self._maths is self._quick:
            self._maths = dist.new_group(backend="nccl", timeout=self._timeout)
        if self.sharded:
            return self._shard(model, device)
        return DistributedDataParallel(
            device.place(model, variant),
            device_ids=[device.target] if on_card else None,
            process_group=self._maths,
            gradient_as_bucket_view=True,
            # This also keeps DDP from rebuilding its buckets after a first step, which would change the order of sums.
            find_unused_parameters=skips_parameters or self._deterministic,
        )

    def gradient_sync(self, spread: nn.Module, *, now: bool) -> AbstractContextManager[None]:
        # Shards exchange every time, since keeping whole gradients would undo the saving.
        return spread.no_sync() if isinstance(spread, DistributedDataParallel) and not now else nullcontext()

    def broadcast_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers():
            copy = buffer.contiguous()
            dist.broadcast(copy, src=0, group=self._maths)
            buffer.copy_(copy)

    def detecting_lost_peers(self) -> AbstractContextManager[None]:
        return _watching()

    def _shard(self, model: nn.Module, device: Device) -> nn.Module:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        mesh = DeviceMesh.from_group(self._maths, device.target.type)
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        for block in blocks_of(model):
            if all(uses[id(weight)] == 1 for weight in block.parameters()):  # tied weights belong to the whole
                fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        return model


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _watching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        is_torchs = isinstance(error, dist.DistError) or raised_in.endswith("distributed_c10d.py")
        if is_out_of_memory(error) or not (is_torchs or _FROM_A_COLLECTIVE.search(str(error))):
            raise
        said = re.sub(r"^\[.*?\] ", "", str(error).strip().splitlines()[0]).partition(". ")[0]
        how = "has been silent for too long" if re.search("timed out|timeout", said.lower()) else "cannot be reached"
        fix = "run the same command again: it goes on from its checkpoint."
        raise PeerLost(f"another rank {how} ({said[:200]}).", fix) from None
