"""Rules of CUDA and of torch's kernels that the emulator keeps. On a real GPU, these compare the two."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu.support import run_python

pytestmark = pytest.mark.gpu

MIB = 2**20


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")


@pytest.fixture
def x():
    return torch.ones(4, device="cuda")


def network():
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 8, 3, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4))


def step_of(model, device, dtype=None, **options):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(16, 3, 8, 8, generator=generator).to(device)
    labels = torch.randint(4, (16,), generator=generator).to(device)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 0.01, fused=True, **options)
    scaler = torch.amp.GradScaler(device, 256, enabled=dtype == torch.float16)

    def step():
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            loss = functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


@contextmanager
def recorded_syncs():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield caught
    finally:
        torch.cuda.set_sync_debug_mode("default")


def each_of(*expressions):
    """A test gets the expression as a function of `x`."""
    return pytest.mark.parametrize("act", [eval(f"lambda x: {each}") for each in expressions], ids=expressions)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.005), (torch.bfloat16, 0.03), (torch.float16, 0.03)])
def test_losses_are_the_cpus(dtype, tolerance, ampere):
    on_cpu, on_gpu = step_of(network(), "cpu"), step_of(network(), "cuda", dtype)
    assert [on_gpu().item() for _ in range(8)] == pytest.approx([on_cpu().item() for _ in range(8)], abs=tolerance)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_is_the_cpus(backend, ampere):
    if backend == "CUDNN_ATTENTION" and torch.__version__ < "2.5":
        pytest.skip("needs torch 2.5")

    def run(*inputs):
        inputs = [each.requires_grad_() for each in inputs]
        output = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return [each.float().cpu() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))]

    inputs = torch.randn(3, 2, 2, 64, 64, generator=torch.Generator().manual_seed(0)).half()
    with sdpa_kernel(getattr(SDPBackend, backend)):
        found = run(*inputs.cuda())
    torch.testing.assert_close(found, run(*inputs.float()), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("window", [None, 5])
def test_packed_attention_is_each_sequences_own(window, ampere):
    q, k, v = torch.randn(3, 40, 4, 64, generator=torch.Generator().manual_seed(0)).half()
    k, v, bounds = k[:, :2], v[:, :2], torch.tensor([0, 9, 9, 40], dtype=torch.int32, device="cuda")
    limits = {"window_size_left": window, "window_size_right": 0} if window else {}
    inputs = q.cuda(), k.cuda(), v.cuda(), bounds, bounds, 31, 31, 0.0, True, False
    found = torch.ops.aten._flash_attention_forward(*inputs, **limits)[0]
    back, is_second = torch.arange(40)[:, None] - torch.arange(40), torch.arange(40) >= 9
    allowed = (back >= 0) & (back <= (window or 40)) & (is_second[:, None] == is_second)
    heads_first = (each.float().repeat_interleave(4 // each.shape[1], 1).transpose(0, 1) for each in (q, k, v))
    wanted = functional.scaled_dot_product_attention(*heads_first, allowed).transpose(0, 1)
    torch.testing.assert_close(found.float().cpu(), wanted, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("dtype", "key_heads", "is_masked", "backend"),
    [
        (torch.bfloat16, 4, False, "Flash"),
        (torch.bfloat16, 2, False, "Flash"),
        (torch.bfloat16, 4, True, "Efficient"),
        (torch.float32, 4, False, "Efficient"),
        (torch.float64, 4, False, None),
    ],
)
def test_the_attention_backend_without_cudnn(dtype, key_heads, is_masked, backend, ampere):
    if key_heads < 4 and torch.__version__ < "2.5":
        pytest.skip("needs torch 2.5")
    q = torch.ones(2, 4, 64, 64, dtype=dtype, device="cuda", requires_grad=True)
    mask = torch.ones(64, 64, dtype=torch.bool, device="cuda") if is_masked else None
    grouped = {"enable_gqa": True} if key_heads < 4 else {}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        output = functional.scaled_dot_product_attention(q, q[:, :key_heads], q[:, :key_heads], mask, **grouped)
    name = output.grad_fn.name()
    assert name == f"ScaledDotProduct{backend}AttentionBackward0" if backend else "ScaledDotProduct" not in name


@each_of(
    "x[0].item()",
    "x.tolist()",
    "x.cpu()",
    "bool(x.any())",
    "x.nonzero()",
    "x[[0]]",
    "x[x > 0]",
    "x.masked_select(x > 0)",
    "x.unique()",
    "x.long().bincount()",
    "x.equal(x + 1)",
    "x.repeat_interleave(x.long())",
    "x.new_tensor(1)",
    "torch.ones(4).cuda()",
    "x.index_put_([x > 0], x + 1)",
)
def test_the_host_waits_for(act, x):
    with recorded_syncs() as caught:
        act(x)
    assert any("synchronizing" in str(each.message) for each in caught)


@each_of(
    "x * torch.tensor(2.0)",
    "x[x.long()]",
    "x.index_put_([x > 0], torch.tensor(1.0))",
    "x.index_put_([x.long()], x + 1, accumulate=True)",
    "x.repeat_interleave(x.long(), output_size=4)",
    "x.sort()",
    "x.cumsum(0)",
    "x.topk(2)",
    "torch.where(x > 0, x, 0)",
    "torch.searchsorted(x, x)",
    "torch.ones(4).pin_memory().cuda(non_blocking=True)",
    "x.to('cpu', non_blocking=True)",
    "functional.cross_entropy(x.repeat(4, 1), x.long())",
    "functional.embedding(x.long(), x.repeat(4, 1).requires_grad_()).sum().backward()",
)
def test_the_host_does_not_wait_for(act, x):
    with recorded_syncs() as caught:
        act(x)
    assert [each for each in caught if "called a synchronizing" in str(each.message)] == []


@each_of("x + torch.ones(4)", "torch.cat([x, torch.ones(1)])", "torch.ones(4)[x.long()]", "x.gather(0, x.long().cpu())")
def test_a_stray_cpu_tensor_is_refused(act, x):
    with pytest.raises(RuntimeError, match="same device"):
        act(x)


@each_of(
    "x.long()[None] @ x.long()[:, None]",
    "x.half()[None] @ x[:, None]",
    "functional.layer_norm(x.bfloat16(), [4], x, x)",
    "functional.conv1d(x.half()[None, None], x[None, None])",
    "functional.avg_pool2d(x.long().view(1, 2, 2), 2)",
    "functional.interpolate(x.byte().view(1, 1, 2, 2), 4, mode='bilinear')",
)
def test_a_dtype_is_refused(act, x):
    with pytest.raises(RuntimeError, match=r"not implemented for|dtype|type"):
        act(x)


@each_of(
    "functional.adaptive_avg_pool2d(x.repeat(1, 4, 1).requires_grad_(), 3).sum().backward()",
    "functional.pad(x[None].requires_grad_(), (1, 1), 'reflect').sum().backward()",
    "x.histc()",
)
def test_deterministic_algorithms_refuse(act, x):
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            act(x)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_fused_optimizer_refuses_a_gradient_in_another_layout():
    weight = torch.ones(2, 3, 4, 4, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight, memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="layout"):
        torch.optim.AdamW([weight], fused=True).step()


def test_replays_are_the_eager_steps_and_a_capture_changes_nothing():
    eager = network().append(nn.Dropout(0.2))
    graphed, graph = copy.deepcopy(eager), torch.cuda.CUDAGraph()
    step = step_of(eager, "cuda")
    torch.cuda.manual_seed(3)
    wanted = [step().item() for _ in range(5)]
    step = step_of(graphed, "cuda", capturable=True)
    torch.cuda.manual_seed(3)
    found = [step().item()]
    with torch.cuda.graph(graph):
        loss = step()
    for _ in range(4):
        graph.replay()
        found.append(loss.item())
    assert found == pytest.approx(wanted, rel=1e-4)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_replay_reads_the_device_again_and_keeps_host_values(x):
    factor, graph = torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = x * factor
    factor.fill_(5)
    x.fill_(3)
    graph.replay()
    assert product.tolist() == [6] * 4


@pytest.mark.release
@pytest.mark.parametrize(
    "fault",
    [
        "x.sum().item()",
        "x[x > 0]",
        "x + torch.ones(2).cuda()",
        "torch.cuda.synchronize()",
        "torch.cuda.current_stream().record_event().query()",
        "other.wait_stream(own); torch.cuda.set_stream(other); x + 1; torch.cuda.set_stream(own)",
    ],
)
def test_a_capture_refuses(fault):
    """Each in a process of its own, since a failed capture leaves torch's generator and allocator in it."""
    script = "import torch; x = torch.ones(2, device='cuda'); own, other = torch.cuda.Stream(), torch.cuda.Stream()\n"
    result = run_python("-c", f"{script}with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=own): {fault}")
    assert "captur" in result.stderr.partition("Error: ")[2].partition("Traceback")[0], result.stderr


@pytest.mark.parametrize(
    ("act", "mib"),
    [
        (lambda x: x + 1, 4),
        (lambda x: x.add_(1), 0),
        (lambda x: (x + 1).relu().sigmoid(), 8),
        (lambda x: x.T.contiguous().half(), 6),
        (lambda x: x.half().log_softmax(1, dtype=torch.float32), 6),
        (lambda x: functional.dropout(x, 0.5), 5),
    ],
)
def test_the_allocators_peak(act, mib):
    matrix = torch.ones(1024, 1024, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    act(matrix)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == mib * MIB


@pytest.mark.ci
@pytest.mark.parametrize("expandable", [False, True])
def test_memory_runs_out(expandable):
    script = (
        "import torch\nkept = torch.empty(torch.cuda.mem_get_info()[0] * 2 // 3, dtype=torch.uint8, device='cuda')\n"
    )
    script += "print('one fits')\ntorch.empty_like(kept)"
    result = run_python("-c", script, PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")
    assert (result.stdout, "OutOfMemoryError" in result.stderr) == ("one fits\n", True), result.stderr


@pytest.mark.ci
def test_cuda_does_not_survive_a_fork():
    script = "import os, torch\ntorch.ones(1, device='cuda')\nos.wait() if os.fork() else torch.ones(1, device='cuda')"
    assert "Cannot re-initialize CUDA in forked subprocess" in run_python("-c", script).stderr
