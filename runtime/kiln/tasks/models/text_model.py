"""What a text classifier and a language model share: a Transformers model, its tokenizer and its length limit."""

import copy
import hashlib
import inspect
import shutil
import tempfile
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kiln.console import phase
from kiln.data.tokens import TYPE_SHIFT
from kiln.errors import InputError, KilnError
from kiln.hub import (
    ONE_FILE,
    base_name,
    files_beside,
    files_for_other_tools,
    find_adapter,
    folder_named,
    has_tokenizer,
    load_config,
    require_same_base,
    snapshot,
    weights_digest,
)
from kiln.run_files import ADAPTER, ADAPTER_FILES, WEIGHTS, files_below
from kiln.settings import Settings
from kiln.settings.specs import Target, target_of
from kiln.tasks.models import is_image_model, lora
from kiln.tasks.models.layers import require_packages
from kiln.tasks.task import enable_gradient_checkpointing

_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_seq_length",
    "max_target_positions",
    "context_length",
    "n_positions",
    "model_max_length",
)
_NO_LIMIT = 10**9
"""A tokenizer with no limit says 1e30, and XLNet's config -1."""

BASE_DIGEST = "the base model's digest"
"""A key of the run's identity."""
_USUAL_MAX_LENGTH = 512
_SOME_TEXT = " A  spaced,\n\n indented 1234 Café's 是的🙂 "


def length_limit(config: Any, tokenizer: Any) -> int | None:
    """`config` has the padding id that training will use."""
    stated = [getattr(config.get_text_config(), name, None) for name in _NAMES]
    stated.insert(0, getattr(config, "max_encoder_position_embeddings", None))
    limits = [each for each in (*stated, tokenizer.model_max_length) if isinstance(each, int) and 0 < each < _NO_LIMIT]
    return min([*limits[:1], *_positions_after_padding(config)], default=None)


def _positions_after_padding(config: Any) -> list[int]:
    """RoBERTa-style models start their position IDs after the padding ID."""
    import transformers

    if config.model_type == "prophetnet":  # it looks one position ahead too
        return [config.max_position_embeddings - config.pad_token_id - 2]
    kind = type(config)
    is_decoder = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if is_decoder or kind not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return []
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    return [
        len(module.weight) - module.padding_idx - 1
        for name, module in model.named_modules()
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None
    ]


def takes_token_types(config: Any, tokenizer: Any) -> bool:
    """DistilBERT's tokenizer may give them although the model takes none, and RoBERTa has one type only."""
    import transformers

    model: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    is_taken = "token_type_ids" in inspect.signature(model.forward).parameters
    return is_taken and "token_type_ids" in tokenizer.model_input_names and getattr(config, "type_vocab_size", 2) > 1


class TextModel(ABC):
    _auto_class: str
    _trains = True
    checks_base = True
    """As `DataSpec.checks_base_model`."""

    def __init__(self, settings: Settings, *, with_weights: bool = True) -> None:
        """Without `with_weights`, they are not downloaded yet."""
        self.name, self.pretrained, self._device = settings.model_name, settings.pretrained, "cpu"
        self._new_weights: set[str] = set()
        require_packages("text", "transformers", *(["peft"] if settings.lora else []))
        if "/" in self.name or "-" not in self.name:  # no timm name has a hyphen, and asking imports timm
            self._refuse_image_model()
        if adapter := find_adapter(self.name):
            require_packages("text", "peft")
            settings = lora.settings_for(adapter, settings, causal=self._auto_class == "AutoModelForCausalLM")
        self.settings, self._adapter, self._base = settings, adapter, base_name(adapter) if adapter else self.name
        self._folder = snapshot(self._base, weights=self.pretrained and with_weights)
        self._tokenizer_folder = (adapter and files_beside(adapter)) or self._folder
        import transformers

        with self._loading():
            self.config = load_config(self._folder)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                self._tokenizer_folder, trust_remote_code=False
            )
        self._require_fitting_kind()
        if not has_tokenizer([path.name for path in self._tokenizer_folder.iterdir()]):  # it would be an empty one
            raise InputError(f"{self.name} has no tokenizer.", "add one with tokenizer.save_pretrained(FOLDER).")
        self._vocab_size = getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        self._ids(["a"])
        self._settle_padding()
        self.config.use_cache = self.config.get_text_config().use_cache = False
        with self._loading():
            self.limit = length_limit(self.config, self.tokenizer)
        self.max_length = self._allowed_length(settings.max_length)
        self._tokenizer_to_save = copy.deepcopy(self.tokenizer)  # encoding leaves its truncation in a tokenizer
        self._tokenizer_to_save.model_max_length = min(self.tokenizer.model_max_length, self.limit or float("inf"))

    @property
    def usual_lr(self) -> float:
        """The default learning rate. Deeper models need a lower one to stay stable in full fine-tuning."""
        if self.settings.lora or not self.pretrained:
            return 3e-4
        return 5e-5 if getattr(self.config, "num_hidden_layers", 12) <= 12 else 2e-5

    @property
    def saves_adapter(self) -> bool:
        """An adapter of random weights would name a base model that it was not trained on."""
        return self.settings.lora and self.pretrained

    def identity(self) -> dict[str, Any]:
        """Checkpoints leave the frozen weights out."""
        has_frozen = self.pretrained and (self.settings.lora or self.settings.freeze)
        if not has_frozen or not self.checks_base:
            return {}
        return {BASE_DIGEST: weights_digest(snapshot(self._base))}

    def try_saving(self, model: Any, folder: Path) -> None:
        """Writes and reads back everything but the whole model's weights, whose size would make that slow."""
        import transformers

        with quiet():
            self._save_tokenizer(folder)
            saved = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if _behavior_of(saved) != _behavior_of(self._tokenizer_to_save):
                cause = f"the tokenizer of {self.name} would not be the same after saving and loading it."
                raise InputError(cause, "save a copy of it with tokenizer.save_pretrained, and train from that.")
            if self.saves_adapter:
                self._save_adapter(model, folder)
                lora.require_readable(model, folder / ADAPTER)
            else:
                whole = model.get_base_model() if self.settings.lora else model
                dtype = whole.config.dtype
                whole.save_pretrained(folder, state_dict={})
                whole.config.dtype = dtype

    def save(self, model: Any, folder: Path) -> None:
        self._device = str(model.device) if model.device.type != "cpu" else self._device
        with quiet():
            if not self.saves_adapter:
                whole = model.merge_and_unload() if self.settings.lora else model
                whole.config.update(self._config_changes())
                whole.save_pretrained(folder, max_shard_size=ONE_FILE)
            else:
                self._save_adapter(model, folder)
                if getattr(model, "is_quantized", False):  # it is loaded again, and only the device can do that
                    model.to("cpu")
                if self.settings.merge:
                    self._merge(folder, "auto" if getattr(model, "is_quantized", False) else self._frozen_dtype())
            self._save_tokenizer(folder)

    def save_in_fp32(self, folder: Path) -> bool:
        if not self.saves_adapter or not self.settings.merge or load_config(folder).dtype == torch.float32:
            return False
        fix = "run the same command with --no-merge, which saves the adapter alone."
        lora.require_room_for_fp32((folder / WEIGHTS).stat().st_size // 2, fix)
        (folder / WEIGHTS).unlink()
        with quiet():
            self._merge(folder, torch.float32)
        return True

    def load_saved(self, folder: Path) -> Any:
        import transformers

        with quiet():
            if not self.settings.merge:
                return lora.adapted(self._folder, folder / ADAPTER, dtype="auto", device=self._device)
            return getattr(transformers, self._auto_class).from_pretrained(folder, dtype="auto")

    @phase("merging the adapter")
    def _merge(self, folder: Path, dtype: torch.dtype | str) -> None:
        """From the saved adapter, so that checking the merged model checks that too."""
        options = {"dtype": dtype, "device": self._device, **self._config_changes()}
        lora.save_merged(self._folder, folder / ADAPTER, folder, **options)

    def _config_changes(self) -> dict[str, Any]:
        """How the saved config differs from the base model's."""
        return {"pad_token_id": self.tokenizer.pad_token_id}

    def _save_adapter(self, model: Any, folder: Path) -> None:
        if weights_digest(self._folder) != self._digest:
            cause = f"the weights in {self._folder} have changed during the run."
            raise InputError(cause, "restore them; the same command then resumes from the last checkpoint.")
        options: dict[str, Any] = {"quantize": self.settings.quantize, "new_weights": self._new_weights}
        lora.save_adapter(model, folder / ADAPTER, self._folder, **options)

    def _save_tokenizer(self, folder: Path) -> None:
        self._tokenizer_to_save.save_pretrained(folder)
        for name in files_for_other_tools(self._tokenizer_folder) if self._tokenizer_folder.is_dir() else ():
            if not (folder / name).exists():
                shutil.copyfile(self._tokenizer_folder / name, folder / name)

    @abstractmethod
    def _require_fitting_kind(self) -> None: ...

    def _tokenizer_identity(self) -> str:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(self.tokenizer.get_vocab().items()))
        return f"{hashlib.sha256(rules.encode()).hexdigest()} {self._vocab_size}"

    def _files_beside_weights(self) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            self._save_tokenizer(Path(folder))
            names = files_below(Path(folder))
        return names + [f"{ADAPTER}/{name}" for name in ADAPTER_FILES if self.saves_adapter]

    def _frozen_dtype(self) -> torch.dtype:
        """Frozen weights take half the memory in bf16."""
        return torch.bfloat16 if self.settings.lora and self.config.dtype == torch.bfloat16 else torch.float32

    def _from_pretrained(self, kind: Any, **options: Any) -> Any:
        if self._adapter:
            require_same_base(self._adapter, self._folder)
        self._digest = weights_digest(self._folder) if self.settings.lora else None
        model, report = kind.from_pretrained(
            self._folder, config=self.config, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
        mismatched = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
        self._new_weights = {*report["missing_keys"], *mismatched}
        # Transformers would leave them at random.
        if lacking := sorted(name for name in self._new_weights if not self._may_be_new(model, name)):
            cause = f"{len(lacking)} weights of {self.name} are missing or have the wrong shape, such as {lacking[0]}."
            raise InputError(cause, "save it again with save_pretrained, from the model itself and not a compiled one.")
        if getattr(model, "is_quantized", False) and self._trains:
            self._require_trainable_quantization(model)
        return model

    def _require_trainable_quantization(self, model: Any) -> None:
        settings, is_4bit = self.settings, getattr(model, "is_loaded_in_4bit", False)
        if settings.fsdp:
            raise InputError(f"{self.name} is quantized, and cannot be sharded.", "drop --fsdp.")
        if not settings.lora:
            raise InputError(f"{self.name} is quantized, so its own weights cannot be trained.", "add --lora.")
        if settings.merge and not is_4bit:
            cause = f"{self.name} is quantized in a way that no adapter can be merged into."
            raise InputError(cause, "use the unquantized model, or for a language model add --no-merge.")

    def _may_be_new(self, model: Any, name: str) -> bool:
        return False

    def _with_adapters(self, model: Any, *, causal: bool, tokens: Sequence[int] = ()) -> Any:
        if not self.settings.lora:
            return model
        if self._adapter:
            with self._loading():
                self._new_weights |= lora.base_weights_in(self._adapter)
                return lora.continued(
                    model,
                    self._adapter,
                    self.settings,
                    with_reference=target_of(self.settings.objective) == Target.PREFERENCE,
                )
        with quiet():
            return lora.with_adapters(model, self.settings, causal=causal, tokens=list(tokens))

    def _settle_padding(self) -> None:
        tokenizer = self.tokenizer
        candidates = filter(None, (tokenizer.pad_token, tokenizer.eos_token, tokenizer.unk_token))
        token = next((each for each in candidates if tokenizer.convert_tokens_to_ids(each) < self._vocab_size), None)
        if token is None:
            cause = f"the tokenizer of {self.name} has no padding, EOS or unknown token in the model's vocabulary."
            raise InputError(cause, "save a copy with tokenizer.pad_token set to one of its tokens.")
        tokenizer.pad_token = token
        self.config.pad_token_id = self.config.get_text_config().pad_token_id = tokenizer.pad_token_id

    def _ids(self, texts: list[str], *, types: bool = False, **options: Any) -> list[list[int]]:
        encoded = self.tokenizer(texts, return_attention_mask=False, return_token_type_ids=types, **options)
        rows = encoded["input_ids"]
        self._require_in_vocabulary(max(max(row, default=0) for row in rows))
        if not types:
            return rows
        return [
            [token | kind << TYPE_SHIFT for token, kind in zip(*both, strict=True)]
            for both in zip(rows, encoded["token_type_ids"], strict=True)
        ]

    def _require_in_vocabulary(self, token: int) -> None:
        if token >= self._vocab_size:  # on a GPU, a device-side assert
            word = self.tokenizer.convert_ids_to_tokens(token)
            cause = (
                f"the tokenizer of {self.name} gives {word!r} the id {token}, and the model has {self._vocab_size} ids."
            )
            raise InputError(cause, "save a copy after model.resize_token_embeddings(len(tokenizer)).")

    def _refuse_image_model(self) -> None:
        if not folder_named(self.name) and is_image_model(self.name):
            raise InputError(
                f"{self.name} is a model for images, and the data is text.", "omit --model, or choose a text model."
            )

    def _allowed_length(self, asked: int | None) -> int:
        most = self.limit
        if asked and most and asked > most:
            raise InputError(f"{self.name} takes at most {most} tokens, not {asked}.", f"use --max-length {most}.")
        return asked or min(most or _USUAL_MAX_LENGTH, _USUAL_MAX_LENGTH)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with quiet():
                yield
        except (KilnError, MemoryError):
            raise
        except torch.cuda.OutOfMemoryError:
            fix = "free the GPU's memory, or use --quantize nf4, --fsdp on several GPUs, or a larger GPU."
            raise KilnError(f"the GPU ran out of memory while {self.name} was loaded.", fix) from None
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


def _behavior_of(tokenizer: Any) -> list[Any]:
    ids = tokenizer(_SOME_TEXT.join(["", *tokenizer.all_special_tokens[:9], ""]), verbose=False)["input_ids"]
    templates = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    return [len(tokenizer), ids, tokenizer.decode(ids), tokenizer.eos_token_id, tokenizer.pad_token_id, templates]


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def quiet() -> Iterator[None]:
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


def enable_checkpointing(model: Any) -> None:
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # its new name
        enable({"use_reentrant": False})
    else:
        enable_gradient_checkpointing(model)


def shortened(text: str, shown: int = 100) -> str:
    return text if len(text) < 2 * shown else f"{text[:shown]} … {text[-30:]}"
