"""For Transformers' Trainer."""

import math
import os
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from kiln.errors import InputError, print_stderr
from kiln.integrations.callback import DeferredStop, Reporter, guarded_if_metrics_only, protect_loader_workers
from kiln.observe.events import TrainingBegan
from kiln.run_files import read_json
from kiln.rundir.completeness import TRAINER_STATE, is_complete_file

__all__ = ["KilnCallback", "last_checkpoint"]

_NOT_SCORES = ("runtime", "_per_second", "model_preparation_time", "epoch")
_SHARDED_STATE = ("pytorch_model_fsdp*", "global_step*")
"""What FSDP and DeepSpeed save, and resume from. It has the model's own weight names."""


@guarded_if_metrics_only
class KilnCallback(TrainerCallback):
    """Puts Trainer's metrics into the run. On a stop signal it saves a checkpoint, and exits with 128 + the signal.

    With `metrics_only`, as `train --out` adds it to a script that has none, it changes nothing in the training.
    """

    _reporter: Reporter
    _stop: DeferredStop | None

    def __init__(self, *, metrics_only: bool = False) -> None:
        self.metrics_only = metrics_only
        if not metrics_only:
            protect_loader_workers()
        self._exit_status = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, dataset = kwargs["model"], getattr(kwargs.get("train_dataloader"), "dataset", None)
        if state.global_step and not self.metrics_only and isinstance(model, PreTrainedModel):
            checkpoint = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
            _load_renamed_weights(model, checkpoint, is_sharded=_is_sharded(args))
        began = TrainingBegan(
            step=state.global_step,
            model=getattr(model, "name_or_path", "") or type(model).__name__,
            parameters=sum(each.numel() for each in model.parameters()),
            train_samples=len(dataset) if isinstance(dataset, Sized) else 0,
            steps=state.max_steps,
            batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            is_watched=self.metrics_only,
        )
        self._reporter = Reporter(began, is_global_zero=state.is_world_process_zero)
        self._stop = None if self.metrics_only else DeferredStop()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._reporter.stepped(state.global_step)
        if self._stop and (number := self._stop.on_any_rank(args.device)):
            self._exit_status, control.should_save, control.should_evaluate = 128 + number, True, False

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = {name: value for name, value in kwargs["logs"].items() if name != "epoch"}
        if "loss" in logs and hasattr(self, "_reporter"):
            loss, lr = float(logs.pop("loss")), float(logs.pop("learning_rate", 0))
            self._reporter.logged(state.global_step, _epoch(state), loss, lr, logs)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if hasattr(self, "_reporter"):  # or evaluate() was called before train()
            metrics = {name.removeprefix("eval_"): value for name, value in kwargs["metrics"].items()}
            scores = {name: value for name, value in metrics.items() if not name.endswith(_NOT_SCORES)}
            self._reporter.validated(state.global_step, _epoch(state), scores)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._reporter.saved(state.global_step, f"checkpoint-{state.global_step}")
        if self._stop and self._exit_status:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.barrier()  # torchrun kills the other ranks when one exits
            self._stop.close()
            # If train() returned, the script would go on to save this model as the final one.
            raise SystemExit(self._exit_status)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._reporter.finished(state.global_step)
        if self._stop:
            self._stop.close()


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest complete `checkpoint-N` in the folder, for `resume_from_checkpoint`. None on the first start."""
    found = [each for each in Path(folder).glob("checkpoint-*") if each.name.partition("-")[2].isdecimal()]
    found.sort(key=lambda each: -int(each.name.partition("-")[2]))
    return next((str(each) for each in found if _is_complete(each)), None)


def _is_complete(checkpoint: Path) -> bool:
    has_state = bool(read_json(checkpoint / TRAINER_STATE))
    return has_state and all(is_complete_file(each) is not False for each in checkpoint.iterdir() if each.is_file())


def _is_sharded(args: TrainingArguments) -> bool:
    """`accelerate launch` turns sharding on through variables."""
    variables = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("FSDP", "DEEPSPEED"))
    return bool(args.fsdp or args.deepspeed) or "true" in variables


def _load_renamed_weights(model: PreTrainedModel, checkpoint: Path, *, is_sharded: bool) -> None:
    """Transformers 5 saves some models, such as ViT, under older weight names, which Trainer skips on a resume."""
    if is_sharded and any(any(checkpoint.glob(pattern)) for pattern in _SHARDED_STATE):
        return
    saved = set()
    for file in checkpoint.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            saved.update(tensors.keys())
    if skipped := saved - model.state_dict().keys():
        if is_sharded:
            cause = f"Trainer has skipped {len(skipped):,} weights of {checkpoint} for their older names, "
            cause += "and the checkpoint has no FSDP or DeepSpeed state to load them from."
            fix = "resume without FSDP or DeepSpeed, or start a new run from from_pretrained(CHECKPOINT)."
            raise InputError(cause, fix)
        loaded = type(model).from_pretrained(checkpoint, config=model.config, dtype=model.dtype)
        converted = loaded.state_dict().keys() - saved
        model.load_state_dict(
            {name: each for name, each in loaded.state_dict().items() if name in converted}, strict=False
        )
        print_stderr(
            f"loaded the {len(skipped):,} weights of {checkpoint.name} that Trainer has skipped for their names"
        )


def _epoch(state: TrainerState) -> int:
    return max(1, math.ceil(state.epoch or 0))
