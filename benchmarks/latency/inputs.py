"""Writes the data and the finished runs. Their weights are random, which changes no timing."""

import json
import random
import shutil
from itertools import cycle, islice
from pathlib import Path

from benchmarks.speed.inputs import write_photos, write_untrained_text_model

_CLASSES = ["0", "1"]
_IMAGE_MODEL = "resnet50"


def _sentence(rng: random.Random, usual: int) -> str:
    words = 1 + min(600, int(usual * rng.lognormvariate(0, 0.6)))
    return " ".join("".join(rng.choices("etaoinshr", k=2)) for _ in range(words))


def write_texts(path: Path, count: int, given: Path | None) -> None:
    rng = random.Random(0)
    if given:
        rows = islice(cycle(given.read_text().splitlines()), count)
    else:
        rows = (f"{_sentence(rng, 18)}\t{at % 2}" for at in range(count))
    path.write_text("text\tlabel\n" + "".join(f"{row}\n" for row in rows))


def exchanges(given: Path | None) -> list[tuple[str, str]]:
    """Questions with their answers."""
    if given:
        rows = json.loads(given.read_bytes())
        return [(f"{row['instruction']}\n{row.get('input', '')}".strip(), row["output"]) for row in rows]
    rng = random.Random(0)
    return [(_sentence(rng, 18), _sentence(rng, 110)) for _ in range(1000)]


def write_chats(path: Path, count: int, given: Path | None) -> None:
    """Of one to four exchanges."""
    rng, pairs = random.Random(0), exchanges(given)
    with path.open("w") as file:
        for _ in range(count):
            texts = [text for pair in rng.sample(pairs, rng.choice([1, 1, 1, 2, 2, 4])) for text in pair]
            messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
            print(json.dumps({"messages": messages}), file=file)


def write_prompts(path: Path, count: int, given: Path | None) -> None:
    path.write_text("".join(f"{' '.join(asked.split())}\n" for asked, _ in islice(cycle(exchanges(given)), count)))


def write_images(folder: Path, count: int, given: Path | None) -> None:
    """Half the photos are in each class."""
    write_photos(folder.parent, {folder.name: count}, given, classes=100)
    for at, photo in enumerate(sorted(folder.iterdir())):
        (folder / _CLASSES[at % 2]).mkdir(exist_ok=True)
        for copy in photo.iterdir():
            copy.rename(folder / _CLASSES[at % 2] / copy.name)
        photo.rmdir()


def write_text_run(folder: Path, model: str | None) -> None:
    import transformers

    if not model:
        write_untrained_text_model(folder, "bert")
    config = transformers.AutoConfig.from_pretrained(model or folder, id2label=dict(enumerate(_CLASSES)))
    transformers.AutoTokenizer.from_pretrained(model or folder).save_pretrained(folder)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    _describe(folder, task="text-classification", classes=_CLASSES, max_length=512)


def write_chat_run(folder: Path, model: str | None, *, with_weights: bool) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model) if model else _chat_tokenizer()
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    sizes |= {"num_key_value_heads": 3, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.from_pretrained(model) if model else transformers.LlamaConfig(**sizes)
    tokenizer.save_pretrained(folder)
    (transformers.AutoModelForCausalLM.from_config(config) if with_weights else config).save_pretrained(folder)
    _describe(folder, task="sft", max_length=2048)


def _chat_tokenizer():
    import tokenizers
    import transformers

    from benchmarks.chat.__main__ import MARKED_CHATML

    backend, special = tokenizers.ByteLevelBPETokenizer(), ["<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator((answer for _, answer in exchanges(None)), special_tokens=special, show_progress=False)
    tokens = {"eos_token": special[1], "pad_token": special[1], "chat_template": MARKED_CHATML}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **tokens)


def write_image_run(folder: Path) -> None:
    import safetensors.torch
    import timm

    folder.mkdir()
    model = timm.create_model(_IMAGE_MODEL, num_classes=len(_CLASSES))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    view = timm.data.resolve_model_data_config(model)
    sizes = {"image_size": view["input_size"][1], "centre_crop": view["crop_pct"]}
    _describe(
        folder,
        task="image-classification",
        model=_IMAGE_MODEL,
        classes=_CLASSES,
        mean=view["mean"],
        std=view["std"],
        **sizes,
    )


def copy_runs(run: Path, folder: Path, count: int) -> None:
    for number in range(count):
        shutil.copytree(run, folder / str(number), ignore=shutil.ignore_patterns("checkpoints", "*.safetensors"))


def _describe(folder: Path, **description: object) -> None:
    (folder / "model.json").write_text(json.dumps({"format": 1} | description))
    (folder / "settings.json").write_text(json.dumps({"format": 1}))
