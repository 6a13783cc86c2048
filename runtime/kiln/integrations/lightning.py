"""For Lightning, whether the script imports it as `lightning` or as `pytorch_lightning`."""

import math
import os
import sys
import zipfile
from collections.abc import Mapping, Sized
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln.integrations.callback import (
    OF_VALIDATION,
    DeferredStop,
    Reporter,
    guarded_if_metrics_only,
    protect_loader_workers,
)
from kiln.observe.events import TrainingBegan
from kiln.run_files import PREVIOUS, SYNC_WORK, UNFINISHED
from kiln.rundir.completeness import is_complete_file

# Each of the two packages rejects the other's callbacks.
if TYPE_CHECKING or "lightning" in sys.modules or ("pytorch_lightning" not in sys.modules and find_spec("lightning")):
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

__all__ = ["KilnCallback", "last_checkpoint"]


@guarded_if_metrics_only
class KilnCallback(pl.Callback):
    """Puts Lightning's metrics into the run. On a stop signal it saves `last.ckpt`, and exits with 128 + the signal.

    With `metrics_only`, as `train --out` adds it to a script that has none, it changes nothing in the training.
    """

    def __init__(self, *, metrics_only: bool = False) -> None:
        self.metrics_only = metrics_only
        if not metrics_only:
            protect_loader_workers()
        self._reporter: Reporter | None = None
        self._stop: DeferredStop | None = None
        self._step, self._saved_step = 0, 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loader, steps = trainer.train_dataloader, trainer.estimated_stepping_batches
        dataset = getattr(loader, "dataset", None)
        began = TrainingBegan(
            step=trainer.global_step,
            model=type(pl_module).__name__,
            parameters=sum(each.numel() for each in pl_module.parameters()),
            train_samples=len(dataset) if isinstance(dataset, Sized) else 0,
            steps=max(0, int(steps)) if math.isfinite(steps) else 0,
            batch_size=_batch_size(loader) * trainer.accumulate_grad_batches * trainer.world_size,
            is_watched=self.metrics_only,
        )
        self._reporter = Reporter(began, is_global_zero=trainer.is_global_zero)
        self._stop = None if self.metrics_only else DeferredStop()
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._reporter or trainer.global_step == self._step:  # gradients are accumulating
            return
        self._report_save(trainer)
        before, self._step = self._step, trainer.global_step
        self._reporter.stepped(self._step)
        every = getattr(trainer, "log_every_n_steps", 0) or math.inf
        if before // every < self._step // every:
            self._log(self._reporter, trainer, outputs)
        if self._stop and (number := self._stop.on_any_rank(trainer.strategy.root_device)):
            folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            trainer.save_checkpoint(f"{folder}/last.ckpt")
            self._reporter.saved(self._step, "last.ckpt")
            raise SystemExit(128 + number)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._reporter and not trainer.sanity_checking:
            named = trainer.callback_metrics.items()
            scores = {OF_VALIDATION.sub("", name): value for name, value in named if OF_VALIDATION.search(name)}
            self._reporter.validated(trainer.global_step, trainer.current_epoch + 1, scores)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved_step = trainer.global_step  # it is written after this call

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._reporter:
            self._report_save(trainer)
            self._reporter.finished(trainer.global_step)
        if self._stop:
            self._stop.close()
            self._stop = None

    def _report_save(self, trainer: pl.Trainer) -> None:
        if self._reporter and self._saved_step:
            self._reporter.saved(self._saved_step, "")
            self._saved_step = 0

    def _log(self, reporter: Reporter, trainer: pl.Trainer, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Lightning has divided it by the number of batches in a step.
        scale = trainer.accumulate_grad_batches if trainer.lightning_module.automatic_optimization else 1
        lr = float(trainer.optimizers[0].param_groups[0].get("lr") or 0) if trainer.optimizers else 0
        others = {name: value for name, value in trainer.callback_metrics.items() if not OF_VALIDATION.search(name)}
        reporter.logged(self._step, trainer.current_epoch + 1, math.nan if loss is None else loss * scale, lr, others)


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest complete `.ckpt` at any depth in the folder, for `ckpt_path`. None on the first start."""
    aside = {PREVIOUS, UNFINISHED, SYNC_WORK}
    found = [
        each
        for each in Path(folder).rglob("*.ckpt")
        if each.exists() and each.relative_to(folder).parts[0] not in aside
    ]
    found.sort(key=lambda each: -each.stat().st_mtime_ns)
    return next(
        (str(each) for each in found if each.is_dir() or (is_complete_file(each) and _has_optimizer(each))), None
    )


def _has_optimizer(checkpoint: Path) -> bool:
    """Training cannot resume from one that was saved with `save_weights_only`."""
    with zipfile.ZipFile(checkpoint) as archive:
        return any(
            b"optimizer_states" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")
        )


def _batch_size(loader: Any) -> int:
    return getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
