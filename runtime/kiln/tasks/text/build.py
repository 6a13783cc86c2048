"""Builds the task for labeled text."""

from dataclasses import replace

from kiln.data.cache import cache_folder
from kiln.data.indexing import IndexedData
from kiln.data.splits import Split, require_trainable
from kiln.data.text.dataset import RowSource, TokenRows
from kiln.data.text.index import TextIndex, index_text
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.applicability import applicable_to
from kiln.tasks.objectives import OBJECTIVES
from kiln.tasks.objectives.base import for_training
from kiln.tasks.task import Defaults, Task
from kiln.tasks.text.classifier import TextClassifier
from kiln.tasks.text.task import TextTask
from kiln.tasks.text.text_model import TextModel

_MAX_UNKNOWN = 0.25
_SAMPLED_ROWS = 200
_LARGE_DATA = 10_000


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
