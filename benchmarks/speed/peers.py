"""Runs one baseline: `python -m benchmarks.speed.peers JSON`. Each validates every epoch and saves its weights."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from benchmarks.speed.job import WARMUP, WEIGHT_DECAY, Job
from benchmarks.speed.works import Workload


def plain_loop(job: Job) -> float:
    device = job.work.device
    model = job.model().to(device)
    forward = torch.compile(model) if job.compiles else model
    optimizer, schedule = job.optimizer(model)
    train, val = job.loader(train=True), job.loader(train=False)

    def predict(model: Any, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = {name: tensor.to(device, non_blocking=job.tuned) for name, tensor in batch.items()}
        with torch.autocast(device, torch.bfloat16, enabled=job.bf16):
            return job.logits(model, batch).float(), batch["labels"]

    for _ in range(job.work.epochs):
        model.train()
        job.epoch_begins()
        for batch in train:
            cross_entropy(*predict(forward, batch)).backward()
            if job.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), job.max_grad_norm)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            job.step_ends()
        job.epoch_ends()
        model.eval()
        with torch.no_grad():
            correct = sum(
                (logits.argmax(1) == labels).sum() for logits, labels in (predict(model, batch) for batch in val)
            )
    torch.save(model.state_dict(), "model.pt")
    return int(correct) / len(val.dataset)


def with_lightning(job: Job) -> float:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model()
            self.called = [torch.compile(self.model) if job.compiles else self.model]

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return cross_entropy(job.logits(self.called[0], batch), batch["labels"])

        def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
            correct = job.logits(self.model, batch).argmax(1) == batch["labels"]
            self.log("accuracy", correct.float().mean(), batch_size=len(correct))

        def configure_optimizers(self) -> Any:
            optimizer, schedule = job.optimizer(self.model)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if job.max_grad_norm:  # Lightning's clipping refuses a fused optimizer under mixed precision
                torch.nn.utils.clip_grad_norm_(self.parameters(), job.max_grad_norm)

        def on_train_epoch_start(self) -> None:
            job.epoch_begins()

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            job.step_ends()
            if self.trainer.is_last_batch:
                job.epoch_ends()

    tuning = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator=job.work.device,
        devices=1,
        max_epochs=job.work.epochs,
        precision="bf16-mixed" if job.bf16 else "32-true",
        **(tuning if job.tuned else {}),
    )
    trainer.fit(Module(), job.loader(train=True), job.loader(train=False))
    return float(trainer.callback_metrics["accuracy"])


def with_trainer(job: Job) -> float:
    import transformers

    class ImageClassifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model()

        def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
            """Trainer cannot save the channels-last layout."""
            return {name: tensor.contiguous() for name, tensor in super().state_dict(*args, **kwargs).items()}

        def forward(self, pixels: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            logits = job.logits(self.model, {"pixels": pixels})
            return {"loss": cross_entropy(logits, labels), "logits": logits}

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
            job.epoch_begins()

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            job.step_ends()
            if state.global_step % (state.max_steps // work.epochs) == 0:  # before Trainer saves a checkpoint
                job.epoch_ends()

    work = job.work
    tuning = {"dataloader_persistent_workers": bool(job.workers), "torch_compile": job.compiles, "disable_tqdm": True}
    tuning |= {"bf16": job.bf16, "tf32": job.on_gpu or None, "logging_nan_inf_filter": False}
    tuning |= {"accelerator_config": {"non_blocking": job.on_gpu}}
    tuning |= {} if work.image_size else {"train_sampling_strategy": "group_by_length"}
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=not job.on_gpu,
        per_device_train_batch_size=work.batch_size,
        per_device_eval_batch_size=work.batch_size,
        num_train_epochs=work.epochs,
        learning_rate=work.lr,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=job.max_grad_norm,
        seed=job.seed,
        eval_strategy="epoch",
        remove_unused_columns=False,
        dataloader_num_workers=job.workers,  # with the default of 0, it would wait for images
        report_to="none",
        **(tuning if job.tuned else {}),
    )
    trainer = transformers.Trainer(
        ImageClassifier() if work.image_size else job.model(),
        arguments,
        data_collator=job.collate,
        train_dataset=job.splits[0],
        eval_dataset=job.splits[1],
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
        callbacks=[Clock()],
    )
    trainer.train()
    return [entry["eval_accuracy"] for entry in trainer.state.log_history if "eval_accuracy" in entry][-1]


def main() -> None:
    given = json.loads(sys.argv[1])
    name = given.pop("name")
    job = Job(**given | {"work": Workload(**given["work"]), "data": Path(given["data"]), "tuned": "tuned" in name})
    accuracy = {"lightning": with_lightning, "trainer": with_trainer}.get(name.split()[0], plain_loop)(job)
    Path("report.json").write_text(json.dumps(job.report(accuracy)))


if __name__ == "__main__":
    main()
