"""The main jobs on emulated GPUs, inside the images that users get: as an ordinary user, and with no network."""

import random
import signal
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest

from tests.faults.runs import Folder, wait_until
from tests.runtime.chat import chat_model, write_chats, write_preferences
from tests.runtime.inference.runs import text_run
from tests.runtime.training import write_images
from tests.support.commands import CHECKOUT, call, inspect, torchkiln

pytestmark = [pytest.mark.release, pytest.mark.timeout(3600)]

# A T4 trains in fp16, and has no FlashAttention.
MACHINES = {"535.104.05": "4090", "570.133.20": "t4", "580.65.06": "h100"}
CHAT = ["--data=/data/chats.jsonl", "--model=/data/llama", "--lr=0.02", "--max-steps=30"]
DPO = ["--data=/data/pairs.jsonl", "--model=/data/llama", "--lr=0.01", "--max-steps=6", "--sample-answers=0"]
SCRIPT = """
import torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained("/data/llama", device_map="cuda")
ids = torch.arange(16, device="cuda")[None]
model.train()(ids, labels=ids).loss.backward()
print("generated", model.eval().generate(ids, min_new_tokens=4, max_new_tokens=4).shape[1], "on", model.device)
"""
PLAIN_LOOP = """
import torch

torch.manual_seed(0)
layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 2)]
model, images = torch.nn.Sequential(*layers).cuda(), torch.randn(64, 3, 8, 8)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, (images.mean((1, 2, 3)) > 0).long()), 16)
for epoch in range(8):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
"""
RANKS = """
import psutil, torch

torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
if not torch.distributed.get_rank():
    addresses = {each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}
    open("listening", "w").write(" ".join(addresses))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@cache
def image_of(cell):
    return torchkiln("build", cell, "--json").json()[0]["tag"]


@dataclass(frozen=True)
class Container:
    image: str
    data: Path
    workspace: Path
    machine: tuple[str, ...] = ()
    """The emulator's options. With none, there is no GPU."""

    def command(self, *words):
        folders = {"/data:ro": self.data, "/workspace": self.workspace, "/emulator:ro": CHECKOUT / "tests/emulator"}
        folders["/emulator-cache"] = self.data.with_name("emulator-cache")
        options = ["--rm", "-i", "--network=none", "--user=12345", "--shm-size=1g", "-eCUDA_EMU_CACHE=/emulator-cache"]
        options += [f"--volume={path}:{place}" for place, path in folders.items()]
        if not self.machine:
            return ["docker", "run", *options, self.image, *words]
        emulated = ["/emulator", *self.machine, "--", *inspect(self.image)["Config"]["Entrypoint"]]
        return ["docker", "run", *options, "--entrypoint=python", self.image, *emulated, *words]

    def run(self, *words, typed=""):
        result = call(*self.command(*words), stdin=typed).ok()
        assert "Warning" not in result.err, result.err  # Python's, which a user cannot act on
        assert "leaked" not in result.err, result.err
        return result

    def train(self, *flags):
        summary = self.run("train", "--out=run", "--json", *flags).json()
        assert (summary["status"], summary["plan"]["device"]["value"]) == ("done", "cuda:0" if self.machine else "cpu")
        return summary

    def with_options(self, *options):
        return replace(self, machine=(*self.machine, *options))

    @property
    def folder(self):
        return Folder(self.workspace / "run")

    def losses(self):
        return [step["loss"] for step in self.folder.events("step")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    (root / "emulator-cache").mkdir()
    (root / "emulator-cache").chmod(0o777)
    write_images((folder := root / "data") / "photos", each=16)
    chat_model(folder / "llama", dtype="bfloat16", hidden_size=64, num_hidden_layers=3)
    tokenizer = folder / "llama/tokenizer_config.json"  # under the name that Transformers 4 knows too
    tokenizer.write_text(tokenizer.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    write_chats(folder / "chats.jsonl")
    write_preferences(folder / "pairs.jsonl")
    text_run(folder / "bert", "text-classification")
    rng = random.Random(0)
    rows = [f"{' '.join(rng.choices(words, k=rng.randint(3, 9)))},{words}" for words in ["abc", "xyz"] * 40]
    (folder / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    (folder / "script.py").write_text(SCRIPT)
    (folder / "loop.py").write_text(PLAIN_LOOP)
    call("chmod", "-R", "a+rX", folder).ok()
    return folder


@pytest.fixture
def workspace(daemon, tmp_path):
    tmp_path.chmod(0o777)
    return tmp_path


@pytest.fixture(scope="module", params=MACHINES)
def driver(request):
    return request.param


@pytest.fixture
def container(driver, data, workspace):
    cell = torchkiln("pick", "--gpu", MACHINES[driver], "--driver", driver).ok().out.strip()
    return Container(image_of(cell), data, workspace, ("--gpu", MACHINES[driver], "--driver", driver))


def test_the_full_check_passes(container):
    report = container.with_options("--count=2").run("kiln", "check", "--full", "--json").json()
    findings = [each for each in report["findings"] if each["check"] != "cpu"]  # the host may have few
    assert not [each for each in findings if each["level"] in ("warning", "error")]
    assert {"transformers", "collective"} <= {each["check"] for each in findings if each["level"] == "ok"}


def test_images_are_classified_scored_and_predicted(container):
    summary = container.train("--data=/data/photos", "--model=small-cnn", "--batch-size=8", "--cuda-graphs=on")
    assert summary["val_accuracy"] == 1
    assert summary["plan"]["cuda_graphs"]["value"] is (summary["plan"]["precision"]["value"] == "bf16")
    assert container.run("kiln", "eval", "run", "--data=/data/photos", "--json").json()["accuracy"] == 1
    assert container.run("kiln", "predict", "run", "/data/photos/red/0.png", "--json").json()[0]["label"] == "red"


def test_texts_are_classified_and_predicted(container):
    flags = ["--data=/data/reviews.csv", "--model=/data/bert", "--batch-size=16", "--lr=0.02", "--epochs=10"]
    assert container.train(*flags)["val_accuracy"] == 1
    predicted = container.run("kiln", "predict", "run", "a b c", "z y x", "--json").json()
    assert [each["label"] for each in predicted] == ["abc", "xyz"]


def test_a_lora_learns_to_answer_in_a_chat(container):
    container.train(*CHAT, "--lora")
    assert container.run("kiln", "chat", "run", typed="abc?\n").out == "yes\n"


def test_a_qlora_learns_to_answer(container):
    container.train(*CHAT, "--quantize=nf4", "--sample-answers=0")
    assert container.run("kiln", "predict", "run", "abc?").out == "yes\n"


def require_dpo_to_learn(container, *flags):
    container.train(*DPO, *flags)
    first, *_, last = container.losses()
    assert first == pytest.approx(0.693, abs=0.01)  # the model is its own reference
    assert last < 0.6


def test_dpo_learns(container):
    require_dpo_to_learn(container)


@pytest.mark.parametrize("strategy", ["--no-fsdp", "--fsdp"])
def test_two_gpus_stop_and_resume(container, strategy):
    two, flags = container.with_options("--count=2"), [*CHAT, "--lr=0.005", strategy]
    with subprocess.Popen(two.command("train", "--out=run", *flags), stdin=subprocess.DEVNULL) as process:
        wait_until(lambda: two.folder.steps() or process.poll() is not None, "a step")
        process.terminate()  # Docker passes it on
    assert process.returncode == 128 + signal.SIGTERM
    summary = two.train(*flags)
    (resumed,) = two.folder.events("resume")
    assert (0 < resumed["step"] < 30, two.folder.steps()) == (True, list(range(1, 31)))
    assert [start["ranks"] for start in two.folder.events("start")] == [2, 2]
    assert [each["after"] for each in summary["answers"]] == ["yes"] * 3


def test_a_users_transformers_script_runs(container):
    assert "generated 20 on cuda:0" in container.run("train", "/data/script.py").out


def test_inductor_and_triton_compile(container):
    """Their kernels cannot run here, so it is the toolchain that is tested: Triton's launcher, ptxas and g++."""
    compiling = container.with_options("--gpu=4090", "--counting", "--inductor")
    compiling.run("python", "-Wignore", "/emulator/check_toolchain.py")  # Triton warns a kernel's author
    summary = compiling.train(*CHAT, "--lora", "--max-steps=2", "--compile=on", "--sample-answers=0")
    assert summary["plan"]["compile"]["value"] is True, summary["plan"]["compile"]


def test_dpo_with_nf4_on_the_oldest_torch_that_trains(data, workspace):
    require_dpo_to_learn(Container(image_of("2.4.1-cuda12.1"), data, workspace), "--quantize=nf4")


@pytest.mark.parametrize(
    ("cell", "machine", "flags"),
    [
        ("2.6.0-cuda12.4", (), []),
        ("2.6.0-cuda12.4", ("--gpu=a100", "--count=2", "--driver=550.54.15"), ["--lora"]),
        ("2.10.0-cuda12.8", (), []),
    ],
    ids=["2.6 on a CPU", "2.6 on GPUs", "2.10 on a CPU"],
)
def test_fsdp_on_an_older_torch_trains_as_one_process_does(data, workspace, cell, machine, flags):
    """Unlike Adam, SGD shows a gradient of the wrong scale."""
    container, curves = Container(image_of(cell), data, workspace, machine), []
    same = [*CHAT, "--optimizer=sgd", "--lr=0.1", "--max-grad-norm=0", "--max-steps=4", "--fresh", *flags]
    for ranks in (["--nproc-per-node=1"], ["--nproc-per-node=2", "--fsdp"]):
        container.train(*same, *ranks)
        curves.append(container.losses())
    assert curves[0][-1] < 0.9 * curves[0][0]
    assert curves[1] == pytest.approx(curves[0], rel=0.02)


@pytest.mark.parametrize("cell", ["2.14.1-cuda13.0", "2.6.0-cuda12.4", "2.4.1-cuda12.1"])
def test_a_script_is_watched_and_tuned(data, workspace, cell):
    container, curves = Container(image_of(cell), data, workspace, ("--gpu=a100", "--driver=580.65.06")), []
    for name, flags in (("plain", []), ("tuned", ["--optimize", "--precision=bf16"])):
        container.run("train", f"--out={name}", *flags, "/data/loop.py")
        curves.append([step["loss"] for step in Folder(workspace / name).events("step")])
    assert len(curves[0]) == 32 and curves[0][-1] < 0.5 * curves[0][0]
    assert curves[1] == pytest.approx(curves[0], abs=0.03) and curves[1] != curves[0]


@pytest.mark.parametrize("cell", ["2.14.1-cuda13.0", "2.4.1-cuda12.1"])
def test_a_scripts_ranks_meet_on_loopback(data, workspace, cell):
    (workspace / "ranks.py").write_text(RANKS)
    Container(image_of(cell), data, workspace).run("train", "--out=run", "--torchrun", "--nproc-per-node=2", "ranks.py")
    assert (workspace / "listening").read_text() == "127.0.0.1"
