"""Saves and restores a run's checkpoints."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch import Tensor

from kiln.checkpoints import state
from kiln.checkpoints.serialization import pack, unpack
from kiln.checkpoints.store import EMA, Checkpoint
from kiln.checkpoints.writer import CheckpointWriter
from kiln.trainer.engine import Engine
from kiln.trainer.failures import diverged, masks_of, not_finite_in
from kiln.trainer.metrics_logger import MetricsLogger
from kiln.utils.phases import phase


class CheckpointManager:
    """Every rank makes these calls, and rank 0 writes."""

    def __init__(
        self, engine: Engine, log: MetricsLogger, writer: CheckpointWriter, notes: Callable[[], dict[str, Any]]
    ) -> None:
        """`notes` gives what else a checkpoint should hold."""
        self.writer = writer
        self._engine, self._log, self._notes = engine, log, notes
        self._frozen = not engine.task.rebuilds_frozen
        self._masks = masks_of(engine.model)
        self._taken = (log.state.steps, log.state.validated_step)
        self.size = state.checkpoint_bytes(engine.model, frozen=self._frozen) + (engine.ema.bytes if engine.ema else 0)

    def require_healthy(self) -> None:
        """Waits for the device. Raises if training has diverged, so that such a state is never saved."""
        self._log.catch_up()
        precision = self._engine.device.plan.precision.value
        if self._log.diverged_at:
            raise diverged(self._log.diverged_at, "the loss is not finite", precision)
        if sign := next(
            filter(None, self._engine.strategy.all_gather(not_finite_in(self._engine.model, self._masks))), None
        ):
            raise diverged(self._log.state.steps, sign, precision)

    def save(self, score: list[float] | None = None) -> None:
        """Returns when the state is copied; it is written in the background."""
        train_state, engine = self._log.state, self._engine
        if self._taken == (train_state.steps, train_state.validated_step):
            return
        self.require_healthy()
        self._taken = (train_state.steps, train_state.validated_step)
        engine.strategy.run_on_rank_zero(self.writer.wait)  # a slow disk must not look like a hung peer
        if engine.strategy.is_global_zero or engine.strategy.sharded:
            averaged = {EMA: engine.ema.state_dict()} if engine.ema else {}
            weights, optimizer = self._state()
        if engine.strategy.is_global_zero:
            tensors: dict[str, Tensor] = {}
            document = {
                "progress": pack(asdict(train_state), {}),
                "optimizer": pack(optimizer, tensors),
                "scaler": engine.scaler.state_dict(),
                "load": asdict(engine.micro_batch),
                **({"scheduler": pack(engine.scheduler.state_dict(), {})} if engine.scheduler else {}),
                **self._notes(),
            }
            files = {"model": weights, "optimizer": tensors, **averaged}
            self.writer.begin(Checkpoint(step=train_state.steps, tensors=files, state=document, score=score))
        if engine.strategy.world_size > 1:
            engine.strategy.all_gather(None, patient=True)

    def save_to_stop(self) -> None:
        self.writer.wait()
        if self._engine.strategy.run_on_rank_zero(lambda: self.writer.saved_step != self._log.state.steps):
            self._taken = (-1, -1)  # the write failed, so save again
        self.save()
        self._engine.strategy.run_on_rank_zero(self.writer.require_saved)

    @phase("restoring the checkpoint")
    def restore(self, snapshot: Checkpoint, *, with_new_settings: bool) -> None:
        engine, weights = self._engine, snapshot.tensors["model"]
        optimizer = unpack(snapshot.state["optimizer"], snapshot.tensors["optimizer"])
        if with_new_settings or engine.scheduler:
            optimizer["groups"] = [{} for _ in optimizer["groups"]]
        if engine.scheduler:
            engine.scheduler.restore(unpack(snapshot.state.get("scheduler"), {}), snapshot.step)
        state.load_weights(engine.model, weights)
        state.load_optimizer(engine.optimizer, engine.model, optimizer)
        if snapshot.state["scaler"]:
            engine.scaler.load_state_dict(snapshot.state["scaler"])
        if engine.ema:
            engine.ema.restore(snapshot.tensors.get(EMA, {}), snapshot.step)

    def weights(self) -> dict[str, Tensor]:
        return self._state()[0]

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        state.load_weights(self._engine.model, weights)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        model, optimizer = self._engine.model, self._engine.optimizer
        if self._engine.strategy.sharded:
            from kiln.checkpoints import sharded

            return sharded.gather(model, optimizer, frozen=self._frozen)
        return state.copy_weights(model, frozen=self._frozen), state.optimizer_state(optimizer, model)
