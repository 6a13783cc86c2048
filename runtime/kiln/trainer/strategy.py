"""How a run's ranks work together. This base class is for a single process, where each collective is a no-op."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import Tensor, nn

from kiln.errors import KilnError
from kiln.plan import Variant
from kiln.trainer.device import Device

Value = TypeVar("Value")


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

    def all_gather(self, value: Value, *, patient: bool = False) -> list[Value]:
        """Every rank's value. `patient` uses --join-timeout, for a peer that downloads, compiles or saves."""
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
