"""What all baselines share: the model, datasets, data loaders and timing. Runs in the baseline's process."""

import math
import os
import resource
import time
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from benchmarks.speed.works import Workload
from kiln.system import machine

WEIGHT_DECAY, WARMUP = 0.05, 0.05
CPUS = max(1, int(min([len(os.sched_getaffinity(0)), *machine.cpu_limits()])))


@dataclass
class Job:
    work: Workload
    data: Path
    model_name: str
    pretrained: bool
    seed: int
    tuned: bool
    times: dict[str, float] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.work.device == "cuda"

    @property
    def bf16(self) -> bool:
        return self.tuned and (self.on_gpu or "avx512_bf16" in Path("/proc/cpuinfo").read_text())

    @property
    def compiles(self) -> bool:
        return self.tuned and self.work.compiled

    @property
    def workers(self) -> int:
        """Text is tokenized in advance, so workers would only add overhead."""
        return max(1, min(16, CPUS * 3 // 4)) if self.work.image_size else 0

    @cached_property
    def splits(self) -> tuple[Any, Any]:
        if self.work.image_size:
            read = partial(photos, size=self.work.image_size, crops=not self.work.tiny_images)
            return read(self.data / "train"), read(self.data / "val", train=False)
        return self._texts("train"), self._texts("val")

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model_name)

    def model(self) -> torch.nn.Module:
        torch.manual_seed(self.seed)
        torch.set_num_threads(min(CPUS, torch.get_num_threads()))
        if self.tuned:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
            torch.backends.cuda.enable_cudnn_sdp(bool(self.work.tokens))  # it builds a plan for each shape
        if not self.work.image_size:
            from transformers import AutoModelForSequenceClassification

            return AutoModelForSequenceClassification.from_pretrained(self.model_name, num_labels=2).train()
        import timm

        model = timm.create_model(self.model_name, pretrained=self.pretrained, num_classes=len(self.splits[0].classes))
        return model.to(memory_format=torch.channels_last) if self.tuned else model

    def logits(self, model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        if "pixels" in batch:
            return model(batch["pixels"].to(memory_format=torch.channels_last) if self.tuned else batch["pixels"])
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits

    def collate(self, samples: list[Any]) -> dict[str, torch.Tensor]:
        if self.work.image_size:
            return dict(zip(("pixels", "labels"), torch.utils.data.default_collate(samples), strict=True))
        return dict(self.tokenizer.pad(samples, pad_to_multiple_of=8 if self.bf16 else None, return_tensors="pt"))

    def loader(self, *, train: bool) -> DataLoader:
        data, size, order = self.splits[not train], self.work.batch_size, {"shuffle": train}
        if train and self.tuned and not self.work.image_size:
            from transformers.trainer_pt_utils import LengthGroupedSampler

            order = {"sampler": LengthGroupedSampler(size, lengths=[len(row["input_ids"]) for row in data])}
        tuning = {"pin_memory": self.on_gpu, "persistent_workers": bool(self.workers)} if self.tuned else {}
        return DataLoader(data, size, collate_fn=self.collate, num_workers=self.workers, **order, **tuning)

    def optimizer(self, model: torch.nn.Module) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
        steps = self.work.epochs * math.ceil(len(self.splits[0]) / self.work.batch_size)
        warmup_steps = math.ceil(WARMUP * steps)

        def lr_factor(step: int) -> float:
            return (
                (step + 1) / warmup_steps
                if step < warmup_steps
                else (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
            )

        optimizer = torch.optim.AdamW(
            model.parameters(), self.work.lr, weight_decay=WEIGHT_DECAY, fused=self.tuned or None
        )
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)

    @property
    def max_grad_norm(self) -> float:
        return 0.0 if self.work.image_size else 1.0

    def epoch_begins(self) -> None:
        self._start_clock()
        self.times["uncounted"] = 0

    def step_ends(self) -> None:
        if "first_step" not in self.times:
            self.times["first_step"] = self._now()
            if self.on_gpu:  # cuDNN's autotuning briefly takes all free memory
                torch.cuda.reset_peak_memory_stats()
        if self.work.epochs > 1 and not self.times["uncounted"]:
            self._start_clock()
            self.times["uncounted"] = self.work.batch_size

    def _start_clock(self) -> None:
        self.times |= {"began": self._now(), "waited_before": _waited[0]}

    def epoch_ends(self) -> None:
        self.times |= {"ended": self._now(), "waited": _waited[0] - self.times["waited_before"]}

    def report(self, accuracy: float | None) -> dict[str, Any]:
        seconds, host = self.times["ended"] - self.times["began"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "samples_per_second": (len(self.splits[0]) - self.times["uncounted"]) / seconds,
            "first_step": self.times["first_step"],
            "peak_bytes": torch.cuda.max_memory_allocated() if self.on_gpu else host * 1024,
            "data_wait_share": self.times["waited"] / seconds,
            "accuracy": accuracy,
        }

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.time()

    def _texts(self, split: str) -> list[dict[str, Any]]:
        rows = [line.split("\t") for line in (self.data / f"{split}.tsv").read_text().splitlines()]
        ids = self.tokenizer([text for text, _ in rows], truncation=True, max_length=self.work.tokens or 512).input_ids
        return [{"input_ids": row, "labels": int(label)} for row, (_, label) in zip(ids, rows, strict=True)]


def photos(folder: Path, size: int, *, train: bool = True, crops: bool = True) -> Any:
    """The stock pipeline, with torchkiln's range of crop scales."""
    from torchvision import datasets, transforms

    sized = transforms.RandomResizedCrop(size, (0.35, 1)) if crops else transforms.Resize(size)
    centered = [transforms.Resize(round(size / 0.95) if crops else size), transforms.CenterCrop(size)]
    steps = [sized, transforms.RandomHorizontalFlip()] if train else centered
    scale = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor(), scale]))


_waited, _next = [0.0], dataloader._BaseDataLoaderIter.__next__


def _timed_next(batches: Any) -> Any:
    began = time.perf_counter()
    try:
        return _next(batches)
    finally:
        _waited[0] += time.perf_counter() - began


# Every framework's loop gets its batches through this method, so the wait for data is timed here.
dataloader._BaseDataLoaderIter.__next__ = _timed_next
