"""The emulator's counting mode, and the real Inductor and Triton in it."""

import resource
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from tests import emulator
from tests.emulator.machine import Machine, is_emulated
from tests.gpu.support import counted, run_python

pytestmark = [
    pytest.mark.gpu(gpu="h100", counting=True),
    pytest.mark.skipif(not is_emulated(), reason="tests the emulator itself"),
]

TOOLCHAIN = Path(emulator.__file__).with_name("check_toolchain.py")
STEP = """
import cuda_emulator, timm, torch, transformers
with torch.device("cuda"):
    resnet = timm.create_model("resnet18").to(memory_format=torch.channels_last)
    images = torch.randn(16, 3, 64, 64).to(memory_format=torch.channels_last)
    bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1))
    tokens = torch.ones(4, 32, dtype=torch.long)
optimizer = torch.optim.AdamW([*resnet.parameters(), *bert.parameters()], fused=True)
for _ in range(2):
    with torch.autocast("cuda", torch.bfloat16):
        loss = resnet(images).logsumexp(1).mean() + bert(tokens, tokens.tril()).pooler_output.sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(*cuda_emulator.counts(), torch.cuda.max_memory_allocated())
"""


@pytest.mark.release
def test_the_counts_and_the_peak_are_those_of_the_computing_mode():
    results = [run_python("-c", STEP, **Machine(counting=counting).variables()) for counting in (False, True)]
    computed, skipped = ([*map(int, result.stdout.split())] for result in results)
    assert computed and skipped[:-1] == computed[:-1], [result.stderr for result in results]
    assert skipped[-1] == pytest.approx(computed[-1], rel=0.001)


@pytest.mark.ci
def test_a_model_that_fills_the_card_takes_little_of_the_hosts_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = nn.Sequential(*(nn.Linear(16384, 16384, device="cuda") for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(1024, 16384, device="cuda")).sum().backward()
    optimizer.step()
    assert torch.cuda.memory_allocated() > 64 * 2**30
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # KiB
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(20 * 2**30, dtype=torch.uint8, device="cuda")


@pytest.mark.ci
def test_integers_masks_and_small_floats_are_real():
    places = torch.arange(2**23, device="cuda")
    assert (places % 4 == 0).sum().item() == 2**21
    assert (torch.full([200, 200], 2.0, device="cuda") @ torch.ones(200, device="cuda")).unique().tolist() == [400]


@pytest.mark.ci
def test_a_skipped_result_is_zero_whatever_its_memory_held_also_in_a_replay():
    ones, graph = torch.ones(2**23, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = torch.full([2**23], -1, dtype=torch.int32, device="cuda").data_ptr()  # NaN as floats
        doubled = ones * 2
    graph.replay()
    assert doubled.data_ptr() == first and doubled[1:].eq(0).all()


@pytest.mark.ci
def test_the_clock_tells_work_that_the_host_limits_from_work_that_the_device_does():
    def gain_from_a_graph(size):
        def step():
            for _ in range(100):
                x @ x

        def seconds(act):
            torch.cuda.synchronize()
            start = time.perf_counter()
            act()
            torch.cuda.synchronize()
            return time.perf_counter() - start

        x, graph = torch.ones(size, size, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        assert counted(graph.replay).flops == 100 * 2 * size**3
        return seconds(step) / seconds(graph.replay)

    assert gain_from_a_graph(16) > 4 and gain_from_a_graph(8192) == pytest.approx(1, abs=0.01)


@pytest.mark.release
def test_inductor_and_triton_compile_and_their_launches_are_counted():
    result = run_python(TOOLCHAIN, **Machine(counting=True, inductor=True).variables())
    assert result.returncode == 0, result.stderr


@pytest.mark.release
def test_the_computing_mode_refuses_a_triton_kernel():
    result = run_python(TOOLCHAIN, **Machine(inductor=True).variables())
    assert result.returncode and "a real kernel was launched" in result.stderr, result.stderr
