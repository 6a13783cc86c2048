"""What the emulator adds to CUDA's rules: it exposes races, counts, and can be any of several machines."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from tests.emulator.machine import Machine, is_emulated
from tests.gpu.support import counted, run_python
from tests.runtime.training import RUNTIME

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not is_emulated(), reason="tests the emulator itself")]


def test_a_download_arrives_only_when_waited_for():
    copied = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert copied.isnan().all()
    torch.cuda.synchronize()
    assert copied.tolist() == [1, 1]


def test_a_captures_results_are_nan_until_a_replay():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
    assert doubled.isnan().all()


def test_a_replay_rounds_as_autograds_thread_does_after_the_thread_count_has_changed():
    torch.manual_seed(0)
    weight = torch.randn(8, 8, 3, 3, device="cuda", requires_grad=True)
    images, graph = torch.randn(32, 8, 16, 16, device="cuda"), torch.cuda.CUDAGraph()

    def gradient():
        return torch.autograd.grad(functional.conv2d(images, weight).square().sum(), weight)[0]

    gradient()  # autograd's thread takes the count that it first finds
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        eager = gradient()
        with torch.cuda.graph(graph):
            replayed = gradient()
        graph.replay()
    finally:
        torch.set_num_threads(threads)
    assert replayed.equal(eager)


def test_a_real_kernel_is_never_skipped(capfd):
    with pytest.raises(RuntimeError, match="not supported"):
        torch.cuda._sleep(1)
        torch.ones(1, device="cuda").item()
    assert "a real kernel was launched" in capfd.readouterr().err


def test_launches_syncs_and_copies_are_counted():
    x = torch.ones(3, 5, device="cuda")
    found = counted(lambda: (x.T @ x + torch.ones(5).cuda()).sum().item())
    assert (found.launches, found.syncs, found.uploads, found.downloads, found.flops) == (3, 2, 1, 1, 2 * 5 * 3 * 5)


def test_flops_are_those_of_torchs_counter():
    from torch.utils.flop_counter import FlopCounterMode

    def step():
        images = torch.ones(2, 4, 8, 8, device="cuda", requires_grad=True)
        maps = torch.nn.ConvTranspose2d(6, 4, 2, 2).cuda()(torch.nn.Conv2d(4, 6, 3).cuda()(images))
        tokens = torch.nn.Linear(12, 16).cuda()(maps)
        (functional.scaled_dot_product_attention(tokens, tokens, tokens) @ tokens.mT).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert counted(step).flops == counter.get_total_flops()


def test_a_replay_counts_the_attention_of_its_own_sequences():
    q, graph = torch.ones(12, 2, 8, dtype=torch.half, device="cuda"), torch.cuda.CUDAGraph()
    bounds = torch.tensor([0, 6, 12], dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph):
        torch.ops.aten._flash_attention_forward(q, q, q, bounds, bounds, 12, 12, 0.0, True, False)
    bounds[1] = 2
    found = counted(graph.replay)
    assert (found.replays, found.replayed_launches, found.flops) == (1, 1, 4 * 2 * 8 * (2 * 3 + 10 * 11) // 2)


@pytest.mark.ci
def test_a_compiled_model_gives_the_eager_values():
    model, x = torch.nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda")
    torch.testing.assert_close(torch.compile(lambda x: model(x).relu(), fullgraph=True)(x), model(x).relu())


@pytest.mark.ci
def test_a_child_gets_the_machine_that_is_chosen():
    script = "import pynvml, torch; pynvml.nvmlInit(); card = torch.cuda.get_device_properties(1)\n"
    script += (
        "print(torch.cuda.device_count(), card.name, card.total_memory >> 20, pynvml.nvmlSystemGetDriverVersion())"
    )
    result = run_python("-c", script, **Machine(gpu="t4", count=2, mib=2000, driver="590.44").variables())
    assert result.stdout == "2 Tesla T4 2000 590.44\n", result.stderr


@pytest.mark.ci
@pytest.mark.parametrize(
    ("machine", "words"), [(Machine(driver="470.57"), "is too old"), (Machine(gpu="v100"), "no kernel image")]
)
def test_the_wheel_refuses_an_old_machine(machine, words):
    if machine.gpu == "v100" and torch.version.cuda < "13":
        pytest.skip("CUDA 12 has kernels for a V100")
    assert words in run_python("-c", "import torch; torch.ones(1, device='cuda')", **machine.variables()).stderr


RANK = """
import sys, torch, torch.distributed as dist, cuda_emulator
rank = int(sys.argv[1])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", f"file://{sys.argv[2]}", rank=rank, world_size=2)
x, both = torch.full([4], 1.0 + rank, device="cuda"), torch.empty(8, device="cuda")
dist.all_gather_into_tensor(both, x)
dist.all_reduce(x)
print(both[::4].tolist(), x[0].item(), cuda_emulator.counts().exchanged_bytes)
dist.all_reduce(x[: 1 + rank])
"""


@pytest.mark.ci
def test_ranks_exchange_and_fail_when_they_disagree(tmp_path):
    environment = os.environ | Machine(count=2).variables()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path / "store"], env=environment, **pipes)
        for rank in "01"
    ]
    for output, errors in [rank.communicate() for rank in ranks]:
        assert output == f"[1.0, 2.0] 3.0 {32 + 2 * 16}\n", errors
        assert "bytes meets all-reduce of" in errors


MIXED = """
import os, pytest, torch

@pytest.mark.gpu
def test_a_failure():
    assert torch.ones(2, device="cuda").sum().item() == 3

@pytest.mark.gpu
def test_a_crash():
    os._exit(7)

def test_no_gpu():
    assert not torch.cuda.is_available()

@pytest.mark.xdist_group("any")
@pytest.mark.gpu(count=2)
def test_two_gpus():
    assert torch.cuda.device_count() == 2
"""


@pytest.mark.ci
def test_a_mixed_run_under_xdist_gives_only_gpu_tests_a_gpu_and_survives_their_faults(tmp_path):
    (tmp_path / "conftest.py").write_text("from tests.emulator.plugin import pytest_configure")
    (tmp_path / "test_mixed.py").write_text(MIXED)
    environment = {name: os.environ[name] for name in ("PATH", "TMPDIR", "CUDA_EMU_CACHE") if name in os.environ}
    environment["PYTHONPATH"] = str(RUNTIME.parent)
    command = [sys.executable, "-m", "pytest", "-n1", "--dist=loadgroup", "-omarkers=gpu"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 failed, 2 passed" in output, output
    assert "assert 2.0 == 3" in output and "ended with status 7" in output
