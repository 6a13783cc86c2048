"""The text classification and causal language modeling tasks."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.loading.batch import BatchSource
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.source import lengths_of
from kiln.data.splits import DataSplits
from kiln.data.tables import Row, Table
from kiln.tasks.task import Defaults, SamplePreview, Task, Tensors
from kiln.tasks.text.attention import skip_mask_building
from kiln.tasks.text.language_model import LanguageModel

_MAX_ROWS_SEARCHED = 200_000
_SHOWN_CHARACTERS = 100


class _TextTask(Task):
    name: str
    capturable = True

    def __init__(
        self,
        model: LanguageModel,
        splits: DataSplits,
        *,
        train: BatchSource,
        val: BatchSource,
        defaults: Defaults,
        column: str | None,
        val_table: Table | None = None,
        overview: dict[str, str] | None = None,
    ) -> None:
        self._overview = overview or {}
        self._model, self._column, self._val_table = model, column, val_table
        self._classes: Sequence[str] = splits.classes
        self.selection, self.train_set, self.val_set, self.defaults = splits, train, val, defaults
        lengths = [lengths_of(source) for source in (train, val)]
        self._all_full = all(each is not None and (each == model.max_length).all() for each in lengths)
        self.rebuilds_frozen = model.pretrained

    def build_model(self) -> nn.Module:
        model = self._model.build(self._classes)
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
        ids, mask = batch["input_ids"], batch["attention_mask"]
        if self._model.padding_side == "left":
            places = (torch.arange(ids.shape[1], device=ids.device) + mask.sum(1, keepdim=True)) % ids.shape[1]
            ids, mask = ids.gather(1, places), mask.gather(1, places)
        return model(input_ids=ids, attention_mask=self._mask(mask)).logits

    def _mask(self, mask: Tensor) -> Tensor | None:
        """Transformers checks a 2-D mask for padding, which forces a GPU synchronization."""
        if not self._model.takes_ready_masks:
            return mask
        return None if self._all_full else mask.bool()[:, None, None, :]

    def checkpoint_gradients(self, model: Any) -> None:
        if model.supports_gradient_checkpointing:
            enable = getattr(
                model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
            )  # its new name
            enable({"use_reentrant": False})
        else:
            super().checkpoint_gradients(model)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self._model.save(model, folder)

    def result_files(self) -> list[str]:
        return self._model.result_files()

    def describe_data(self) -> dict[str, str]:
        model, rows = self._model, dict(self._overview)
        lengths = lengths_of(self.train_set)
        if lengths is None:
            rows["length"] = f"the texts are packed into samples of {model.max_length} tokens"
        else:
            cut = int((lengths == model.max_length).sum())
            reach = f"{cut:,} training texts reach --max-length {model.max_length}; longer ones are truncated there"
            rows["length"] = reach if cut else f"up to {lengths.max()} tokens; none is truncated"
        if model.end_token:
            rows["end token"] = f"{model.end_token!r} within a text is read as a space"
        for number, index in enumerate(dict.fromkeys([0, len(self.train_set) - 1]), 1):
            sample = self.train_set.load_batch(BatchIndexes.of([index])).tensors
            text = model.tokenizer.decode(sample["input_ids"][0].tolist())
            text = text if len(text) < 2 * _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} … {text[-30:]}"
            label = f" is {self._classes[int(sample['labels'])]!r}" if "labels" in sample else ""
            rows[f"sample {number}"] = f"{text!r}{label}"
        if self._classes:
            rows["head"] = "the model's own, which has these classes" if model.keeps_head else "new, for these classes"
        return rows

    def describe(self) -> dict[str, Any]:
        classes = {"classes": list(self._classes)} if self._classes else {}
        reading = {"max_length": self._model.max_length, "text_column": self._column}
        reading |= {"padding_side": self._model.padding_side}
        return {"task": self.name, "model": self._model.name, **classes, **reading}


class TextClassification(_TextTask):
    name = "text-classification"

    def loss(self, outputs: Tensor, batch: Tensors) -> Tensor:
        return nn.functional.cross_entropy(outputs.float(), batch["labels"], reduction="none")

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {"accuracy": outputs.argmax(1) == batch["labels"]}

    def show_val_samples(self, indexes: list[int]) -> list[SamplePreview]:
        """The original texts, if they are early enough in the table, or else their decoded tokens."""
        assert self.selection
        places = [int(self.selection.val.rows[index]) for index in indexes]
        wanted, last = set(places), max((place for place in places if place < _MAX_ROWS_SEARCHED), default=-1)
        rows = (row for row in self._val_table.rows() if isinstance(row, Row)) if self._val_table else ()
        found = {place: row for place, row in enumerate(islice(rows, last + 1)) if place in wanted}
        return [
            SamplePreview(found[place].place, found[place].text) if place in found else self._from_tokens(index)
            for index, place in zip(indexes, places, strict=True)
        ]

    def _from_tokens(self, index: int) -> SamplePreview:
        tokens = self.val_set.load_batch(BatchIndexes.of([index])).tensors["input_ids"][0].tolist()
        return SamplePreview(f"#{index}", str(self._model.tokenizer.decode(tokens, skip_special_tokens=True)))


class CausalLanguageModeling(_TextTask):
    """A sample's weight is its number of predicted tokens, so the loss is a mean over tokens."""

    name = "causal-lm"
    goal = ("min", "loss")
    compile_loss = True

    def loss(self, outputs: Tensor, batch: Tensors) -> Tensor:
        # Shift the targets rather than the logits, which are far larger.
        losses = nn.functional.cross_entropy(
            outputs.flatten(0, 1).float(), _next_ids(batch).flatten(), reduction="none"
        )
        return _mean_over_tokens(losses.view(len(outputs), -1), batch)

    def metrics(self, outputs: Tensor, batch: Tensors) -> Tensors:
        return {"accuracy": _mean_over_tokens(outputs.argmax(2) == _next_ids(batch), batch)}


def _padded(batch: Tensors, length: int) -> Tensors:
    if not (lacking := max(1, length) - batch["input_ids"].shape[1]):
        return batch
    return batch | {name: nn.functional.pad(batch[name], (0, lacking)) for name in ("input_ids", "attention_mask")}


def _next_ids(batch: Tensors) -> Tensor:
    return batch["input_ids"].roll(-1, 1)


def _mean_over_tokens(values: Tensor, batch: Tensors) -> Tensor:
    has_next = batch["attention_mask"][:, 1:]
    return (values[:, :-1] * has_next).sum(1) / has_next.sum(1).clamp(min=1)
