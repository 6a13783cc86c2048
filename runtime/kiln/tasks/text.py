"""The task for labeled texts and pairs of texts, with a Transformers classifier."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.batch import BatchSource
from kiln.data.files import cache_folder
from kiln.data.indexing import PAIRS, IndexedData
from kiln.data.sampler import BatchIndexes, lengths_of
from kiln.data.sequences import RowSource, TokenRows
from kiln.data.splits import Split, require_trainable
from kiln.data.tables import Row, Table
from kiln.data.tokens import Encoder, TextIndex, index_text
from kiln.errors import InputError
from kiln.hub import CONFIG, GENERATION_CONFIG
from kiln.run_files import MODEL, WEIGHTS, read_json
from kiln.settings import Settings
from kiln.settings.resolve import applicable_to
from kiln.tasks.models.layers import (
    are_same_classes,
    compute_first_token_only,
    head_modules,
    is_well_known,
    padding_side,
    reset_output_layer,
    skip_mask_building,
    takes_ready_masks,
)
from kiln.tasks.models.text_model import TextModel, enable_checkpointing, quiet, shortened, takes_token_types
from kiln.tasks.objectives import OBJECTIVES, Objective, ObjectiveTask, for_training
from kiln.tasks.task import Defaults, SamplePreview, Task, Tensors

_CHARACTERS_PER_TOKEN = 64
"""A generous bound on characters per token. Text beyond it would be truncated anyway, so is not tokenized."""
_NEW_IN_BODY = r"pooler|^perceiver\.decoder\."
_PROBE, _PROBE_TOKENS = "a few words to try the model with", 12

_MAX_ROWS_SEARCHED = 200_000
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")

_MAX_UNKNOWN = 0.25
_SAMPLED_ROWS = 200
_LARGE_DATA = 10_000
_EVAL_TOKENS = 32 * 512


class TextClassifier(TextModel):
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, settings: Settings, *, pairs: bool = False) -> None:
        super().__init__(settings)
        self.takes_ready_masks, self.padding_side, self.keeps_head = False, "right", False
        # Encoder-decoder classifiers read the EOS token, and require the same number of them in every text.
        self.end_token = self.tokenizer.eos_token if self.config.is_encoder_decoder else None
        self.has_token_types = pairs and takes_token_types(self.config, self.tokenizer)
        self._published_classes = [name for _, name in sorted(self.config.id2label.items())]
        if self._adapter:  # its head replaces the base model's
            self._published_classes = read_json(self._tokenizer_folder / MODEL).get("classes", [])

    def encoder(self) -> Encoder:
        identity = f"{self._tokenizer_identity()} {self.max_length} at most {self.end_token}"
        return Encoder(f"{identity} with types" if self.has_token_types else identity, self._encode)

    def build(self, objective: Objective) -> nn.Module:
        import transformers

        kind: Any = transformers.AutoModelForSequenceClassification
        config, classes = self.config, objective.classes
        config.id2label, config.label2id = dict(enumerate(classes)), {name: n for n, name in enumerate(classes)}
        config.problem_type = objective.problem_type
        with self._loading():
            model = self._pretrained(kind, classes) if self.pretrained else kind.from_config(config).float()
            model.config.pad_token_id = self.tokenizer.pad_token_id
        with quiet():
            self._probe(model)
            self.takes_ready_masks = takes_ready_masks(model)
            if self.settings.first_token_only:
                compute_first_token_only(model)
        model = self._with_adapters(model, causal=False)
        if self._adapter:
            self.keeps_head = are_same_classes(self._published_classes, classes)
            if not self.keeps_head:
                reset_output_layer(model.get_base_model())
        for weight in model.parameters():
            if weight.requires_grad:  # an optimizer's small updates would vanish in half precision
                weight.data = weight.data.float()
        return model.train()

    def _config_changes(self) -> dict[str, Any]:
        labels = {name: getattr(self.config, name) for name in ("id2label", "label2id", "problem_type")}
        return super()._config_changes() | labels

    def _save_tokenizer(self, folder: Path) -> None:
        tokenizer = self._tokenizer_to_save
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = self.padding_side
        super()._save_tokenizer(folder)

    def result_files(self) -> list[str]:
        files = [CONFIG, WEIGHTS, *self._files_beside_weights()]
        return [*files, GENERATION_CONFIG] if self.config.is_encoder_decoder else files

    def _pretrained(self, kind: Any, classes: Sequence[str]) -> Any:
        model = self._from_pretrained(kind, dtype=torch.float32 if self.settings.fsdp else self._frozen_dtype())
        if not any(name.partition(".")[0] in head_modules(model) for name in self._new_weights):
            self.keeps_head = are_same_classes(self._published_classes, classes)
            if not self.keeps_head:
                reset_output_layer(model)
        return model

    def _may_be_new(self, model: Any, name: str) -> bool:
        """The head and the pooler may."""
        return not name.startswith(f"{model.base_model_prefix}.") or bool(re.search(_NEW_IN_BODY, name))

    def _probe(self, model: Any) -> None:
        if not is_well_known(model):  # for a large model it would take seconds
            length = max(3, min(_PROBE_TOKENS, self.max_length) - 3)
            tokens = self._ids([_PROBE], truncation=True, max_length=length)[0]
            self.padding_side = padding_side(model, tokens, self.tokenizer.pad_token_id)

    def _encode(self, rows: list[Row]) -> list[list[int]]:
        def cleaned(text: str | None) -> str:
            text = (text or "")[: self.max_length * _CHARACTERS_PER_TOKEN]
            return text.replace(self.end_token, " ") if self.end_token else text

        pairs: dict[str, Any] = {} if rows[0].pair is None else {"text_pair": [cleaned(row.pair) for row in rows]}
        options: dict[str, Any] = {"truncation": True, "max_length": self.max_length, "types": self.has_token_types}
        return self._ids([cleaned(row.text) for row in rows], **options, **pairs)

    def _require_fitting_kind(self) -> None:
        import transformers

        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            fix = "use one such as distilbert/distilbert-base-uncased."
            raise InputError(f"{self.name} cannot classify text.", fix)


class TransformersTask(ObjectiveTask):
    """Leaves saving and loading to its TextModel."""

    _model: TextModel
    capturable = True

    def checkpoint_gradients(self, model: Any) -> None:
        enable_checkpointing(model)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self._model.save(model, folder)

    def try_saving(self, model: nn.Module, folder: Path) -> None:
        self._model.try_saving(model, folder)

    def save_in_fp32(self, folder: Path) -> bool:
        return self._model.save_in_fp32(folder)

    def load_model(self, folder: Path) -> nn.Module:
        return self._model.load_saved(folder)


class TextTask(TransformersTask):
    _model: TextClassifier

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

    def eval_batch_size(self, *, on_gpu: bool) -> int:
        if not on_gpu:
            return super().eval_batch_size(on_gpu=False)
        # A GPU is done with a few short texts before the host has launched their kernels.
        longest = int(self.val_set.lengths.max(initial=1))
        return min(max(_EVAL_TOKENS // longest, 32), 256)

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self.objective.finish(model)
        super().save_model(model, folder)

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


def text_task(settings: Settings, data: IndexedData[TextIndex]) -> tuple[Task, Settings]:
    """`data` has its tables open."""
    model = tokenize(data, settings)
    settings, model.checks_base = model.settings, data.spec.checks_base_model
    settings = applicable_to("text", replace(settings, objective=data.objective, max_length=model.max_length))
    require_trainable(splits := data.splits(settings), settings.max_skipped)
    sources = {name: text_source(data.index_of(name), part, model) for name, part in splits.parts().items()}
    if not (samples := len(sources["train"])):
        raise InputError(f"--data {data.found.train} has too little text to train on.", "add more text.")
    require_known_words(sources["train"], model)
    objective = for_training(OBJECTIVES[splits.objective], splits.classes, splits.train.labels, settings)
    task = TextTask(model, objective, dict(sources), data.tables)
    task.use_data(data, splits, settings)
    # A small dataset needs small batches to get enough steps.
    batch_size = 16 if samples < _LARGE_DATA else 32
    task.defaults = Defaults(epochs=3, batch_size=batch_size, lr=model.usual_lr, max_grad_norm=1.0)
    return task, settings


def tokenize(data: IndexedData[TextIndex], settings: Settings) -> TextClassifier:
    """Indexes the open tables with the model's tokenizer."""
    model = TextClassifier(settings, pairs=bool(data.tables["train"].layout.pairs))
    encoder = model.encoder()
    data.index_tables(lambda table: index_text(table, encoder, cache_folder(settings.cache)))
    return model


def text_source(index: TextIndex, part: Split, model: TextClassifier) -> RowSource:
    return RowSource(index, part, model.max_length, token_types=model.has_token_types)


def require_known_words(source: TokenRows, model: TextModel) -> None:
    unknown = model.tokenizer.unk_token_id
    if unknown is None or unknown == model.tokenizer.eos_token_id:  # byte-level tokenizers know all text
        return
    if (fraction := source.token_fraction(unknown, rows=_SAMPLED_ROWS)) > _MAX_UNKNOWN:
        raise InputError(
            f"{fraction:.0%} of this text's tokens are unknown to {model.name}: it is a model for another language.",
            "use a model for the text's language, or --model google-bert/bert-base-multilingual-cased.",
        )
