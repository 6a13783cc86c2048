"""A Transformers model with a head for labels: loading, encoding and saving."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln.data.tables import Row
from kiln.data.text.index import Encoder
from kiln.errors import InputError
from kiln.run_files import MODEL, WEIGHTS, read_json
from kiln.settings import Settings
from kiln.tasks.models import head, probing
from kiln.tasks.models.token_types import takes_token_types
from kiln.tasks.models.transformers_files import CONFIG, GENERATION_CONFIG
from kiln.tasks.objectives import Objective
from kiln.tasks.text.attention import is_well_known, takes_ready_masks
from kiln.tasks.text.first_token import compute_first_token_only
from kiln.tasks.text.text_model import TextModel, quiet

_CHARACTERS_PER_TOKEN = 64
"""A generous bound on characters per token. Text beyond it would be truncated anyway, so is not tokenized."""
_NEW_IN_BODY = r"pooler|^perceiver\.decoder\."
_PROBE, _PROBE_TOKENS = "a few words to try the model with", 12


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
        return Encoder(identity + " with types" * self.has_token_types, self._encode)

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
            self.keeps_head = head.are_same_classes(self._published_classes, classes)
            if not self.keeps_head:
                head.reset_output_layer(model.get_base_model())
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
        return [CONFIG, WEIGHTS, *self._files_beside_weights(), *[GENERATION_CONFIG] * self.config.is_encoder_decoder]

    def _pretrained(self, kind: Any, classes: Sequence[str]) -> Any:
        model = self._from_pretrained(kind, dtype=torch.float32 if self.settings.fsdp else self._frozen_dtype())
        if not any(name.partition(".")[0] in head.head_modules(model) for name in self._new_weights):
            self.keeps_head = head.are_same_classes(self._published_classes, classes)
            if not self.keeps_head:
                head.reset_output_layer(model)
        return model

    def _may_be_new(self, model: Any, name: str) -> bool:
        """The head and the pooler may."""
        return not name.startswith(f"{model.base_model_prefix}.") or bool(re.search(_NEW_IN_BODY, name))

    def _probe(self, model: Any) -> None:
        if not is_well_known(model):  # for a large model it would take seconds
            length = max(3, min(_PROBE_TOKENS, self.max_length) - 3)
            tokens = self._ids([_PROBE], truncation=True, max_length=length)[0]
            self.padding_side = probing.padding_side(model, tokens, self.tokenizer.pad_token_id)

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
