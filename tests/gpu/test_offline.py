"""Nothing is fetched that the user did not name. The Hub is a server on loopback, which records each request."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from kiln.system.environment import NO_HUB_KERNELS
from tests.gpu.support import run_python
from tests.runtime.builtin_tasks import settings_for
from tests.runtime.chat import chat_model, write_chats
from tests.runtime.tasks.hubs import server  # noqa: F401

pytestmark = pytest.mark.gpu

LOADED_FIRST = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
import kiln
model = kiln.prepare(model, kiln.get_plan(model))
ids = torch.ones(1, 8, dtype=torch.long, device="cuda")
model.train()(ids, labels=ids).loss.backward()
print(model.eval()(ids).logits.device)
"""
CHECK = """
from kiln.system import environment, machine
from kiln.system.checks.full import check_transformers
environment.prepare()
print(check_transformers(machine.probe()))
"""


@pytest.fixture
def online(server, tmp_path, monkeypatch):  # noqa: F811
    """Runs Python as on a machine that reaches the Hub, with nothing turned off beforehand."""
    for name in NO_HUB_KERNELS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **variables):
        hub = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
        result = run_python(*map(str, arguments), **hub, **variables)
        assert (result.returncode, server.requests) == (0, []), result.stderr
        return result.stdout

    return run


@pytest.mark.ci
def test_a_classifier_trains_and_predicts(online, tmp_path):
    asked = settings_for("text-classification", tmp_path)
    trained = online("-m", "kiln", "train", "--data", asked.data, "--model", asked.model, "--out=run", "--json")
    assert json.loads(trained)["plan"]["device"]["value"] == "cuda:0"
    assert online("-m", "kiln", "predict", "run", "a b c")


@pytest.mark.release
def test_a_chat_model_whose_config_names_a_kernel_trains_answers_and_is_scored(online, tmp_path):
    config = Path(chat_model(tmp_path / "model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "flash_attention_2"}))
    flags = ["--data", write_chats(tmp_path / "d.jsonl"), "--model=./model", "--lora", "--no-merge", "--max-steps=2"]
    online("-m", "kiln", "train", *flags, "--out=run")
    assert online("-m", "kiln", "predict", "run", "abc?")
    assert "loss" in online("-m", "kiln", "eval", "run", "--data=d.jsonl")


@pytest.mark.release
def test_a_model_that_was_loaded_before_kiln_was_imported(online, tmp_path):
    assert online("-c", LOADED_FIRST, chat_model(tmp_path / "model")).endswith("cuda:0\n")


@pytest.mark.release
def test_the_full_check_notices_hub_kernels(online):
    pytest.importorskip("kernels")
    assert online("-c", CHECK).startswith("ok: ")
    assert re.match(r"warning: .* tried to reach 127\.0\.0\.1", online("-c", CHECK, USE_HUB_KERNELS="1"))


@pytest.mark.ci
def test_every_kernel_that_a_model_or_bitsandbytes_loads_by_itself_is_turned_off(online):
    """These calls ignore USE_HUB_KERNELS. bitsandbytes makes its own on import, on a CPU with AVX-512 bf16."""
    pytest.importorskip("kernels")
    models, bitsandbytes = (Path(find_spec(name).origin).parent for name in ("transformers", "bitsandbytes"))
    files = [*models.glob("models/*/modeling_*.py"), bitsandbytes / "backends/cpu/ops.py"]
    names = {name for file in files for name in re.findall(r'get_kernel\(\s*"([^"]+)"', file.read_text("utf-8"))}
    assert "kernels-community/quantization-bitsandbytes" in names
    script = "import sys, kernels, pytest, kiln.system.environment as e; e.prepare()\n"
    script += "for name in sys.argv[1:]: pytest.raises(Exception, kernels.get_kernel, name, version=1)"
    online("-c", script, *names)
