"""Builds the task for text."""

from dataclasses import replace
from typing import Any

from kiln.data.cache import cache_folder
from kiln.data.discovery import DataPaths
from kiln.data.indexing import IndexedData, begin_indexing, layout_of
from kiln.data.splits import Split, require_trainable
from kiln.data.text.dataset import PackedSource, RowSource
from kiln.data.text.index import TextIndex, index_text
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.settings.declaration import CAUSAL_LM
from kiln.tasks.objectives import OBJECTIVES
from kiln.tasks.objectives.base import for_training
from kiln.tasks.task import Defaults, Task
from kiln.tasks.text.language_model import LanguageModel
from kiln.tasks.text.task import TextTask

_MAX_UNKNOWN = 0.25
_SAMPLED_ROWS = 200
_LARGE_DATA = 10_000


def text_task(settings: Settings, found: DataPaths, resumed: dict[str, Any] | None = None) -> tuple[Task, Settings]:
    data: IndexedData[TextIndex] = begin_indexing(found, settings, resumed)
    data.open_tables(layout_of(settings, resumed))
    model = tokenize(data, settings)
    settings = applicable_to(found.kind, replace(settings, objective=data.objective, max_length=model.max_length))
    require_trainable(splits := data.splits(settings), settings.max_skipped)
    sources = {name: text_source(data.index_of(name), part, model, settings) for name, part in splits.parts().items()}
    if not (samples := len(sources["train"])):
        raise InputError(f"--data {found.train} has too little text to train on.", "add more text.")
    _require_known_words(sources["train"], model)
    objective = for_training(OBJECTIVES[splits.objective], splits.classes, splits.train.labels, settings)
    task = TextTask(model, objective, dict(sources), data.tables)
    task.use_data(data, splits, settings)
    lr = 3e-4 if settings.lora or not settings.pretrained else model.usual_lr
    # A small dataset needs small batches to get enough steps.
    batch_size = 8 if splits.objective == CAUSAL_LM else 16 if samples < _LARGE_DATA else 32
    task.defaults = Defaults(epochs=3, batch_size=batch_size, lr=lr, max_grad_norm=1.0)
    return task, settings


def tokenize(data: IndexedData[TextIndex], settings: Settings) -> LanguageModel:
    """Indexes the open tables with the model's tokenizer."""
    model = LanguageModel(settings, pairs=bool(data.tables["train"].layout.pairs))
    encoder = model.encoder()
    data.index_tables(lambda table: index_text(table, encoder, cache_folder(settings.cache)))
    return model


def text_source(index: TextIndex, part: Split, model: LanguageModel, settings: Settings) -> PackedSource | RowSource:
    if settings.packing and settings.objective == CAUSAL_LM:
        return PackedSource(index, part, model.max_length)
    return RowSource(index, part, model.max_length, token_types=model.has_token_types)


def _require_known_words(source: PackedSource | RowSource, model: LanguageModel) -> None:
    unknown = model.tokenizer.unk_token_id
    if unknown is None or unknown == model.tokenizer.eos_token_id:  # byte-level tokenizers know all text
        return
    if (fraction := source.token_fraction(unknown, rows=_SAMPLED_ROWS)) > _MAX_UNKNOWN:
        raise InputError(
            f"{fraction:.0%} of this text's tokens are unknown to {model.name}: it is a model for another language.",
            "use a model for the text's language, or --model google-bert/bert-base-multilingual-cased.",
        )
