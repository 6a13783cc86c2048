"""A causal language model of Transformers: encoding, loading straight to its device, and saving."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.data.tables import Row
from kiln.data.tables.conversation import Conversation, Malformed
from kiln.data.tokens import STARTS, ChatEncoder, Encoder, Tokens
from kiln.errors import InputError
from kiln.hub import CONFIG, GENERATION_CONFIG, snapshot
from kiln.run_files import CHAT_TEMPLATE, WEIGHTS, read_json
from kiln.settings import Settings
from kiln.settings.specs import CHAT, Target, target_of
from kiln.tasks.causal_lm import attention
from kiln.tasks.causal_lm.chat_tokenizer import ChatTokenizer
from kiln.tasks.causal_lm.forward import (
    TokenScorer,
    add_scoring,
    decoder_of,
    fuse_layers,
    ignores_padding_correctly,
    packs_correctly,
    router_loss_function,
    router_weight_of,
)
from kiln.tasks.models import lora
from kiln.tasks.models.layers import gives_its_logits, require_packages, savable, sees_later_tokens
from kiln.tasks.models.text_model import TextModel, quiet

ROUTER_LOSS, TRAINED_TOKENS = "the router loss's weight", "the tokens that LoRA trains"
"""Keys of the run's identity."""
_PROBE_TOKENS = 12
_TWIN_DISTANCE = 0.1
"""Rows of the head that are this close, relative to their length, have not been trained apart."""
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Placement:
    """As far as it is known before any measurement."""

    device: str = "cpu"
    precision: str = "fp32"
    trains: bool = True
    is_sharded: bool = False

    @property
    def holds_bf16(self) -> bool:
        """Whether frozen weights may stay in bf16. Before torch 2.8, FSDP needs one dtype in each block."""
        return self.precision == "bf16" and not (self.is_sharded and torch.__version__ < "2.8")


class CausalModel(TextModel):
    _auto_class = "AutoModelForCausalLM"

    def __init__(self, settings: Settings, placement: Placement) -> None:
        if settings.quantize:
            require_packages("chat", "bitsandbytes")
        if not settings.merge and not settings.pretrained:
            cause = "--no-merge saves only the adapter, and with --no-pretrained its random base model would be lost."
            raise InputError(cause, "drop --no-merge.")
        super().__init__(settings, with_weights=False)
        settings = self.settings
        if settings.quantize and (settings.fsdp or not settings.pretrained):
            cause = f"--quantize does not go with {'--fsdp' if settings.fsdp else '--no-pretrained'}."
            raise InputError(cause, "drop one of them. On several GPUs, each can hold the whole quantized model.")
        if getattr(self.config, "quantization_config", None) and settings.quantize:
            raise InputError(f"{self.name} is quantized already.", "use --lora in place of --quantize.")
        if hasattr(self.config.get_text_config(), "output_router_logits"):
            self.config.get_text_config().output_router_logits = False  # or `generate` fails; a step asks for them
        self._placement, self._is_built = placement, False
        self._device, self._trains = placement.device, placement.trains
        self.stop_ids = self._published_stop_ids()
        self.trained_tokens: list[int] = []
        """Those whose embeddings are trained beside the adapter."""
        self.chat: ChatTokenizer | None = None
        if settings.objective in CHAT:
            if (template := Path(settings.chat_template or "")).name == CHAT_TEMPLATE and not placement.trains:
                self.stop_ids = self._published_stop_ids(template.parent)  # an adapter's own, which it has learned
            self.chat = ChatTokenizer(self.tokenizer, self.name, self.stop_ids, settings.chat_template)
            self.stop_ids = self.chat.stop_ids
            own, used = self._tokenizer_to_save.chat_template, self.chat.template.source
            keeps_others = isinstance(own, dict) and not settings.chat_template  # such as one for tools
            self._tokenizer_to_save.chat_template = own | {"default": used} if keeps_others else used
        self.why_not_packed = attention.why_not_packable(self.config)
        self.has_varlen, self.is_chunked = False, True
        # Some models begin each text with a BOS token, and prompts will have it too.
        self._beginning = [token for token in self._ids(["a"])[0][:1] if token == self.tokenizer.bos_token_id]
        self._at_a_beginning = True

    def encoder(self) -> Encoder:
        identity = f"{self._tokenizer_identity()} {self._beginning} {self.tokenizer.eos_token_id} with starts"
        return Encoder(identity, self._encode_documents)

    def chat_encoder(self) -> ChatEncoder:
        assert self.chat
        identity = f"{self._tokenizer_identity()} {self.chat.identity}"
        return ChatEncoder(identity, self._encode_conversations, self.chat.drops_reasoning)

    def build(self, *, packs: bool, longest: int, sample: Tensor) -> nn.Module:
        """`longest` is the length of the longest sequence that it will score, and `sample` has a long one's tokens.

        If packing would change the loss, it sets `why_not_packed`, and the model takes padded batches.
        """
        settings, placement = self.settings, self._placement
        with self._loading():
            model = self._loaded()
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it for inference alone
                vars(module)["support_avx512bf16_for_cpu"] = False
        if packs:
            self._use_packing(model, sample)
        if self.why_not_packed:
            with quiet():
                self._probe(model)
        if self.why_not_packed or not packs:
            self._use_padding(model, sample)
        if self.router_weight and not router_loss_function(model):
            self.is_chunked = False
        if self.chat and self.saves_adapter and not self._adapter and not self._is_built:
            self.trained_tokens = self._untrained_stop_ids(model) if self.checks_base else []
        model = self._with_adapters(model, causal=True, tokens=self.trained_tokens)
        with_reference = target_of(settings.objective) == Target.PREFERENCE
        for module in model.modules():
            if isinstance(module, nn.Dropout) and with_reference:  # it would add noise to the reference
                module.p = 0
        if not self.why_not_packed:
            fuse_layers(model, on_gpu=placement.device != "cpu")
        self._settle_dtypes(model)
        options = {"chunked": self.is_chunked, "varlen": self.has_varlen, "with_reference": with_reference}
        add_scoring(model, longest=longest, router_weight=self.router_weight, **options)
        self._is_built = True
        return model.train()

    @property
    def router_weight(self) -> float:
        return router_weight_of(self.config.get_text_config()) if self.checks_base else 0

    def identity(self) -> dict[str, Any]:
        facts = {ROUTER_LOSS: self.router_weight, TRAINED_TOKENS: self.trained_tokens}
        return super().identity() | {name: value for name, value in facts.items() if value}

    def save(self, model: Any, folder: Path) -> None:
        model.config.get_text_config().use_cache = True
        super().save(model, folder)
        self._generation.to_json_file(folder / GENERATION_CONFIG)

    def save_in_fp32(self, folder: Path) -> bool:
        is_saved = super().save_in_fp32(folder)
        self._generation.to_json_file(folder / GENERATION_CONFIG)
        return is_saved

    def result_files(self) -> list[str]:
        return [*([CONFIG, WEIGHTS] if self.settings.merge else []), GENERATION_CONFIG, *self._files_beside_weights()]

    def _config_changes(self) -> dict[str, Any]:
        routers = {"output_router_logits": False} if hasattr(self.config, "output_router_logits") else {}
        return super()._config_changes() | {"use_cache": True} | routers

    def _use_packing(self, model: Any, sample: Tensor) -> None:
        config = model.config.get_text_config()
        ordinary = config._attn_implementation
        attention.use_packed_attention(model)
        # Without room for the comparison, the tests of this family of models have to do.
        with quiet(), suppress(torch.cuda.OutOfMemoryError):
            if not self._is_built and not packs_correctly(model, sample, self._placement.device):
                self.why_not_packed = "packed, a sample did not get the loss that Transformers gives it"
                config._attn_implementation = ordinary
                return
        self.has_varlen = attention.has_varlen(config, self._placement.device, self._placement.precision)

    def _use_padding(self, model: Any, sample: Tensor) -> None:
        ordinary = model.config._attn_implementation
        attention.ignore_right_padding(model)
        if model.config._attn_implementation == ordinary:
            return
        with quiet(), suppress(torch.cuda.OutOfMemoryError):
            if not ignores_padding_correctly(model, sample, self._placement.device):
                model.config._attn_implementation = ordinary

    @torch.no_grad()
    def _untrained_stop_ids(self, model: Any) -> list[int]:
        """The end-of-turn token, if the base model does not stop at it, or cannot tell it from a reserved token."""
        assert self.chat
        head, published = model.get_output_embeddings().weight, self._published_stop_ids()
        rendered = self.chat.template.source + self.chat.ending
        tokens = [token for token in self.stop_ids if token < len(head) and self.tokenizer.decode([token]) in rendered]
        if not tokens:
            return []
        rows = head[tokens].float()
        distances = torch.cat([torch.cdist(rows, part.float()) for part in head.split(4096)], 1)
        has_twin = (distances <= _TWIN_DISTANCE * rows.norm(dim=1, keepdim=True)).sum(1) > 1
        return [token for token, twin in zip(tokens, has_twin.tolist(), strict=True) if twin or token not in published]

    def _loaded(self) -> Any:
        import transformers

        kind: Any = transformers.AutoModelForCausalLM
        if not self.pretrained:
            model = kind.from_config(self.config).float()
        else:
            self._folder = snapshot(self._base)
            model = self._from_pretrained(kind, **self._loading_options())
        model.config.pad_token_id = self.tokenizer.pad_token_id
        if self._adapter and (self._tokenizer_folder / GENERATION_CONFIG).exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(self._tokenizer_folder)
        model.generation_config = savable(model.generation_config)
        self._generation = copy.deepcopy(model.generation_config)
        self._generation.use_cache = True
        if self.chat:
            self._generation.eos_token_id = self.stop_ids
        return model

    def _loading_options(self) -> dict[str, Any]:
        placement = self._placement
        if self._placement.is_sharded and not self._is_built:
            # In their stored dtype the weights stay memory-mapped, until FSDP takes each block's shard.
            return {"dtype": self.config.dtype or torch.float32}
        options: dict[str, Any] = {"dtype": self._frozen_dtype()}
        if self.settings.quantize:
            options["quantization_config"] = lora.nf4(_DTYPES[placement.precision])
        is_quantized = self.settings.quantize or getattr(self.config, "quantization_config", None)
        goes_to_gpu = placement.device != "cpu" and not self._placement.is_sharded and find_spec("accelerate")
        return options | ({"device_map": {"": placement.device}} if goes_to_gpu or is_quantized else {})

    def _frozen_dtype(self) -> torch.dtype:
        is_frozen = self.settings.lora or not self._placement.trains
        stays = is_frozen and self.config.dtype == torch.bfloat16 and self._placement.holds_bf16
        return torch.bfloat16 if stays else torch.float32

    def _settle_dtypes(self, model: nn.Module) -> None:
        """An optimizer's small updates would vanish in half precision."""
        for weight in model.parameters():
            dtype = torch.float32 if weight.requires_grad and self._placement.trains else self._frozen_dtype()
            if not weight.is_floating_point() or weight.dtype in (dtype, torch.float32):
                continue
            if self._placement.is_sharded and not self._is_built:
                vars(weight)["sharded_dtype"] = dtype
            else:
                weight.data = weight.data.to(dtype)

    def _probe(self, model: Any) -> None:
        length, last = min(_PROBE_TOKENS, self.max_length), min(self._vocab_size, len(self.tokenizer)) // 2
        tokens = [max(0, last - place) for place in range(length // 2 * 2)]
        if sees_later_tokens(model, tokens):
            cause = f"{self.name} is not a causal language model: it sees the tokens that it should predict."
            raise InputError(cause, "use one such as distilbert/distilgpt2.")
        scorer, head = TokenScorer(self.config.get_text_config()), model.get_output_embeddings()
        self.is_chunked = gives_its_logits(
            model, tokens, lambda **inputs: scorer.transformed(head(decoder_of(model)(**inputs)[0]))
        )

    def _published_stop_ids(self, folder: Path | None = None) -> list[int]:
        generation = read_json((folder or self._tokenizer_folder) / GENERATION_CONFIG) or read_json(
            self._folder / GENERATION_CONFIG
        )
        stated = generation.get("eos_token_id")
        stated = getattr(self.config.get_text_config(), "eos_token_id", None) if stated is None else stated
        listed = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(listed) if isinstance(token, int)]

    def _encode_documents(self, rows: list[Row]) -> list[list[int]]:
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        encoded = self._ids([row.text for row in rows], add_special_tokens=False, verbose=False)
        for row, tokens in zip(rows, encoded, strict=True):
            tokens[:] = self._beginning * self._at_a_beginning + tokens + end * row.ends_document
            tokens[:1] = [token | STARTS * self._at_a_beginning for token in tokens[:1]]
            self._at_a_beginning = row.ends_document
        return encoded

    def _encode_conversations(self, conversations: list[Conversation]) -> list[list[Tokens] | Malformed]:
        assert self.chat
        encoded = self.chat.encode(conversations)
        highest = (int(ids.max()) for found in encoded if not isinstance(found, Malformed) for ids, _ in found)
        self._require_in_vocabulary(max(highest, default=0))
        return encoded

    def _require_fitting_kind(self) -> None:
        import transformers

        # An encoder sees the token that it should predict, and would learn nothing.
        kind = type(self.config)
        if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            fix = "use one such as distilbert/distilgpt2."
            if self.settings.objective in CHAT:
                fix = "for conversations, use a chat model. To classify, give --text-column and --label-column."
            raise InputError(f"{self.name} is not a causal language model.", fix)
