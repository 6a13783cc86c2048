"""One Transformers architecture, from a tiny random checkpoint to a result that the library alone loads."""

import random
import string
import warnings
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.architectures.tiny_config import PAD, tiny_config
from benchmarks.architectures.training import Misread, NotBuilt, require_same, trained
from kiln.data.sampler import BatchIndexes
from kiln.settings import Settings

TYPES = {
    "classification": list(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "causal-lm": list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
}
_AUTO = {"classification": "ForSequenceClassification", "causal-lm": "ForCausalLM"}
_CLASSES = {"num_labels": 3, "ignore_mismatched_sizes": True}
_MOST_PARAMETERS = 50_000_000
_LONGER_THAN_ANY = 600


def try_text_model(model_type: str, objective: str, folder: Path, *, lora: bool) -> None:
    auto = getattr(transformers, f"AutoModel{_AUTO[objective]}")
    write_checkpoint(model_type, folder / "base", causal=objective == "causal-lm")
    rng = random.Random(0)
    for name, lengths in (("train", [_LONGER_THAN_ANY, 9, 12, 20]), ("val", [10, 17, 30])):
        rows = [f"{' '.join(rng.choices(string.ascii_letters, k=n))},{'xyz'[at % 3]}" for at, n in enumerate(lengths)]
        (folder / f"{name}.csv").write_text("\n".join(["text,label", *rows]))
    paths = {"data": folder / "train.csv", "val": folder / "val.csv", "model": str(folder / "base")}
    packing = objective != "causal-lm"  # so that there are samples of the longest length, and padded ones
    settings = Settings(**paths, objective=objective, lora=lora, lora_rank=2, batch_size=4, lr=0.01, packing=packing)
    task, model = trained(settings, folder)
    loaded = task.val_set.load_batch(BatchIndexes.of(range(3)))
    (part,) = loaded.laid_out(3, few_shapes=False, agree=int).split(3)
    batch = task.prepare(part.tensors)
    with torch.no_grad():
        ours = task.forward(model.eval(), batch)
        if objective == "causal-lm":
            ours = _logits_behind(ours["log_probability"], model, batch)
        merged = auto.from_pretrained(folder / "run")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "run")
        rows = [ids[mask > 0].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        inputs |= {"use_cache": False} if objective == "causal-lm" else {}

        def counted(logits: torch.Tensor) -> torch.Tensor:
            """Some models zero the padding token's embedding whenever they are loaded."""
            return logits[batch["attention_mask"] > 0][:, PAD + 1 :] if objective == "causal-lm" else logits

        require_same("the saved model", counted(merged(**inputs).logits), counted(ours))
        if lora:
            require_same(
                "the adapter", counted(_adapted(folder / "run/adapter", objective)(**inputs).logits), counted(ours)
            )


def _logits_behind(scores: torch.Tensor, model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """The model's own logits, once the chunked loss has been found to agree with them."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    each = logits[:, :-1].log_softmax(2).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    require_same("the chunked loss", scores, (each * batch["attention_mask"][:, 1:]).sum(1))
    return logits


def _adapted(folder: Path, objective: str) -> torch.nn.Module:
    import peft

    options = _CLASSES if objective == "classification" else {}  # peft keeps no config
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = getattr(peft, f"AutoPeftModel{_AUTO[objective]}").from_pretrained(folder, **options)
    if any("unexpected adapter keys" in str(each.message) and "lora_" in str(each.message) for each in said):
        raise Misread("peft renames keys that it wrote itself")
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = PAD
    return model


def write_checkpoint(model_type: str, folder: Path, *, causal: bool) -> None:
    """A classifier starts from a masked language model where there is one, which has no head and may have no pooler."""
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    try:
        config = tiny_config(model_type)
        if model_type == "reformer":
            config.is_decoder = causal
        if not causal and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            auto = transformers.AutoModelForMaskedLM
        with torch.device("meta"):
            parameters = auto.from_config(config).num_parameters()
        if parameters > _MOST_PARAMETERS:
            raise ValueError(f"it still has {parameters:,} parameters")
        auto.from_config(config).save_pretrained(folder)
    except Exception as error:
        raise NotBuilt(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from None
    special = {"bos_token": "<s>", "unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
    words = [*special.values(), *string.ascii_letters]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
