"""Which attention kernel runs, on the cards where torch's own choice is slow or wrong."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.system.machine import probe
from kiln.tasks.causal_lm.attention import _varlen, varlen_failure
from kiln.tasks.models.layers import sdpa
from kiln.trainer.device import Device

pytestmark = [pytest.mark.gpu(gpu="h100"), pytest.mark.ci]


def kernels_behind(tensor):
    nodes, names = [tensor.grad_fn], set()
    while nodes:
        names.add((node := nodes.pop()).name())
        nodes += [each for each, _ in node.next_functions if each]
    return " ".join(names)


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")


def test_a_masked_row_of_low_scores_has_finite_gradients(ampere):
    """cuDNN gives NaN here on Hopper, at lengths of 64 mod 128."""
    Device(make_plan(probe(), Settings(), Measurements()))
    query, key, value = 0.1 * torch.randn(3, 1, 1, 192, 64, device="cuda", dtype=torch.bfloat16)
    query[..., 0], key[..., 0] = 1, -120 * math.sqrt(64)
    mask = torch.ones(1, 1, 192, 192, dtype=torch.bool, device="cuda").tril()
    output = scaled_dot_product_attention(query.requires_grad_(), key, value, mask)
    assert "Cudnn" not in kernels_behind(output)
    assert torch.autograd.grad(output.sum(), query)[0].isfinite().all()


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu(gpu="t4"))], ids=["fp32", "fp16"]
)
def test_grouped_keys_never_take_the_math_kernel(dtype):
    module = torch.nn.Module()
    module.num_key_value_groups = 2
    query, key = (torch.randn(2, heads, 32, 16, device="cuda", dtype=dtype, requires_grad=True) for heads in (4, 2))
    output, _ = sdpa(module, query, key, key, None)
    assert "ScaledDotProduct" in kernels_behind(output)
    wanted = scaled_dot_product_attention(
        *(t.float().cpu() for t in (query, key, key)), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(output.float().cpu(), wanted.transpose(1, 2), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_flash_attention_for_packed_sequences_passes_its_check(ampere, head_size):
    assert varlen_failure("cuda:0", torch.bfloat16, head_size) is None


def test_packed_attention_repeats_its_gradients_when_deterministic(ampere):
    assert varlen_failure("cuda:0", torch.bfloat16, 64) is None
    inputs = [torch.randn(1, n, 1500, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (4, 2, 2)]
    bounds = torch.tensor([0, 1100, 1500, 1500], dtype=torch.int32, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (
            torch.autograd.grad(_varlen(*inputs, bounds, 1100, None, None).square().sum(), inputs) for _ in range(2)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
