"""A Transformers model and its tokenizer: loading, encoding and saving."""

import copy
import hashlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln.data.tables import Row
from kiln.data.text.index import TYPE_SHIFT, Encoder
from kiln.errors import InputError, KilnError
from kiln.run_files import ADAPTER, ADAPTER_FILES
from kiln.settings import Settings
from kiln.settings.declaration import CAUSAL_LM
from kiln.tasks.models import head, is_image_model, local, lora, probing
from kiln.tasks.models.hub import published_name, snapshot
from kiln.tasks.models.length_limit import length_limit
from kiln.tasks.models.token_types import takes_token_types
from kiln.tasks.models.transformers_files import CONFIG, has_tokenizer
from kiln.tasks.objectives import Objective
from kiln.tasks.text.attention import is_well_known, takes_ready_masks
from kiln.tasks.text.first_token import compute_first_token_only

_USUAL_MAX_LENGTH = 512
_CHARACTERS_PER_TOKEN = 64
"""A generous bound on characters per token. Text beyond it would be truncated anyway, so is not tokenized."""
_NEW_IN_BODY = r"pooler|^perceiver\.decoder\."
_PROBE, _PROBE_TOKENS = "a few words to try the model with", 12


class LanguageModel:
    def __init__(self, settings: Settings, *, pairs: bool = False) -> None:
        self.name, self.pretrained = settings.model_name, settings.pretrained
        self._causal = settings.objective == CAUSAL_LM
        self.takes_ready_masks, self.padding_side, self.keeps_head = False, "right", False
        self._new_weights: set[str] = set()
        self._first_token_only = settings.first_token_only and not self._causal
        self._lora_rank = settings.lora_rank if settings.lora else None
        self._may_stay_bf16 = settings.lora and not settings.shard  # frozen weights then take half the memory
        for package in ("transformers", *(["peft"] if settings.lora else [])):
            if not find_spec(package):
                raise InputError(
                    f"this needs {package}, which is not installed.", "pip install 'torchkiln-runtime[text]'."
                )
        if "/" in self.name or "-" not in self.name:  # no timm name has a hyphen, and asking imports timm
            self._refuse_image_model()
        self._folder = snapshot(self.name, weights=self.pretrained)
        import transformers

        with self._loading():
            self._config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        self._require_fitting_kind()
        if not has_tokenizer([path.name for path in self._folder.iterdir()]):  # Transformers would make an empty one
            raise InputError(f"{self.name} has no tokenizer.", "add one with tokenizer.save_pretrained(FOLDER).")
        self._vocab_size = getattr(self._config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        # Some models begin each text with a BOS token, and prompts will have it too.
        self._beginning = [token for token in self._ids(["a"])[0][:1] if token == self.tokenizer.bos_token_id]
        self._at_a_beginning = True
        self._settle_padding()
        # Encoder-decoder classifiers read the EOS token, and require the same number of them in every text.
        self.end_token = self.tokenizer.eos_token if self._config.is_encoder_decoder and not self._causal else None
        with self._loading():
            self._limit = length_limit(self._config, self.tokenizer)
        self.max_length = self._allowed_length(settings.max_length)
        self.has_token_types = pairs and takes_token_types(self._config, self.tokenizer)
        self._published_classes = [name for _, name in sorted(self._config.id2label.items())]
        self._tokenizer_to_save = copy.deepcopy(self.tokenizer)  # encoding leaves its truncation in a tokenizer
        self._tokenizer_to_save.model_max_length = min(self.tokenizer.model_max_length, self._limit or float("inf"))

    @property
    def usual_lr(self) -> float:
        """The default learning rate for full fine-tuning. Deeper models need a lower one to stay stable."""
        layers = getattr(self._config, "num_hidden_layers", 12)
        return 5e-5 if layers <= 12 else 2e-5

    def encoder(self) -> Encoder:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(self.tokenizer.get_vocab().items()))
        params = f"{self._beginning} {self.tokenizer.eos_token_id}" if self._causal else f"{self.max_length} at most"
        identity = f"{hashlib.sha256(rules.encode()).hexdigest()} {params} {self._vocab_size} {self.end_token}"
        identity += " with types" * self.has_token_types
        return Encoder(identity, self._encode_for_causal_lm if self._causal else self._encode_for_classification)

    def build(self, objective: Objective) -> nn.Module:
        import transformers

        kind: Any = (
            transformers.AutoModelForCausalLM if self._causal else transformers.AutoModelForSequenceClassification
        )
        config, classes = self._config, objective.classes
        config.use_cache = config.get_text_config().use_cache = False
        if classes:
            config.id2label, config.label2id = dict(enumerate(classes)), {name: n for n, name in enumerate(classes)}
            config.problem_type = objective.problem_type
        with self._loading():
            model = self._pretrained(kind, classes) if self.pretrained else kind.from_config(config).float()
            model.config.pad_token_id = self.tokenizer.pad_token_id
        with _quiet():
            self._probe(model)
            model = self._adapted(model)
        for weight in model.parameters():
            if weight.requires_grad:  # an optimizer's small updates would vanish in half precision
                weight.data = weight.data.float()
        return model.train()

    def save(self, model: Any, folder: Path) -> None:
        with _quiet():
            if self._lora_rank:
                lora.save_adapter(model, folder / ADAPTER, new_weights=self._new_weights)
                model = model.merge_and_unload()
            model.config.use_cache = model.config.get_text_config().use_cache = self._causal
            model.save_pretrained(folder, max_shard_size="1000GB")
            tokenizer = self._tokenizer_to_save
            if not self._causal:  # a causal LM keeps its padding side, for generation
                tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = self.padding_side
            tokenizer.save_pretrained(folder)

    def result_files(self) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer_to_save.save_pretrained(folder)
            names = [CONFIG, "model.safetensors", *os.listdir(folder)]  # noqa: PTH208
        generates = self._causal or self._config.is_encoder_decoder
        adapter = [f"{ADAPTER}/{name}" for name in ADAPTER_FILES if self._lora_rank]
        return names + ["generation_config.json"] * generates + adapter

    def _pretrained(self, kind: Any, classes: Sequence[str]) -> Any:
        config = self._config
        dtype = torch.bfloat16 if self._may_stay_bf16 and config.dtype == torch.bfloat16 else torch.float32
        model, report = kind.from_pretrained(
            self._folder, config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
        )
        mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
        self._new_weights = {*report["missing_keys"], *mismatched}
        self._require_loaded(model)
        if classes and not any(name.partition(".")[0] in head.head_modules(model) for name in self._new_weights):
            self.keeps_head = head.are_same_classes(self._published_classes, classes)
            if not self.keeps_head:
                head.reset_output_layer(model)
        return model

    def _probe(self, model: Any) -> None:
        if is_well_known(model):  # for a large model it would take seconds
            return
        length = min(_PROBE_TOKENS, self.max_length)
        if not self._causal:
            tokens = self._ids([_PROBE], truncation=True, max_length=max(3, length - 3))[0]
            self.padding_side = probing.padding_side(model, tokens, self.tokenizer.pad_token_id)
            return
        last = min(self._vocab_size, len(self.tokenizer)) // 2
        if probing.sees_later_tokens(model, [max(0, last - place) for place in range(length // 2 * 2)]):
            cause = f"{self.name} is not a causal language model: it sees the tokens that it should predict."
            raise InputError(cause, "use one such as distilbert/distilgpt2.")

    def _settle_padding(self) -> None:
        tokenizer: Any = self.tokenizer
        candidates = filter(None, (tokenizer.pad_token, tokenizer.eos_token, tokenizer.unk_token))
        token = next((each for each in candidates if tokenizer.convert_tokens_to_ids(each) < self._vocab_size), None)
        if token is None:
            cause = f"the tokenizer of {self.name} has no padding, EOS or unknown token in the model's vocabulary."
            raise InputError(cause, "save a copy with tokenizer.pad_token set to one of its tokens.")
        tokenizer.pad_token = token
        self._config.pad_token_id = self._config.get_text_config().pad_token_id = tokenizer.pad_token_id

    def _encode_for_classification(self, rows: list[Row]) -> list[list[int]]:
        def cleaned(text: str | None) -> str:
            text = (text or "")[: self.max_length * _CHARACTERS_PER_TOKEN]
            return text.replace(self.end_token, " ") if self.end_token else text

        pairs: dict[str, Any] = {} if rows[0].pair is None else {"text_pair": [cleaned(row.pair) for row in rows]}
        options: dict[str, Any] = {"truncation": True, "max_length": self.max_length, "types": self.has_token_types}
        return self._ids([cleaned(row.text) for row in rows], **options, **pairs)

    def _encode_for_causal_lm(self, rows: list[Row]) -> list[list[int]]:
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        encoded = self._ids([row.text for row in rows], add_special_tokens=False, verbose=False)
        for row, tokens in zip(rows, encoded, strict=True):
            tokens[:] = self._beginning * self._at_a_beginning + tokens + end * row.ends_document
            self._at_a_beginning = row.ends_document
        return encoded

    def _require_loaded(self, model: Any) -> None:
        """Transformers would initialize missing weights at random. Only a classifier's head and pooler may be new."""
        names = self._new_weights
        body = f"{model.base_model_prefix}."
        if lacking := sorted(
            name for name in names if self._causal or (name.startswith(body) and not re.search(_NEW_IN_BODY, name))
        ):
            cause = f"{len(lacking)} weights of {self.name} are missing or have the wrong shape, such as {lacking[0]}."
            raise InputError(cause, "save it again with save_pretrained, from the model itself and not a compiled one.")

    def _ids(self, texts: list[str], *, types: bool = False, **options: Any) -> list[list[int]]:
        encoded = self.tokenizer(texts, return_attention_mask=False, return_token_type_ids=types, **options)
        rows = encoded["input_ids"]
        if (token := max(max(row, default=0) for row in rows)) >= self._vocab_size:  # on a GPU, a device-side assert
            word = self.tokenizer.convert_ids_to_tokens(token)
            cause = (
                f"the tokenizer of {self.name} gives {word!r} the id {token}, and the model has {self._vocab_size} ids."
            )
            raise InputError(cause, "save a copy after model.resize_token_embeddings(len(tokenizer)).")
        if not types:
            return rows
        return [
            [token | kind << TYPE_SHIFT for token, kind in zip(*both, strict=True)]
            for both in zip(rows, encoded["token_type_ids"], strict=True)
        ]

    def _adapted(self, model: Any) -> nn.Module:
        self.takes_ready_masks = takes_ready_masks(model)
        if self._first_token_only:
            compute_first_token_only(model)
        if not self._lora_rank:
            return model
        base_name = published_name(self.name, self._folder)
        return lora.with_adapters(model, rank=self._lora_rank, causal=self._causal, base_name=base_name)

    def _refuse_image_model(self) -> None:
        if not local.folder_named(self.name) and is_image_model(self.name):
            raise InputError(
                f"{self.name} is a model for images, and the data is text.", "omit --model, or choose a text model."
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
            cause, fix = "is not a causal language model", "use one such as distilbert/distilgpt2."
        else:
            fits = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            cause, fix = "cannot classify text", "use one such as distilbert/distilbert-base-uncased."
        if not fits:
            raise InputError(f"{self.name} {cause}.", fix)

    def _allowed_length(self, asked: int | None) -> int:
        most = self._limit
        if asked and most and asked > most:
            raise InputError(f"{self.name} takes at most {most} tokens, not {asked}.", f"use --max-length {most}.")
        return asked or min(most or _USUAL_MAX_LENGTH, _USUAL_MAX_LENGTH)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except (KilnError, MemoryError):
            raise
        except ImportError as error:
            cause = f"{self.name} needs a package that is not installed: {_first_lines(error)}"
            raise InputError(cause, "add it to the container image's requirements, or choose another model.") from None
        except Exception as error:  # each architecture and tokenizer raises its own types
            if "CVE-2025-32434" in str(error):
                raise InputError(
                    f"{self.name} has its weights only as pytorch_model.bin, which Transformers refuses to load "
                    f"with a torch before 2.6; this is {torch.__version__}.",
                    "use a container image with torch 2.6 or later, or a model that has model.safetensors.",
                ) from None
            fix = f"if files are damaged or missing in {self._folder}, fetch them again; else choose another model."
            raise InputError(f"cannot load {self.name}: {_first_lines(error)}", fix) from None


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the libraries' expected warnings, such as the one about a newly initialized head."""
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
