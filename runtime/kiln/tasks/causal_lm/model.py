"""A causal language model of Transformers: encoding, loading straight to its device, and saving."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kiln.data.tables import Row
from kiln.data.tables.chat.conversation import Conversation, Malformed
from kiln.data.text.conversations import ChatEncoder, Tokens
from kiln.data.text.index import STARTS, Encoder
from kiln.errors import InputError
from kiln.run_files import ADAPTER, WEIGHTS, read_json
from kiln.settings import Settings
from kiln.settings.declaration import CHAT, DPO
from kiln.tasks.causal_lm import attention
from kiln.tasks.causal_lm.chat_tokenizer import ChatTokenizer
from kiln.tasks.causal_lm.forward import add_scoring, decoder_of
from kiln.tasks.causal_lm.fused_layers import fuse_layers
from kiln.tasks.causal_lm.scoring import TokenScorer
from kiln.tasks.models import lora, probing
from kiln.tasks.models.generation_config import savable
from kiln.tasks.models.hub import snapshot
from kiln.tasks.models.transformers_files import CONFIG, GENERATION_CONFIG, ONE_FILE
from kiln.tasks.packages import require_packages
from kiln.tasks.text.text_model import TextModel, quiet
from kiln.utils.phases import phase

_PROBE_TOKENS = 12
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
    def __init__(self, settings: Settings, placement: Placement) -> None:
        require_packages("chat", *["bitsandbytes"] * bool(settings.quantize))
        if settings.quantize and (settings.shard or not settings.pretrained):
            cause = f"--quantize does not go with {'--fsdp' if settings.shard else '--no-pretrained'}."
            raise InputError(cause, "drop one of them. On several GPUs, each can hold the whole quantized model.")
        if not settings.merge and not settings.pretrained:
            cause = "--no-merge saves only the adapter, and with --no-pretrained its random base model would be lost."
            raise InputError(cause, "drop --no-merge.")
        super().__init__(settings, with_weights=False)
        self._placement, self._is_built = placement, False
        self.stop_ids = self._published_stop_ids()
        self.chat: ChatTokenizer | None = None
        if settings.objective in CHAT:
            self.chat = ChatTokenizer(self.tokenizer, self.name, self.stop_ids, settings.chat_template)
            self.stop_ids = self.chat.stop_ids
            self._tokenizer_to_save.chat_template = self.chat.template.source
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

    def build(self, *, packs: bool, longest: int) -> nn.Module:
        """`longest` is the length of the longest sequence that it will score."""
        settings, placement = self._settings, self._placement
        with self._loading():
            model = self._loaded()
        if self.why_not_packed:  # for a large model it would take seconds
            with quiet():
                self._probe(model)
        if packs:
            attention.use_packed_attention(model)
            self.has_varlen = attention.has_varlen(self.config.get_text_config(), placement.device, placement.precision)
        else:
            attention.ignore_right_padding(model)
        for module in model.modules():
            if isinstance(module, nn.Dropout) and settings.objective == DPO:  # it would add noise to the reference
                module.p = 0
            if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it for inference alone
                vars(module)["support_avx512bf16_for_cpu"] = False
        model = self._with_adapters(model, causal=True)
        if not self.why_not_packed:
            fuse_layers(model, on_gpu=placement.device != "cpu")
        self._settle_dtypes(model)
        options = {"chunked": self.is_chunked, "varlen": self.has_varlen, "with_reference": settings.objective == DPO}
        add_scoring(model, longest=longest, **options)
        self._is_built = True
        return model.train()

    def save(self, model: Any, folder: Path) -> None:
        generation = savable(model.generation_config)
        if self.chat:
            generation.eos_token_id = self.stop_ids
        generation.use_cache = True
        with quiet():
            if self._settings.lora:
                lora.save_adapter(model, folder / ADAPTER, new_weights=())
            if self._settings.merge:
                whole = self._merged(model, folder / ADAPTER)
                whole.config.use_cache = whole.config.get_text_config().use_cache = True
                whole.generation_config = generation
                whole.save_pretrained(folder, max_shard_size=ONE_FILE)
            else:
                generation.to_json_file(folder / GENERATION_CONFIG)
            self._tokenizer_to_save.save_pretrained(folder)

    def result_files(self) -> list[str]:
        return [*[CONFIG, WEIGHTS] * self._settings.merge, GENERATION_CONFIG, *self._files_beside_weights()]

    @phase("merging the adapter")
    def _merged(self, model: Any, adapter: Path) -> Any:
        if self._settings.quantize:  # merging into 4 bits would round most of the adapter away
            return lora.merged(self._folder, adapter, dtype="auto")
        return model.merge_and_unload() if self._settings.lora else model

    def _loaded(self) -> Any:
        import transformers

        kind: Any = transformers.AutoModelForCausalLM
        if not self.pretrained:
            model = kind.from_config(self.config).float()
        else:
            self._folder = snapshot(self.name)
            model = self._from_pretrained(kind, **self._loading_options())
        model.config.pad_token_id = self.tokenizer.pad_token_id
        return model

    def _loading_options(self) -> dict[str, Any]:
        import transformers

        placement = self._placement
        if self._placement.is_sharded and not self._is_built:
            # In their stored dtype the weights stay memory-mapped, until FSDP takes each block's shard.
            return {"dtype": self.config.dtype or torch.float32}
        options: dict[str, Any] = {"dtype": self._frozen_dtype()}
        if self._settings.quantize:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type=self._settings.quantize,
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=_DTYPES[placement.precision],
            )
        goes_to_gpu = placement.device != "cpu" and not self._placement.is_sharded and find_spec("accelerate")
        return options | ({"device_map": {"": placement.device}} if goes_to_gpu or self._settings.quantize else {})

    def _frozen_dtype(self) -> torch.dtype:
        is_frozen = self._settings.lora or not self._placement.trains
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
        if probing.sees_later_tokens(model, tokens):
            cause = f"{self.name} is not a causal language model: it sees the tokens that it should predict."
            raise InputError(cause, "use one such as distilbert/distilgpt2.")
        scorer, head = TokenScorer(self.config.get_text_config()), model.get_output_embeddings()
        self.is_chunked = probing.gives_its_logits(
            model, tokens, lambda **inputs: scorer.transformed(head(decoder_of(model)(**inputs)[0]))
        )

    def _published_stop_ids(self) -> list[int]:
        stated = read_json(self._folder / GENERATION_CONFIG).get("eos_token_id")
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
            if self._settings.objective in CHAT:
                fix = "for conversations, use a chat model. To classify, give --text-column and --label-column."
            raise InputError(f"{self.name} is not a causal language model.", fix)
