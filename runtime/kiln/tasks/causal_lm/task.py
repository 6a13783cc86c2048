"""The task for a causal language model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.indexing import JOINED
from kiln.data.loading.sampler import BatchIndexes
from kiln.data.loading.source import lengths_of
from kiln.data.tables import Row, Table
from kiln.data.tables.chat.conversation import Malformed
from kiln.data.text.index import key_of_row
from kiln.data.text.packing import IGNORED
from kiln.data.text.sequences import JoinedDocuments, SequenceSource
from kiln.plan.measurements import PackingFacts
from kiln.settings import Settings
from kiln.settings.objectives import CAUSAL_LM, DPO
from kiln.tasks.causal_lm.attention import ordinary_attention
from kiln.tasks.causal_lm.forward import next_token_scores
from kiln.tasks.causal_lm.model import CausalModel
from kiln.tasks.causal_lm.overview import CLOSE, OPEN, marked_sample
from kiln.tasks.objectives import Objective, ObjectiveTask
from kiln.tasks.task import Tensors
from kiln.tasks.text.text_model import enable_checkpointing, quiet, shortened

SEPARATE = "attention within each document"
"""A key of the run's identity."""
_ANSWERS_AT_ONCE, _ANSWER_TOKENS, _ANSWER_SECONDS, _LONGEST_PROMPT = 8, 48, 10, 512
_MAX_ROWS_SEARCHED = 5_000
_SHOWN_CHARACTERS = 120
_COMPARED_START, _COMPARED_TOKENS = 4, 32


class LanguageModelTask(ObjectiveTask):
    capturable = True
    saves_from_device = True
    estimate_peak: Callable[..., int] | None = None
    """A GPU's peak for a micro-batch of so many tokens, with or without `checkpointing`."""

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
        return loss + (
            router_loss - router_loss.detach()
        )  # its gradient alone, so that the loss compares with val_loss

    def checkpoint_gradients(self, model: Any) -> None:
        enable_checkpointing(model)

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
            tokenizer.decode(row[:end], skip_special_tokens=True).strip() + " …" * (end is None)
            for row, end in zip(rows, ends, strict=True)
        ]

    def save_model(self, model: nn.Module, folder: Path) -> None:
        self._model.save(model, folder)

    def try_saving(self, model: nn.Module, folder: Path) -> None:
        self._model.try_saving(model, folder)

    def save_in_fp32(self, folder: Path) -> bool:
        return self._model.save_in_fp32(folder)

    def load_model(self, folder: Path) -> nn.Module:
        return self._model.load_saved(folder)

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
        if self.objective.name == DPO:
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
