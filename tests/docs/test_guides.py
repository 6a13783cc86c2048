"""Runs the guides' commands on small data. Tiny random models stand in for the hub's, in a cache of their own."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import typer

from kiln.cli import kiln_app
from kiln.settings.declaration import DECLARATIONS
from kiln.settings.specs import DEFAULT_LANGUAGE_MODEL, DEFAULT_TEXT_MODEL
from tests.docs.pages import GUIDES, PAGES, ROOT, blocks_of, calls_in
from tests.runtime.chat import byte_tokenizer, chat_model, write_chats, write_preferences
from tests.runtime.conftest import no_outside_settings  # noqa: F401
from tests.runtime.inference.runs import text_run
from tests.runtime.training import run_to_end, write_images
from tests.support.forkserver import KILN
from torchkiln.cli import app as builder_app

PARSERS = {"kiln": typer.main.get_command(kiln_app()), "torchkiln": typer.main.get_command(builder_app)}
# A flag in a guide beats these.
SMALL_RUN = {"KILN_MAX_STEPS": "2", "KILN_BATCH_SIZE": "4", "KILN_DRY_STEPS": "2"}
# All guides together take ten minutes of one core.
IN_CI = {"first-run", "rented-gpu", "building", "datasets", "text-classification", "chat", "own-commands"}


def name_of(page):
    return str(page.relative_to(ROOT))


def cached(home, name):
    repository, revision = home / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    (snapshot := repository / "snapshots" / revision).mkdir(parents=True)
    return snapshot


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    weights = cached(home, timm.get_pretrained_cfg("resnet18").hf_hub_id) / "model.safetensors"
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), weights)
    for objective, name in (("classification", DEFAULT_TEXT_MODEL), ("causal-lm", DEFAULT_LANGUAGE_MODEL)):
        folder = text_run(cached(home, name), objective, positions=1024)
        for file in ("model.json", "settings.json"):
            (folder / file).unlink()
    chat_model(cached(home, "Qwen/Qwen3-8B"), "qwen3")
    chat_model(cached(home, "HuggingFaceTB/SmolLM2-135M"), tokenizer=byte_tokenizer(None, "<eos>"))
    return home


@pytest.fixture
def folder(tmp_path):
    shutil.copy(write_images(tmp_path / "pets", each=4) / "red/0.png", tmp_path / "new.jpg")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    texts = [f"{chr(97 + row % 26)} {chr(97 + row // 26)} c d" for row in range(600)]
    rows = [f"{text},{('bad', 'good')[row % 2]}" for row, text in enumerate(texts[:40])]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    (tmp_path / "more.csv").write_text("\n".join(["text,label", *(f"again {row}" for row in rows)]))
    (tmp_path / "test.csv").write_text("\n".join(["id,text,label", *(f"{at},x {row}" for at, row in enumerate(rows))]))
    pairs = [f"{text},{text} e,{row / 8}" for row, text in enumerate(texts[:40])]
    (tmp_path / "similarity.csv").write_text("\n".join(["sentence1,sentence2,score", *pairs]))
    named = [f"{path.parent.name}/{path.name},{path.parent.name}" for path in sorted(tmp_path.glob("pets/*/*"))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *named]))
    (tmp_path / "corpus.txt").write_text("\n\n".join(texts))
    write_chats(tmp_path / "chats.json")
    write_preferences(tmp_path / "preferences.json")
    return tmp_path


def commands_of(block):
    """Plain calls of the runtime start faster without a shell."""
    calls = [shlex.split(line, comments=True) for line in block.lines()]
    if all(words[0] in ("train", "kiln") and not re.search(r"[$*~|&;<>`]", " ".join(words)) for words in calls):
        return [[*KILN, *words[words[0] == "kiln" :]] for words in calls]
    return [["bash", "-euo", "pipefail", "-c", block.text]]


def with_tier(page):
    return pytest.param(page, marks=pytest.mark.ci if page.stem in IN_CI else pytest.mark.release, id=name_of(page))


@pytest.mark.parametrize("page", [with_tier(page) for page in GUIDES if any(it.is_run for it in blocks_of(page))])
def test_a_guides_commands_run_in_order(page, folder, hub_cache):
    variables = {"HF_HOME": str(hub_cache), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **SMALL_RUN}
    variables |= {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "WANDB_MODE": "offline"}
    for block in blocks_of(page):
        if block.file:
            (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (folder / block.file).write_text(block.text)
        for command in commands_of(block) if block.is_run else ():
            result = run_to_end(command, cwd=folder, **variables)
            assert result.returncode == 0, f"{shlex.join(command)}\n{result.stdout}{result.stderr}"


def parse(words):
    """Raises for an unknown command or flag, or a setting's bad value."""
    words = ["kiln", *words] if words[0] == "train" else words
    command, words = PARSERS[words[0]], words[1:]
    context = None
    while True:
        context = command.context_class(command, parent=context, **command.context_settings)
        options, words, _ = command.make_parser(context).parse_args(list(words))
        for param in command.params:
            value = options.get(param.name)
            if param.rich_help_panel and isinstance(value, str) and "$" not in value:
                DECLARATIONS[param.name].kind.parse(value)
        if not words or not hasattr(command, "commands"):
            return
        command, words = command.commands[words[0]], words[1:]


def test_every_command_in_the_manual_has_real_flags():
    blocks = [(page, block) for page in PAGES for block in blocks_of(page) if block.language == "sh"]
    calls = [(page, call) for page, block in blocks for line in block.lines() for call in calls_in(line)]
    refused = []
    for page, call in calls:
        try:
            parse(call)
        except Exception as error:
            refused.append(f"{name_of(page)}: {shlex.join(call)}: {error!r}")
    assert calls
    assert refused == []


@pytest.mark.parametrize("line", ["srun train --lrr 1", "kiln runs logs -x r", "torchkiln run -- train --epochs x"])
def test_a_wrong_command_would_be_found(line):
    with pytest.raises(Exception, match=r"No such option|could not convert"):
        parse(calls_in(line)[-1])
