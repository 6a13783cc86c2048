"""The task for labeled texts and pairs of texts."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.indexing import PAIRS
from kiln.data.loading.batch import BatchSource
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.source import lengths_of
from kiln.data.tables import Row, Table
from kiln.tasks.objectives import Objective, ObjectiveTask
from kiln.tasks.task import SamplePreview, Tensors
from kiln.tasks.text.attention import skip_mask_building
from kiln.tasks.text.classifier import TextClassifier
from kiln.tasks.text.text_model import enable_checkpointing, shortened

_MAX_ROWS_SEARCHED = 200_000
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")


class TextTask(ObjectiveTask):
    capturable = True

    def __init__(
        self, model: TextClassifier, objective: Objective, sources: dict[str, BatchSource], tables: dict[str, Table]
    ) -> None:
        """`sources` and `tables` are by split."""
        self.use_objective(objective)
        self._model, self._tables = model, tables
        self._read_as = tables["train"].describe()
        self.train_set, self.val_set, self.test_set = map(sources.get, ("train", "val", "test"))
        lengths = map(lengths_of, sources.values())
        self._all_full = all(each is not None and (each == model.max_length).all() for each in lengths)
        self.rebuilds_frozen = model.pretrained

    def build_model(self) -> nn.Module:
        model = self._model.build(self.objective)
        self.objective.attach(model, has_new_head=not self._model.keeps_head)
        skip_mask_building(model, self._model.max_length, has_padding=not self._all_full)
        return model

    def prepare(self, batch: Tensors) -> Tensors:
        ids = batch["input_ids"]
        # Tensor cores want a multiple of 8. On a CPU, more tokens are only more work.
        length = min(self._model.max_length, -(-ids.shape[1] // 8) * 8) if ids.is_cuda else ids.shape[1]
        batch = _padded(batch, length)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        # Some models find a text's end, or its positions, by the padding token.
        return batch | {"input_ids": ids.masked_fill(mask == 0, self._model.tokenizer.pad_token_id)}

    def pad_for_graph(self, batch: Tensors) -> Tensors:
        ids = batch["input_ids"]
        # Four lengths for each doubling, so padding adds at most a quarter: 20 graphs serve up to 512 tokens.
        multiple = max(8, 2 ** (ids.shape[1] - 1).bit_length() // 8)
        length = max(1, min(self._model.max_length, -(-ids.shape[1] // multiple) * multiple))
        return _padded(batch, length)

    def forward(self, model: nn.Module, batch: Tensors) -> Tensor:
        inputs, mask = {name: batch[name] for name in _PER_TOKEN if name in batch}, batch["attention_mask"]
        if self._model.padding_side == "left":
            places = (torch.arange(mask.shape[1], device=mask.device) + mask.sum(1, keepdim=True)) % mask.shape[1]
            inputs = {name: tensor.gather(1, places) for name, tensor in inputs.items()}
        return self.objective.scaled(model(**inputs | {"attention_mask": self._mask(inputs["attention_mask"])}).logits)

    def _mask(self, mask: Tensor) -> Tensor | None:
        """Transformers checks a 2-D mask for padding, which forces a GPU synchronization."""
        if not self._model.takes_ready_masks:
            return mask
        return None if self._all_full else mask.bool()[:, None, None, :]

    def checkpoint_gradients(self, model: Any) -> None:
        enable_checkpointing(model)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self.objective.finish(model)
        self._model.save(model, folder)

    def try_saving(self, model: nn.Module, folder: Path) -> None:
        self._model.try_saving(model, folder)

    def save_in_fp32(self, folder: Path) -> bool:
        return self._model.save_in_fp32(folder)

    def load_model(self, folder: Path) -> nn.Module:
        return self._model.load_saved(folder)

    def outputs_to_compare(self, model: nn.Module, batch: Tensors) -> Tensor:
        """One text at a time, so that there is no padding."""
        logits = []
        for row, length in enumerate(batch["attention_mask"].sum(1).clamp(min=1).tolist()):
            logits.append(
                model(**{name: batch[name][row, None, :length] for name in _PER_TOKEN if name in batch}).logits
            )
        return self.objective.scaled(torch.cat(logits))

    def result_files(self) -> list[str]:
        return self._model.result_files()

    def describe_data(self) -> dict[str, str]:
        model, rows = self._model, dict(self.overview)
        lengths = self.train_set.lengths
        cut = int((lengths == model.max_length).sum())
        reach = f"{cut:,} training texts reach --max-length {model.max_length}; longer ones are truncated there"
        rows["length"] = reach if cut else f"up to {lengths.max()} tokens; none is truncated"
        if model.end_token:
            rows["end token"] = f"{model.end_token!r} within a text is read as a space"
        for number, index in enumerate(dict.fromkeys([0, len(self.train_set) - 1]), 1):
            sample = self.train_set.load_batch(BatchIndexes.of([index])).tensors
            text = shortened(model.tokenizer.decode(sample["input_ids"][0].tolist()))
            rows[f"sample {number}"] = f"{text!r} is {self.objective.show(sample['labels'][0])}"
        rows["head"] = "the model's own, which has these labels" if model.keeps_head else "new, for these labels"
        return rows

    def describe(self) -> dict[str, Any]:
        objective, model = self.objective, self._model
        described = {"task": f"text-{objective.name}", "model": model.name}
        labels = {"classes": objective.classes, "label_column": self._read_as.get("label column")}
        pair = {"pair_column": self._read_as["pair column"]} if "pair column" in self._read_as else {}
        reading = {"max_length": model.max_length, "text_column": self._tables["train"].layout.usual_text}
        return described | labels | objective.describe() | reading | pair | {"padding_side": model.padding_side}

    def identity(self) -> dict[str, Any]:
        return super().identity() | self._model.identity() | ({PAIRS: True} if "pair column" in self._read_as else {})

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        """The original texts, if they are early enough in the table, or else their decoded tokens."""
        assert self.selection
        places = [int(self.selection.val.rows[index]) for index in indexes]
        wanted, last = set(places), max((place for place in places if place < _MAX_ROWS_SEARCHED), default=-1)
        rows = (row for row in self._tables.get("val", self._tables["train"]).rows() if isinstance(row, Row))
        found = {place: row for place, row in enumerate(islice(rows, last + 1)) if place in wanted}
        return [
            _preview(found[place]) if place in found else self._from_tokens(index)
            for index, place in zip(indexes, places, strict=True)
        ]

    def _from_tokens(self, index: int) -> SamplePreview:
        tokens = self.val_set.load_batch(BatchIndexes.of([index])).tensors["input_ids"][0].tolist()
        return SamplePreview(f"#{index}", str(self._model.tokenizer.decode(tokens, skip_special_tokens=True)))


def _preview(row: Row) -> SamplePreview:
    return SamplePreview(row.place, row.text if row.pair is None else f"{row.text[:290]}\n\n{row.pair}")


def _padded(batch: Tensors, length: int) -> Tensors:
    if not (lacking := max(1, length) - batch["input_ids"].shape[1]):
        return batch
    return batch | {name: nn.functional.pad(batch[name], (0, lacking)) for name in _PER_TOKEN if name in batch}
