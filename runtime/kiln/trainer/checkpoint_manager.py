"""Takes a run's checkpoints, and puts one back."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch import Tensor

from kiln.checkpoints import state
from kiln.checkpoints.serialization import pack, unpack
from kiln.checkpoints.store import Snapshot
from kiln.checkpoints.writer import Writer
from kiln.trainer.engine import Learner
from kiln.trainer.failures import diverged, masks_of, not_finite_in
from kiln.trainer.metrics_logger import Logbook


class Keeper:
    """Every rank makes these calls, and rank 0 writes."""

    def __init__(self, learner: Learner, log: Logbook, writer: Writer, notes: Callable[[], dict[str, Any]]) -> None:
        """`notes` gives what else a checkpoint should hold."""
        self.writer = writer
        self._learner, self._log, self._notes = learner, log, notes
        self._frozen = not learner.task.rebuilds_frozen
        self._masks = masks_of(learner.model)
        self._taken = (log.progress.steps, log.progress.validated_step)
        self.size = state.checkpoint_bytes(learner.model, frozen=self._frozen)

    def require_healthy(self) -> None:
        """Waits for the device. What has diverged is never saved."""
        self._log.catch_up()
        precision = self._learner.device.plan.precision.value
        if self._log.diverged_at:
            raise diverged(self._log.diverged_at, "the loss is not finite", precision)
        if sign := next(filter(None, self._learner.team.gather(not_finite_in(self._learner.model, self._masks))), None):
            raise diverged(self._log.progress.steps, sign, precision)

    def save(self, score: list[float] | None = None) -> None:
        """Returns when the state is copied; the writing goes on."""
        progress, learner = self._log.progress, self._learner
        if self._taken == (progress.steps, progress.validated_step):
            return
        self.require_healthy()
        self._taken = (progress.steps, progress.validated_step)
        learner.team.by_leader(self.writer.wait)  # a slow disk must not look like a hung peer
        if learner.team.leads or learner.team.sharded:
            weights, optimizer = self._state()
        if learner.team.leads:
            tensors: dict[str, Tensor] = {}
            document = {
                "progress": pack(asdict(progress), {}),
                "optimizer": pack(optimizer, tensors),
                "scaler": learner.scaler.state_dict(),
                "load": asdict(learner.load),
                **self._notes(),
            }
            files = {"model": weights, "optimizer": tensors}
            self.writer.begin(Snapshot(step=progress.steps, tensors=files, state=document, score=score))
        if learner.team.size > 1:
            learner.team.gather(None, patient=True)

    def save_to_stop(self) -> None:
        self.writer.wait()
        if self._learner.team.by_leader(lambda: self.writer.saved_step != self._log.progress.steps):
            self._taken = (-1, -1)  # its writing has failed
        self.save()
        self._learner.team.by_leader(self.writer.require_saved)

    def restore(self, snapshot: Snapshot, *, with_new_settings: bool) -> None:
        learner, weights = self._learner, snapshot.tensors["model"]
        optimizer = unpack(snapshot.state["optimizer"], snapshot.tensors["optimizer"])
        if with_new_settings:
            optimizer["groups"] = [{} for _ in optimizer["groups"]]
        if learner.team.sharded:
            from kiln.checkpoints import sharded

            sharded.scatter(learner.model, learner.optimizer, weights, optimizer)
        else:
            state.load_weights(learner.model, weights)
            state.load_optimizer(learner.optimizer, learner.model, optimizer)
        if snapshot.state["scaler"]:
            learner.scaler.load_state_dict(snapshot.state["scaler"])

    def weights(self) -> dict[str, Tensor]:
        return self._state()[0]

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        model, optimizer = self._learner.model, self._learner.optimizer
        if self._learner.team.sharded:
            from kiln.checkpoints import sharded

            return sharded.gather(model, optimizer, frozen=self._frozen)
        return state.copy_weights(model, frozen=self._frozen), state.optimizer_state(optimizer, model)
