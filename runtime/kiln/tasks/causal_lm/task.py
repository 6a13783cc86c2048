"""The task for a causal language model, and its datasets."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kiln.data.files import cache_folder
from kiln.data.indexing import JOINED, IndexedData
from kiln.data.sampler import BatchIndexes, lengths_of
from kiln.data.sequences import IGNORED, JoinedDocuments, RowSequences, SequenceSource
from kiln.data.splits import DataSplits, Split, require_trainable
from kiln.data.tables import Row, Table
from kiln.data.tables.conversation import Malformed
from kiln.data.tokens import ChatIndex, index_conversations, index_text, key_of_row, length_for
from kiln.errors import Finding, InputError
from kiln.plan import Measurements, make_plan
from kiln.plan.inputs import PackingFacts
from kiln.settings import Settings
from kiln.settings.specs import CAUSAL_LM, Target, target_of
from kiln.system.machine import Machine
from kiln.tasks.causal_lm.attention import ordinary_attention
from kiln.tasks.causal_lm.forward import next_token_scores
from kiln.tasks.causal_lm.memory_estimate import Room, peak_bytes, require_room
from kiln.tasks.causal_lm.model import CausalModel, Placement
from kiln.tasks.models.text_model import quiet, shortened
from kiln.tasks.objectives import OBJECTIVES, Objective, for_training
from kiln.tasks.task import Defaults, Task, Tensors
from kiln.tasks.text import TransformersTask, require_known_words

OPEN, CLOSE = "⟦", "⟧"

_SPLITS = {"train": ("training", "train on"), "val": ("validation", "score"), "test": ("test", "score")}

SEPARATE = "attention within each document"
"""A key of the run's identity."""
_ANSWERS_AT_ONCE, _ANSWER_TOKENS, _ANSWER_SECONDS, _LONGEST_PROMPT = 8, 48, 10, 512
_MAX_ROWS_SEARCHED = 5_000
_SHOWN_CHARACTERS = 120
_COMPARED_START, _COMPARED_TOKENS = 4, 32

_LARGE_DATA = 10_000
_LORA_LR = {Target.ANSWERS: 2e-4, Target.PREFERENCE: 2e-5}


def length_facts(indexes: list[ChatIndex], max_length: int) -> dict[str, Any]:
    lengths = np.concatenate([index.lengths.max(1) for index in indexes])
    unanswered = np.concatenate([index.prompt_lengths >= max_length for index in indexes])
    return {
        "max_length": max_length,
        "median": int(np.median(lengths)),
        "p99": int(np.quantile(lengths, 0.99)),
        "longest": int(lengths.max()),
        "tokens": sum(int(index.offsets[-1]) for index in indexes),
        "trained_tokens": sum(int(index.trained.sum(dtype=np.int64)) for index in indexes),
        "truncated": int(((lengths > max_length) & ~unanswered).sum()),
        "without_answer": int(unanswered.sum()),
    }


def length_rows(facts: dict[str, Any]) -> dict[str, str]:
    share = facts["trained_tokens"] / facts["tokens"]
    lost = f"{facts['truncated']:,} samples are truncated, and {facts['without_answer']:,} are left out with no answer"
    lost = lost if facts["longest"] > facts["max_length"] else "every sample fits"
    return {
        "tokens": f"{facts['tokens']:,}, of which {share:.0%} are trained on",
        "length": f"median {facts['median']:,}, 99th percentile {facts['p99']:,}, longest {facts['longest']:,}",
        "max length": f"{facts['max_length']:,}: {lost}",
    }


def marked_sample(source: SequenceSource, tokenizer: Any, index: int, *, shortened_to: int | None = None) -> str:
    """Its text, with the trained tokens in brackets. `shortened_to` bounds the characters of each part."""
    fields = source.load_batch(BatchIndexes.of([index])).tensors
    sequence = (fields["position_ids"][0] == 0).cumsum(0).tolist()
    tokens = zip(fields["input_ids"][0].tolist(), (fields["labels"][0] != IGNORED).tolist(), sequence, strict=True)
    parts, headings = [], {1: "chosen:\n", 2: "\n\nrejected:\n"} if source.packing.pairs else {}
    for (is_trained, number), run in groupby(tokens, lambda token: token[1:]):
        parts.append(headings.pop(number, ""))
        text = tokenizer.decode([token for token, *_ in run])
        if shortened_to and len(text) > shortened_to:
            text = f"{text[: shortened_to // 2]} … {text[-shortened_to // 2 :]}"
        parts.append(f"{OPEN}{text}{CLOSE}" if is_trained else text)
    return "".join(parts)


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
    if settings.packing and target_of(settings.objective) == Target.TEXT:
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


class LanguageModelTask(TransformersTask):
    _model: CausalModel
    saves_from_device = True
    evaluates_in_bf16 = True
    peak_for_tokens: Callable[..., int] | None = None
    """A GPU's peak bytes for a micro-batch of so many tokens, with or without `checkpointing`."""

    def __init__(
        self,
        model: CausalModel,
        objective: Objective,
        sources: Mapping[str, SequenceSource],
        tables: dict[str, Table],
        settings: Settings,
    ) -> None:
        """`sources` and `tables` are by split."""
        self.use_objective(objective)
        self._model, self._tables, self._settings = model, tables, settings
        self.train_set, self.val_set, self.test_set = map(sources.get, ("train", "val", "test"))
        self.rebuilds_frozen, self.warms_up_once = model.pretrained, not model.why_not_packed
        self.length_rows: dict[str, str] = {}

    def build_model(self) -> nn.Module:
        sources = [each for each in (self.train_set, self.val_set, self.test_set) if each is not None]
        longest, lengths = max(source.packing.longest_sequence for source in sources), lengths_of(self.train_set)
        sample = self.train_set.load_batch(BatchIndexes.of([0 if lengths is None else int(lengths.argmax())]))
        tokens = sample.tensors["input_ids"][0, :longest]
        model = self._model.build(packs=self.train_set.packing.packs, longest=longest, sample=tokens)
        if self._model.why_not_packed:
            self.warms_up_once = False
            for source in sources:
                source.packing = replace(source.packing, packs=False)
        return model

    def packing_facts(self) -> PackingFacts:
        packing, model, lengths = self.train_set.packing, self._model, lengths_of(self.train_set)
        return PackingFacts(
            is_packed=packing.packs,
            obstacle=model.why_not_packed,
            joins_documents=isinstance(self.train_set, JoinedDocuments),
            has_varlen=model.has_varlen,
            has_full_logits=not model.is_chunked,
            longest_sample=packing.longest_sample,
            mean_sample=packing.longest_sample if lengths is None else float(lengths.mean()),
        )

    def estimate_peak_memory(self, samples: int, *, checkpointing: bool) -> int | None:
        if not self.peak_for_tokens:
            return None
        return self.peak_for_tokens(samples * self.train_set.packing.longest_sample, checkpointing=checkpointing)

    def prepare(self, batch: Tensors) -> Tensors:
        if "attention_mask" not in batch:
            return batch
        # Some models find a text's positions by the padding token.
        padding = batch["attention_mask"] == 0
        return batch | {"input_ids": batch["input_ids"].masked_fill(padding, self._model.tokenizer.pad_token_id)}

    def forward(self, model: nn.Module, batch: Tensors) -> Tensors:
        return model(scored=batch)

    def loss(self, outputs: Any, batch: Tensors) -> Tensor:
        loss = super().loss(outputs, batch)
        if (router_loss := outputs.get("router_loss")) is None:
            return loss
        # Its gradient alone, so that the loss compares with val_loss.
        return loss + (router_loss - router_loss.detach())

    def sample_answers(self, model: Any) -> dict[str, str]:
        prompts, answers = list(self._prompts.values()), list[str]()
        for first in range(0, len(prompts), _ANSWERS_AT_ONCE):
            answers += self._answers(model, prompts[first : first + _ANSWERS_AT_ONCE])
        return dict(zip(self._prompts, answers, strict=True))

    def _answers(self, model: Any, prompts: list[list[int]]) -> list[str]:
        import transformers

        tokenizer, stops, width = self._model.tokenizer, self._model.stop_ids, max(map(len, prompts))
        ids = torch.tensor([[tokenizer.pad_token_id] * (width - len(row)) + row for row in prompts])
        mask = torch.arange(width) >= torch.tensor([width - len(row) for row in prompts])[:, None]
        greedy = transformers.GenerationConfig(
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
            max_new_tokens=_ANSWER_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
            # With FSDP, every rank must make as many steps as the others.
            eos_token_id=[-1] if self._settings.fsdp else stops,
            max_time=None if self._settings.fsdp or self._settings.deterministic else _ANSWER_SECONDS,
        )
        with quiet(), ordinary_attention(model):
            inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
            rows = model.generate(**inputs, generation_config=greedy, synced_gpus=False)[:, width:].tolist()
        ends = [next((at for at, token in enumerate(row) if token in stops), None) for row in rows]
        return [
            tokenizer.decode(row[:end], skip_special_tokens=True).strip() + (" …" if end is None else "")
            for row, end in zip(rows, ends, strict=True)
        ]

    def outputs_to_compare(self, model: Any, batch: Tensors) -> Tensor:
        """On each sample's first tokens, followed by those around its first trained one."""
        ids, is_trained = batch["input_ids"], batch["labels"] != IGNORED
        starts = (is_trained.int().argmax(1, keepdim=True) - _COMPARED_TOKENS // 2).clamp(min=0)
        columns = torch.arange(min(_COMPARED_TOKENS, self.train_set.packing.longest_sequence), device=ids.device)
        places = columns + starts * (columns >= _COMPARED_START)
        is_real = places < batch["attention_mask"].sum(1, keepdim=True)
        return next_token_scores(model, ids.gather(1, places * is_real))[is_real]

    def result_files(self) -> list[str]:
        return self._model.result_files()

    def describe_data(self) -> dict[str, str]:
        model, rows = self._model, dict(self.overview)
        if not model.chat:
            return rows | self._plain_text_rows()
        rows |= model.chat.describe() | self.length_rows
        if model.trained_tokens:
            names = ", ".join(repr(model.tokenizer.decode([token])) for token in model.trained_tokens)
            rows["end of turn"] = f"{names}, which is new to the base model, so its embeddings are trained too"
        if target_of(self.objective.name) == Target.PREFERENCE:
            rows["reference model"] = "the model as it is before training; DPO always trains an adapter"
        sample = marked_sample(self.train_set, model.tokenizer, 0, shortened_to=_SHOWN_CHARACTERS)
        return rows | {f"sample, {OPEN}trained{CLOSE}": repr(shortened(sample, 4 * _SHOWN_CHARACTERS))}

    def describe(self) -> dict[str, Any]:
        model = self._model
        described = {"task": self.objective.name, "model": model.name, "max_length": model.max_length}
        described |= {"text_column": self._tables["train"].layout.usual_text, "padding_side": "right"}
        return described | ({} if self._settings.merge else {"merged": False})

    def identity(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"chat template's code": self._model.chat.identity} if self._model.chat else {}
        facts |= {JOINED: True} if self._tables["train"].layout.chat == CAUSAL_LM else {}
        is_separate = isinstance(self.train_set, JoinedDocuments) and self.train_set.packing.packs
        return super().identity() | self._model.identity() | facts | ({SEPARATE: True} if is_separate else {})

    def _plain_text_rows(self) -> dict[str, str]:
        length, lengths = self._model.max_length, lengths_of(self.train_set)
        if lengths is None:
            rows = {"length": f"the texts are packed into samples of {length} tokens"}
        else:
            cut = int((lengths == length).sum())
            reach = f"{cut:,} training texts reach --max-length {length}; longer ones are truncated there"
            rows = {"length": reach if cut else f"up to {lengths.max()} tokens; none is truncated"}
        for number, index in enumerate(dict.fromkeys([0, len(self.train_set) - 1]), 1):
            ids = self.train_set.load_batch(BatchIndexes.of([index])).tensors["input_ids"][0].tolist()
            rows[f"sample {number}"] = repr(shortened(self._model.tokenizer.decode(ids)))
        return rows

    @cached_property
    def _prompts(self) -> dict[str, list[int]]:
        """Of the first validation samples that are short enough, by their last question."""
        if not (chat := self._model.chat) or not self.selection:
            return {}
        held_out, prompts = set(self.selection.val.keys.tolist()), dict[str, list[int]]()
        room = min(_LONGEST_PROMPT, (self._model.limit or 2**31) - _ANSWER_TOKENS)
        for row in islice(self._tables.get("val", self._tables["train"]).rows(), _MAX_ROWS_SEARCHED):
            if isinstance(row, Row) and (whole := row.conversation) and key_of_row(row) in held_out:
                asked = whole.prompt()
                try:
                    ids = chat.prompt_ids(asked)
                except Malformed:
                    continue
                prompts |= {asked.question(): ids} if len(ids) <= room else {}
                if len(prompts) >= self._settings.sample_answers:
                    break
        return prompts


def language_model_task(settings: Settings, data: IndexedData[Any], machine: Machine | None) -> tuple[Task, Settings]:
    """`data` has its tables open. With a `machine`, the model loads straight to its device, if it fits there."""
    on_cpu = Placement(precision=settings.precision or "fp32")
    model = tokenize(data, settings, placement_on(machine, settings) if machine else on_cpu)
    settings, model.checks_base = replace(model.settings, max_length=model.max_length), data.spec.checks_base_model
    require_trainable(splits := data.splits(settings), settings.max_skipped)
    splits = with_answers(data, splits, model.max_length)
    sources = {
        name: sequences(data.index_of(name), part, model, settings, separate=data.spec.separates_documents)
        for name, part in splits.parts().items()
    }
    if not (samples := len(sources["train"])):
        raise InputError(f"--data {data.found.train} has too little text to train on.", "add more text.")
    require_known_words(sources["train"], model)
    objective = for_training(OBJECTIVES[splits.objective], (), splits.train.labels, settings)
    task = LanguageModelTask(model, objective, sources, data.tables, settings)
    if machine:
        room = _room_on(machine, settings)
        size = require_room(model, settings, room, sources["train"].packing.longest_sample)
        task.peak_for_tokens = partial(peak_bytes, size, settings, room) if size and room.is_gpu else None
    task.use_data(data, splits, settings)
    if model.chat:
        task.length_rows = length_rows(length_facts(list(data.indexes.values()), model.max_length))
    lr = _LORA_LR[splits.target] if settings.lora and splits.target in _LORA_LR else model.usual_lr
    batch_size = 32 if model.chat and samples >= _LARGE_DATA else 8
    task.defaults = Defaults(epochs=3, batch_size=batch_size, lr=lr, max_grad_norm=1.0)
    return task, settings


def placement_on(machine: Machine, settings: Settings) -> Placement:
    plan = make_plan(machine, settings, Measurements())
    return Placement(plan.device.value, plan.precision.value, is_sharded=settings.fsdp and machine.ranks > 1)


def _room_on(machine: Machine, settings: Settings) -> Room:
    placement = placement_on(machine, settings)
    gpu = machine.gpus[machine.index_of(placement.device)] if placement.device != "cpu" else None
    return Room(gpu.total_bytes if gpu else machine.memory_bytes, machine.ranks, bool(gpu), placement.precision)
