"""Builds the text classification or causal language modeling task."""

from dataclasses import replace

from kiln.data.cache import cache_folder
from kiln.data.discovery import DataPaths
from kiln.data.overview import files_of, overview_of, reading_of, some, unused_files
from kiln.data.splits import DataSplits, make_splits, require_trainable
from kiln.data.tables import Table
from kiln.data.text.dataset import PackedSource, RowSource
from kiln.data.text.index import TextIndex, index_text, layout_of, open_tables
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.task import Defaults, Task
from kiln.tasks.text.language_model import LanguageModel
from kiln.tasks.text.tasks import CausalLanguageModeling, TextClassification

_MAX_UNKNOWN = 0.25
_SAMPLED_ROWS = 200
_LARGE_DATA = 10_000


def text_task(settings: Settings, found: DataPaths) -> tuple[Task, Settings]:
    layout = layout_of(settings)
    train_table, val_table, findings = open_tables(found, layout)  # before any download
    model = LanguageModel(settings)
    encoder = model.encoder()
    tables = [table for table in (train_table, val_table) if table]
    indexes = [index_text(table, encoder, cache_folder(settings.cache)) for table in tables]
    val = indexes[1].samples if val_table else None
    splits = make_splits(indexes[0].samples, val, seed=settings.seed, any_order=layout.labelled, findings=findings)
    require_trainable(splits, settings.max_skipped)

    kind = PackedSource if settings.packing and not layout.labelled else RowSource
    train_set, val_set = (
        kind(indexes[0], splits.train, model.max_length),
        kind(indexes[-1], splits.val, model.max_length),
    )
    if not len(train_set):
        raise InputError(f"--data {found.train} has too little text to train on.", "add more text.")
    _require_known_words(train_set, model)
    lr = 3e-4 if settings.lora or not settings.pretrained else model.usual_lr
    # A small dataset needs small batches to get enough steps.
    batch_size = 8 if not layout.labelled else 16 if len(train_set) < _LARGE_DATA else 32
    defaults = Defaults(epochs=3, batch_size=batch_size, lr=lr, max_grad_norm=1.0)
    task = TextClassification if layout.labelled else CausalLanguageModeling
    filled = replace(settings, max_length=model.max_length)
    column, table = train_table.layout.usual_text, val_table or train_table
    overview = _overview(settings, found, splits, tables, indexes)
    made = task(
        model,
        splits,
        train=train_set,
        val=val_set,
        defaults=defaults,
        column=column,
        val_table=table,
        overview=overview,
    )
    return made, filled


def _overview(
    settings: Settings, found: DataPaths, splits: DataSplits, tables: list[Table], indexes: list[TextIndex]
) -> dict[str, str]:
    reading = reading_of([index.samples for index in indexes], has_encoding=bool(settings.encoding))
    if unused := unused_files(found, (path for table in tables for path in table.unused), has_val=len(tables) > 1):
        reading["unused files"] = some(unused)
    places = [files_of(place, table) for place, table in zip((found.train, found.val), tables, strict=False) if place]
    return overview_of(splits, places, reading)


def _require_known_words(source: PackedSource | RowSource, model: LanguageModel) -> None:
    unknown = model.tokenizer.unk_token_id
    if unknown is None or unknown == model.tokenizer.eos_token_id:  # byte-level tokenizers know all text
        return
    if (fraction := source.token_fraction(unknown, rows=_SAMPLED_ROWS)) > _MAX_UNKNOWN:
        raise InputError(
            f"{fraction:.0%} of this text's tokens are unknown to {model.name}: it is a model for another language.",
            "use a model for the text's language, or --model google-bert/bert-base-multilingual-cased.",
        )
