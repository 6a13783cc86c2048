"""Tokenizes a language model's data, and makes its datasets."""

from dataclasses import replace
from typing import Any

import numpy as np

from kiln.data.cache import cache_folder
from kiln.data.indexing import IndexedData
from kiln.data.splits import DataSplits, Split
from kiln.data.text.conversations import ChatIndex, index_conversations, length_for
from kiln.data.text.index import index_text
from kiln.data.text.sequences import JoinedDocuments, RowSequences, SequenceSource
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.settings.objectives import CAUSAL_LM
from kiln.system.checks.finding import Finding
from kiln.tasks.causal_lm.model import CausalModel, Placement
from kiln.tasks.causal_lm.overview import length_facts, length_rows, marked_sample

_SPLITS = {"train": ("training", "train on"), "val": ("validation", "score"), "test": ("test", "score")}


def tokenize(data: IndexedData[Any], settings: Settings, placement: Placement) -> CausalModel:
    """Indexes the open tables with the model's tokenizer. It downloads no weights."""
    model, cache = CausalModel(settings, placement), cache_folder(settings.cache)
    if not model.chat:
        documents = model.encoder()
        data.index_tables(lambda table: index_text(table, documents, cache))
        return model
    model.chat.checks_rendering = data.spec.checks_rendering
    conversations = model.chat_encoder()
    conversations = replace(conversations, identity=f"{conversations.identity} {data.spec.checks_rendering}")
    data.index_tables(lambda table: index_conversations(table, conversations, cache))
    if lost := sum(int(index.loses_reasoning.sum()) for index in data.indexes.values()):
        total = sum(len(index.samples) for index in data.indexes.values())
        cause = f"the chat template leaves out the reasoning of {lost:,} of {total:,} conversations."
        fix = "this run goes on as it began. A new run trains on the reasoning too."
        data.findings.append(Finding("template", "warning", cause, fix))
    lengths = [index.lengths.max(1) for name, index in data.indexes.items() if name != "test"]
    model.max_length = settings.max_length or data.spec.max_length or length_for(np.concatenate(lengths), model.limit)
    data.spec = replace(data.spec, max_length=model.max_length)
    return model


def sequences(index: Any, part: Split, model: CausalModel, settings: Settings, *, separate: bool) -> SequenceSource:
    can_pack = settings.packing and not model.why_not_packed
    if settings.packing and settings.objective == CAUSAL_LM:
        return JoinedDocuments(index, part, model.max_length, separate=can_pack and separate)
    return RowSequences(index, part, model.max_length, packs=can_pack)


def with_answers(data: IndexedData[Any], splits: DataSplits, max_length: int) -> DataSplits:
    if not isinstance(data.indexes["train"], ChatIndex):
        return splits
    parts = {name: data.index_of(name).with_answers(part, max_length) for name, part in splits.parts().items()}
    if not len(parts["train"]):
        raise no_answers(data.indexes["train"], max_length)
    findings = list(splits.findings)
    for name, whole in splits.parts().items():
        if lost := len(whole) - len(parts[name]):
            kind, use = _SPLITS[name]
            cause = f"{lost:,} of {len(whole):,} {kind} samples are left out, "
            cause += f"as --max-length {max_length} leaves no answer."
            findings.append(Finding("length", "warning", cause, f"raise --max-length to {use} them."))
    return replace(splits, **parts, findings=findings)


def no_answers(index: ChatIndex, max_length: int) -> InputError:
    cause = f"--max-length {max_length} leaves no answer in any sample: before it come at least "
    return InputError(f"{cause}{index.prompt_lengths.min():,} tokens.", "raise --max-length, or drop it.")


def inspect_tokens(data: IndexedData[Any], settings: Settings) -> dict[str, Any]:
    """Indexes the open tables, for `kiln data --model`."""
    model = tokenize(data, settings, Placement())
    splits = data.splits(settings)
    assert model.chat
    facts = length_facts(list(data.indexes.values()), model.max_length)
    part = data.indexes["train"].with_answers(splits.train, model.max_length)
    source = sequences(data.indexes["train"], part, model, settings, separate=True)
    return {
        "model": model.name,
        "lengths": facts,
        "overview": model.chat.describe() | length_rows(facts),
        "sample": marked_sample(source, model.tokenizer, 0) if len(source) else None,
    }
