"""A Transformers model and its tokenizer: loading, adapters and saving."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from kiln.data.tables import Row
from kiln.data.text_index import Encoder
from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.attention import takes_ready_masks
from kiln.tasks.first_token import compute_first_token_only
from kiln.tasks.models import is_picture_model, local
from kiln.tasks.models.hub import snapshot
from kiln.tasks.models.transformers_files import has_tokenizer

_USUAL_MAX_LENGTH = 512
_CHARACTERS_A_TOKEN = 64
"""More than any text averages. What lies beyond is cut off anyway, and would only take time and memory."""


class LanguageModel:
    def __init__(self, settings: Settings) -> None:
        self.name, self.pretrained = settings.model_name, settings.pretrained
        self._causal = settings.objective == "causal-lm"
        self.takes_ready_masks = False
        self._first_token_only = settings.first_token_only and not self._causal
        self._lora_rank = settings.lora_rank if settings.lora else None
        self._may_stay_bf16 = settings.lora and not settings.shard  # frozen weights then take half the memory
        for package in ("transformers", *(["peft"] if settings.lora else [])):
            if not find_spec(package):
                raise InputError(
                    f"this needs {package}, which is not installed.", "pip install 'torchkiln-runtime[text]'."
                )
        if "/" in self.name or "-" not in self.name:  # no timm name has a hyphen, and asking imports timm
            self._refuse_picture_model()
        self._folder = snapshot(self.name, weights=self.pretrained)
        import transformers

        with self._loading():
            self._config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._require_fitting_kind()
        if not has_tokenizer([path.name for path in self._folder.iterdir()]):  # Transformers would make an empty one
            raise InputError(f"{self.name} has no tokenizer.", "add one with tokenizer.save_pretrained(FOLDER).")
        # Some models begin each text with a token of their own, and prompts will have it.
        self._beginning = [token for token in self._ids(["a"])[0][:1] if token == self.tokenizer.bos_token_id]
        self._at_a_beginning = True
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token or self.tokenizer.unk_token
        self.max_length = self._allowed_length(settings.max_length)

    @property
    def usual_lr(self) -> float:
        """For fine-tuning all of it. The deeper a model, the lower the rate at which it stays stable."""
        layers = getattr(self._config, "num_hidden_layers", 12)
        return 5e-5 if layers <= 12 else 2e-5

    def encoder(self) -> Encoder:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(self.tokenizer.get_vocab().items()))
        recipe = f"{self._beginning} {self.tokenizer.eos_token_id}" if self._causal else f"{self.max_length} at most"
        identity = f"{hashlib.sha256(rules.encode()).hexdigest()} {recipe}"
        return Encoder(identity, self._encode_to_continue if self._causal else self._encode_to_classify)

    def build(self, classes: Sequence[str]) -> nn.Module:
        import transformers

        kind: Any = (
            transformers.AutoModelForCausalLM if self._causal else transformers.AutoModelForSequenceClassification
        )
        config = self._config
        config.pad_token_id, config.use_cache = self.tokenizer.pad_token_id, False
        if classes:
            config.id2label, config.label2id = dict(enumerate(classes)), {name: n for n, name in enumerate(classes)}
            config.problem_type = "single_label_classification"
        with self._loading():
            if not self.pretrained:
                return self._adapted(kind.from_config(config).float()).train()
            dtype = torch.bfloat16 if self._may_stay_bf16 and config.dtype == torch.bfloat16 else torch.float32
            model, report = kind.from_pretrained(
                self._folder, config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
            )
            self._require_loaded(model, report)
            model = self._adapted(model)
        for weight in model.parameters():
            if weight.requires_grad:  # an optimiser's small updates would vanish in half precision
                weight.data = weight.data.float()
        return model.train()

    def save(self, model: Any, folder: Path) -> None:
        with _quiet():
            if self._lora_rank:
                # Left to itself, peft asks the hub whether the embeddings have changed.
                model.save_pretrained(folder / "adapter", save_embedding_layers=False)
                model = model.merge_and_unload()
            model.config.use_cache = self._causal
            model.save_pretrained(folder, max_shard_size="1000GB")
            self.tokenizer.model_max_length = self.max_length
            self.tokenizer.save_pretrained(folder)

    def _encode_to_classify(self, rows: list[Row]) -> list[list[int]]:
        texts = [row.text[: self.max_length * _CHARACTERS_A_TOKEN] for row in rows]
        return self._ids(texts, truncation=True, max_length=self.max_length)

    def _encode_to_continue(self, rows: list[Row]) -> list[list[int]]:
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        encoded = self._ids([row.text for row in rows], add_special_tokens=False, verbose=False)
        for row, tokens in zip(rows, encoded, strict=True):
            tokens[:] = self._beginning * self._at_a_beginning + tokens + end * row.ends_document
            self._at_a_beginning = row.ends_document
        return encoded

    def _require_loaded(self, model: Any, report: dict[str, Any]) -> None:
        """Transformers would go on with random weights. Only a classifier's head and pooler may be new."""
        names = [
            *report["missing_keys"],
            *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]),
        ]
        body = f"{model.base_model_prefix}."
        if lacking := sorted(
            name for name in names if self._causal or (name.startswith(body) and "pooler" not in name)
        ):
            cause = f"{len(lacking)} weights of {self.name} are missing or of another shape, such as {lacking[0]}."
            raise InputError(cause, "save it again with save_pretrained, from the model itself and not a compiled one.")

    def _ids(self, texts: list[str], **options: Any) -> list[list[int]]:
        return self.tokenizer(texts, return_attention_mask=False, return_token_type_ids=False, **options)["input_ids"]

    def _adapted(self, model: Any) -> nn.Module:
        self.takes_ready_masks = takes_ready_masks(model)
        if self._first_token_only:
            compute_first_token_only(model)
        if not self._lora_rank:
            return model
        import peft

        options: dict[str, Any] = {
            "r": self._lora_rank,
            "lora_alpha": 2 * self._lora_rank,
            "target_modules": "all-linear",
        }
        if self._causal:
            return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        # The new head has nothing to adapt, and is trained whole.
        head = [
            name for name, part in model.named_children() if part is not model.base_model and list(part.parameters())
        ]
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=head, **options))

    def _refuse_picture_model(self) -> None:
        if not local.folder_named(self.name) and is_picture_model(self.name):
            raise InputError(
                f"{self.name} is a model for pictures, and the data is text.", "drop --model, or name one for text."
            )

    def _require_fitting_kind(self) -> None:
        import transformers

        kind = type(self._config)
        if self._causal:
            # An encoder sees the token that it should predict, and would learn nothing.
            fits = (
                kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
                and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
            )
            cause, fix = "is not a causal language model", "name one such as distilbert/distilgpt2."
        else:
            fits = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            cause, fix = "cannot classify text", "name one such as distilbert/distilbert-base-uncased."
        if not fits:
            raise InputError(f"{self.name} {cause}.", fix)

    def _allowed_length(self, asked: int | None) -> int:
        positions = getattr(self._config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        # RoBERTa and its kin keep two positions for themselves.
        most = positions - 2 if positions % 8 == 2 else positions
        if asked and asked > most:
            raise InputError(f"{self.name} takes at most {most} tokens, not {asked}.", f"use --max-length {most}.")
        return asked or min(most, _USUAL_MAX_LENGTH)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except (OSError, ValueError, SafetensorError) as error:
            if "CVE-2025-32434" in str(error):
                raise InputError(
                    f"{self.name} has its weights only as pytorch_model.bin, which Transformers refuses to load "
                    f"with a torch before 2.6; this is {torch.__version__}.",
                    "use a cell with torch 2.6 or later, or a model that has model.safetensors.",
                ) from None
            fix = f"if files are damaged or missing in {self._folder}, fetch them again; else choose another model."
            raise InputError(f"cannot load {self.name}: {str(error).strip().splitlines()[0]}", fix) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """A new head is meant, and so is all else that the libraries remark on."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
