"""How a run's ranks work together: alone, or with DDP or FSDP2 on torchrun's process group."""

import atexit
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kiln.console import discarding
from kiln.errors import KilnError, PeerLost
from kiln.launch.rank import world_size
from kiln.plan import Variant
from kiln.settings import Settings
from kiln.settings.value_types import seconds_of
from kiln.system.checks.failures import explain_nccl_failure
from kiln.trainer.device import Device, is_out_of_memory

Value = TypeVar("Value")

_FROM_NCCL = re.compile(r"\bnccl[A-Z]\w+: ")
_CONNECTION_BROKE = re.compile(r"ncclRemoteError|Connection (closed|reset) by (remote )?peer")
_FROM_GLOO = re.compile(r"gloo/transport|Gloo connect|pair closure")
_GLOO_HAS_NO_INTERFACE = re.compile(r"Unable to find (address|interface) for: .*")


class Strategy:
    rank = 0
    world_size = 1
    sharded = False

    @property
    def is_global_zero(self) -> bool:
        """Rank 0 alone writes the run folder."""
        return self.rank == 0

    def all_gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        """Every rank's numbers. Quick, and does not wait for the device."""
        return [numbers]

    def all_gather(self, value: Value, *, long_timeout: bool = False) -> list[Value]:
        """Every rank's value. `long_timeout` uses --join-timeout, for a peer that downloads, compiles or saves."""
        return [value]

    def run_on_rank_zero(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does the work, and every rank waits, up to --join-timeout, for its result or its KilnError."""
        outcome: Value | KilnError | None = None
        if self.is_global_zero:
            try:
                outcome = work()
            except KilnError as error:
                outcome = error
        outcome = self._broadcast(outcome)
        if isinstance(outcome, KilnError):
            raise outcome
        return outcome  # type: ignore[return-value]

    def _broadcast(self, value: Value) -> Value:
        return value

    def common_micro_batches(self, own: int) -> int:
        """How many micro-batches this rank makes of a step. With FSDP, all must make the same calls."""
        return int(max(count for (count,) in self.all_gather_numbers([own]))) if self.sharded else own

    def all_reduce_mean(self, scalar: Tensor) -> Tensor:
        return scalar

    def setup_model(self, model: nn.Module, device: Device, variant: Variant, *, skips_parameters: bool) -> nn.Module:
        """Puts the model on the ranks' devices, and returns what to call for a training step."""
        return device.place(model, variant)

    def gradient_sync(self, wrapped: nn.Module, *, now: bool) -> AbstractContextManager[None]:
        """Gradients are exchanged only after a step's last micro-batch."""
        return nullcontext()

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Gives every rank the running statistics of rank 0, which are the ones that are saved."""

    def detecting_lost_peers(self) -> AbstractContextManager[None]:
        """In here, a collective that fails raises PeerLost, or a KilnError if a restart would not help."""
        return nullcontext()


_joined: list[Strategy] = []


def init_strategy(settings: Settings | None = None) -> Strategy:
    """A process joins the process group only once."""
    if world_size() == 1:
        return Strategy()
    if not _joined:
        # In torch 2.10, Gloo reports each connection on standard output, where --json allows nothing else.
        with _detecting_lost_peers(), discarding(1):
            _joined.append(DistributedStrategy(settings or Settings()))
    return _joined[0]


class DistributedStrategy(Strategy):
    """Control messages always go over Gloo, so that they never wait for the GPU."""

    def __init__(self, settings: Settings) -> None:
        join_timeout, self._timeout = (
            timedelta(seconds=seconds_of(time)) for time in (settings.join_timeout, settings.peer_timeout)
        )
        if not dist.is_initialized():
            # torchrun keeps its store across its own restarts, and the last attempt's addresses are still in it.
            store, rank, size = next(dist.rendezvous("env://", timeout=join_timeout))
            store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=join_timeout)
            atexit.register(_destroy_process_group)
        self.rank, self.world_size, self.sharded = dist.get_rank(), dist.get_world_size(), settings.fsdp
        self._deterministic = settings.deterministic
        self._long_timeout_group: Any = dist.new_group(backend="gloo", timeout=join_timeout)
        self._control_group: Any = dist.new_group(backend="gloo", timeout=self._timeout)
        self._compute_group: Any = self._control_group

    def all_gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        table = torch.zeros(self.world_size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self._control_group)
        return table.tolist()

    def all_gather(self, value: Value, *, long_timeout: bool = False) -> list[Value]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self._long_timeout_group if long_timeout else self._control_group)
        return values

    def _broadcast(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._long_timeout_group)
        return value if self.is_global_zero else box[0]

    def all_reduce_mean(self, scalar: Tensor) -> Tensor:
        dist.all_reduce(scalar, group=self._compute_group)
        return scalar / self.world_size

    def setup_model(self, model: nn.Module, device: Device, variant: Variant, *, skips_parameters: bool) -> nn.Module:
        on_gpu = device.target.type == "cuda"
        if on_gpu and self._compute_group is self._control_group:
            self._compute_group = dist.new_group(backend="nccl", timeout=self._timeout)
        if self.sharded:
            from kiln.trainer.fsdp import shard

            return shard(model, device, variant, self._compute_group, skips_parameters=skips_parameters)
        return DistributedDataParallel(
            device.place(model, variant),
            device_ids=[device.target] if on_gpu else None,
            process_group=self._compute_group,
            gradient_as_bucket_view=True,
            # This also keeps DDP from rebuilding its buckets after a first step, which would change the order of sums.
            find_unused_parameters=skips_parameters or self._deterministic,
        )

    def gradient_sync(self, wrapped: nn.Module, *, now: bool) -> AbstractContextManager[None]:
        # FSDP reduces after every micro-batch, since keeping unsharded gradients would undo its memory saving.
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) and not now else nullcontext()

    def broadcast_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers():
            copy = buffer.contiguous()
            dist.broadcast(copy, src=0, group=self._compute_group)
            buffer.copy_(copy)

    def detecting_lost_peers(self) -> AbstractContextManager[None]:
        return _detecting_lost_peers()


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _detecting_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or not (failure := _explain(error)):
            raise
        raise failure from None


def _explain(error: RuntimeError) -> KilnError | None:
    """Only a broken or silent connection is a lost peer. A fault of the setup would recur at every restart."""
    text = str(error).strip()
    if _FROM_NCCL.search(text):
        cause, fix = explain_nccl_failure(text)
        if not _CONNECTION_BROKE.search(text):
            return KilnError(f"NCCL failed ({cause}).", fix)
    elif found := _GLOO_HAS_NO_INTERFACE.search(text):
        return KilnError(f"Gloo failed ({found[0]}).", "set GLOO_SOCKET_IFNAME to an interface that `ip addr` lists.")
    elif _is_from_a_connection(error):
        cause = re.sub(r"^\[.*?\] ", "", text.partition("\n")[0]).partition(". ")[0][:200]
    else:
        return None
    how = "has been silent for too long" if re.search("timed out|timeout", cause.lower()) else "cannot be reached"
    return PeerLost(
        f"another rank {how} ({cause}).", "run the same command again: it resumes from its last checkpoint."
    )


def _is_from_a_connection(error: RuntimeError) -> bool:
    text, raised_in = str(error), traceback.extract_tb(error.__traceback__)[-1].filename
    if isinstance(error, dist.DistError) or _FROM_GLOO.search(text) or _CONNECTION_BROKE.search(text):
        return True
    # That file also raises for wrong arguments.
    return raised_in.endswith("distributed_c10d.py") and bool(re.search("(?i)connect|socket|pipe|time", text))
