"""Finished runs of tiny random models, and a way to call the command line in this process."""

import json
import string
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from kiln.cli import main
from kiln.system import environment
from kiln.tasks.models import find_architecture
from tests.runtime.training import run_train

CLASSES = ["bad", "good", "还行"]
WORDS = ["[PAD]", "[UNK]", "[END]", *string.ascii_lowercase]


def kiln(capture, *arguments):
    """The exit status, standard output and standard error."""
    capture.readouterr()
    if arguments[0] == "train":  # it forks
        result = run_train(*arguments[1:], cwd=Path.cwd())
        return result.returncode, result.stdout, result.stderr
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["kiln", *map(str, arguments)])
        patch.setattr(environment, "prepare", lambda: None)  # it would change this process's variables
        main()
    return ending.value.code or 0, *capture.readouterr()


def describe(folder: Path, description: dict, **settings) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "model.json").write_text(json.dumps({"format": 1} | description))
    (folder / "settings.json").write_text(json.dumps({"format": 1} | settings))
    return folder


def image_run(folder: Path, name: str = "small-cnn", model=None) -> Path:
    model = model or find_architecture(name, pretrained=False).build(len(CLASSES), 32)
    preprocessing = {"image_size": 32, "centre_crop": 0.875, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    describe(folder, {"task": "image-classification", "model": name, "classes": CLASSES} | preprocessing)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def text_run(folder: Path, task: str, positions: int = 32) -> Path:
    """A text run whose vocabulary is the lowercase letters."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pairs = {"single": "$A", "pair": "$A [END] $B:1", "special_tokens": [("[END]", 2)]}
    words.post_processor = tokenizers.processors.TemplateProcessing(**pairs)
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[END]"}
    inputs = ["input_ids", *["token_type_ids"] * (task != "causal-lm"), "attention_mask"]
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=inputs, **special).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": positions}
    sizes |= {"vocab_size": len(WORDS), "initializer_range": 0.5, "pad_token_id": 0}
    description = {"task": task, "model": "someone/tiny", "max_length": 16}
    if task == "causal-lm":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=2, eos_token_id=2, **sizes))
        model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    else:
        config = transformers.BertConfig(intermediate_size=16, num_labels=len(CLASSES), **sizes)
        model, description["classes"] = transformers.BertForSequenceClassification(config), CLASSES
    model.save_pretrained(folder)
    return describe(folder, description)
