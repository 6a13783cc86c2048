"""Two GPUs: DDP, FSDP and NCCL."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.emulator.machine import Machine, is_emulated
from tests.faults.runs import Run
from tests.gpu.support import run_python
from tests.runtime.chat import chat_model, write_chats, write_preferences
from tests.runtime.training import RUNTIME, read_json, run_train

pytestmark = [pytest.mark.gpu(gpu="4090", count=2), pytest.mark.timeout(900)]

_GRADIENTS = ["chat_gradients", "lora_gradients", "batch_norm_gradients", "in_place_gradients", "branch_gradients"]


@pytest.fixture(scope="module", autouse=True)
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """By the name of its case in tests/gpu/ranks.py."""
    folder = tmp_path_factory.mktemp("ranks")
    cases = ["probe_against_ddp", "resumed_shards", "sharded_step", "compiled_blocks"]
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    paths = os.pathsep.join(map(str, (RUNTIME, RUNTIME.parent)))
    result = run_python(*launch, "-m", "tests.gpu.ranks", folder, *cases, *_GRADIENTS, PYTHONPATH=paths)
    assert result.returncode == 0, result.stderr
    return {path.stem: read_json(path) for path in folder.glob("0/*.json")}


@pytest.mark.ci
@pytest.mark.parametrize("case", _GRADIENTS)
def test_fsdp_gives_the_gradients_of_ddp_without_a_warning(measured, case):
    assert measured[case] == {"error": pytest.approx(0, abs=0.02), "warnings": []}


@pytest.mark.ci
def test_fsdp_moves_eight_bytes_a_parameter_and_keeps_no_whole_copy(measured):
    assert measured["sharded_step"] == {"moved": pytest.approx(7.9, abs=0.1), "unsharded_copies": 0}


@pytest.mark.ci
def test_fsdp_compiles_one_checkpointed_block_for_all_and_the_scorer(measured):
    assert measured["compiled_blocks"] == {"error": pytest.approx(0, abs=0.05), "graphs": 2, "graph_breaks": []}


@pytest.mark.ci
def test_resuming_takes_no_more_gpu_memory_than_adams_shards(measured):
    assert measured["resumed_shards"] == {"equal": True, "bytes_per_own_parameter": pytest.approx(8, rel=0.05)}


@pytest.mark.ci
def test_the_memory_probe_counts_ddps_buckets(measured):
    assert measured["probe_against_ddp"] == {"ratio": pytest.approx(1, abs=0.05)}


@pytest.mark.release
def test_two_ranks_on_one_gpu_fail_once_with_nccls_own_words(tmp_path):
    (tmp_path / "task.py").write_text(
        "import torch\nfrom kiln.system.machine import Machine\nfrom tests.runtime.toy import Toy\n"
        "Machine.index_of = lambda self, device: 0\nclass OnOneGpu(Toy): pass\n"
    )
    result = run_train("--task=task.py", "--nproc-per-node=2", cwd=tmp_path, PYTHONPATH=str(RUNTIME.parent))
    assert (result.returncode, "restarting" in result.stderr) == (1, False), result.stderr
    assert "error: NCCL failed (ncclInvalidUsage: Duplicate GPU detected" in result.stderr


@pytest.mark.release
@pytest.mark.parametrize("launch", [[], ["--torchrun"]])
def test_a_script_gets_the_variables_for_an_old_driver(tmp_path, launch):
    if not is_emulated():
        pytest.skip("needs an old driver")
    script = "import json, os\nopen(os.environ.get('RANK', '0') + '.json', 'w').write(json.dumps(dict(os.environ)))"
    (tmp_path / "script.py").write_text(script)
    old = Machine(gpu="4090", count=2, driver="535.104.05").variables() | {"KILN_SKIP_CHECK": "1"}
    result = run_train(*launch, "script.py", cwd=tmp_path, NCCL_CUMEM_HOST_ENABLE="1", **old)
    assert result.returncode == 0, result.stderr
    seen = read_json(tmp_path / "0.json")
    assert (seen["NCCL_P2P_DISABLE"], seen["NCCL_CUMEM_HOST_ENABLE"]) == ("1", "1")


def chat_run(folder, name, *flags, write=write_chats, **variables):
    if not (model := folder / "model").exists():
        chat_model(model, dtype="bfloat16", tie_word_embeddings=True, num_hidden_layers=3)
        write(folder / "chats.jsonl")
    run = Run(folder, name)
    run.flags = ["--data=chats.jsonl", "--model", model, "--out", name, "--batch-size=6", "--lr=0.003", "--max-steps=6"]
    run.flags += flags
    run.variables = variables
    return run


def losses(run):
    return [step["loss"] for step in run.events("step")]


@pytest.mark.release
@pytest.mark.parametrize(
    ("write", "flags", "several"),
    [
        (write_chats, ["--lora", "--compile=on", "--gradient-checkpointing=on"], ["--micro-batch-size=2"]),
        (write_chats, ["--quantize=nf4"], ["--cuda-graphs=on"]),
        (write_chats, ["--ema=0.5"], ["--fsdp", "--micro-batch-size=2"]),
        (write_chats, ["--precision=fp16"], ["--fsdp"]),
        (write_preferences, [], []),
        (write_preferences, [], ["--fsdp", "--gradient-checkpointing=on"]),
    ],
    ids=["compiled LoRA", "QLoRA", "sharded", "sharded in fp16", "DPO", "sharded DPO"],
)
def test_two_gpus_train_as_one_does(tmp_path, write, flags, several):
    one, two = (chat_run(tmp_path, name, *flags, write=write) for name in ("one", "two"))
    one.finish("--nproc-per-node=1")
    assert "Warning" not in two.finish("--nproc-per-node=2", *several)
    assert losses(two) == pytest.approx(losses(one), rel=0.02)
    assert two.summary()["val_loss"] == pytest.approx(one.summary()["val_loss"], rel=0.02)


@pytest.mark.release
def test_a_run_resumes_from_ddp_to_fsdp_and_on_fsdp_exactly(tmp_path):
    same = ["--nproc-per-node=2", "--deterministic", "--max-steps=16"]
    whole, sharded, replicated = (chat_run(tmp_path, name, *same) for name in ("whole", "sharded", "replicated"))
    whole.finish("--fsdp")
    for run, first in ((sharded, ["--fsdp"]), (replicated, [])):
        with run.started(*first) as process:
            process.wait_for_steps(1)
            process.terminate()
            process.ends_with(128 + signal.SIGTERM)
        run.finish("--fsdp")
        assert 0 < run.events("resume")[0]["step"] < 16
    assert sharded.outcome() == whole.outcome()
    assert losses(replicated) == pytest.approx(losses(whole), rel=0.02)


@pytest.mark.release
def test_a_broken_compiler_does_not_end_a_sharded_run(tmp_path):
    caches = {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    real = Machine(gpu="4090", count=2, inductor=True).variables() if is_emulated() else {}
    run = chat_run(tmp_path, "run", "--fsdp", "--compile=on", CC="/bin/false", **caches, **real)
    assert "compiling failed, so the model runs in eager mode" in run.finish("--sample-answers=0")
    assert losses(run)[-1] < losses(run)[0]


SHARDED_TRAINER = """
import sys, torch, transformers
from kiln.integrations.transformers import KilnCallback

def trained(out, resume=None):
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": number % 2} for number in range(16)]
    options = dict(max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=0.01, report_to="none")
    wrapped = {"transformer_layer_cls_to_wrap": ["ViTLayer"]}
    model.get_input_embeddings = lambda: None  # accelerate would shard them twice
    args = transformers.TrainingArguments(out, fsdp=True, fsdp_config=wrapped, **options)
    transformers.Trainer(model, args, train_dataset=rows, callbacks=[KilnCallback()]).train(resume)

trained(*sys.argv[1:])
"""


@pytest.mark.release
def test_trainer_resumes_a_sharded_model_whose_weights_are_saved_under_older_names(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "a.py").write_text(SHARDED_TRAINER)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    ends = []
    for resume in ([], [tmp_path / "checkpoint-2"]):
        result = run_python(*launch, script, tmp_path, *resume)
        assert result.returncode == 0, result.stderr
        ends.append(load_file((tmp_path / "checkpoint-4").rename(tmp_path / f"end-{len(ends)}") / "model.safetensors"))
    torch.testing.assert_close(*ends)
