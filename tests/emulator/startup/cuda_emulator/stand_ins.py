"""CPU equivalents of the operators that only CUDA has, or whose CUDA kernel accepts more."""

import math
from itertools import pairwise

import torch

from cuda_emulator import kernels

aten = torch.ops.aten
STAND_INS = {}
"""By an aten operator's name, that of the operator to run in its place."""
_library = torch.library.Library("emulated", "DEF")


def _stands_in_for(name):
    """The function takes the operator's arguments, as CPU tensors. An operator that this torch lacks is left out."""

    def register(function):
        base, _, overload = name.partition(".")
        if overload in (each.overload_name for each in torch._C._jit_get_schemas_for_operator(f"aten::{base}")):
            schema, own = str(torch._C._get_schema(f"aten::{base}", overload)), name.replace(".", "_")
            _library.define(own + schema[schema.index("(") :])
            _library.impl(own, function, "CompositeExplicitAutograd")
            STAND_INS[name] = f"emulated::{own}".encode()
        return function

    return register


def _seed():
    """From the CUDA generator's seed and offset, also in a replay."""
    return kernels().emu_launch_seed()


def _kept(shape, p, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) >= p


@_stands_in_for("native_dropout")
def _dropout(x, p, train):
    p = 0 if train is False else p
    mask = torch.empty_like(x, dtype=torch.bool).copy_(_kept(x.shape, p, _seed()))
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


def _stand_in_for_softmax(name):
    """CUDA's takes half precision and gives float32 in one kernel."""

    @_stands_in_for(name)
    def forward(x, dim, to_float):
        return getattr(aten, name)(x.float() if to_float else x, dim, False)

    @_stands_in_for(f"{name}_backward_data")
    def backward(grad, y, dim, dtype):
        return getattr(aten, f"{name}_backward_data")(grad, y, dim, y.dtype).to(dtype)


_stand_in_for_softmax("_softmax")
_stand_in_for_softmax("_log_softmax")


@_stands_in_for("mm.dtype")
def _product_in(left, right, dtype):
    return (left.float() @ right.float()).to(dtype)


@_stands_in_for("addmm.dtype_out")
def _add_product_in(start, left, right, _dtype, *, out, **factors):
    return out.copy_(torch.addmm(start.float(), left.float(), right.float(), **factors))


@_stands_in_for("histc")
def _histogram(x, *arguments):
    if x.is_floating_point() and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("_histc_cuda with floating point input does not have a deterministic implementation")
    return aten.histc(x.double(), *arguments).to(x.dtype)


@_stands_in_for("cudnn_batch_norm")
def _batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


@_stands_in_for("cudnn_batch_norm_backward")
def _batch_norm_backward(x, grad, weight, mean, variance, batch_mean, batch_scale, eps, _reserve):
    statistics = mean, variance, batch_mean, batch_scale
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


@_stands_in_for("_fused_rms_norm")
def _rms_norm(x, shape, weight, eps):
    squares = x.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return (x * scale * (1 if weight is None else weight)).to(x.dtype), scale


@_stands_in_for("_fused_rms_norm_backward")
def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    y, inner = x * scale, grad.float() * (1 if weight is None else weight)
    of_x = scale * (inner - y * (inner * y).mean(list(range(-len(shape), 0)), keepdim=True))
    return of_x.to(x.dtype), (grad * y).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None


class _Attention:
    """In float32, on batch × heads × tokens × size."""

    def __init__(self, q, k, v, bias, p, causal, scale, seed):
        self.inputs, self.groups = (q, k, v), q.shape[1] // k.shape[1]
        self.q = q.float()
        self.k, self.v = (each.float().repeat_interleave(self.groups, 1) for each in (k, v))
        self.scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        self.sums = scores.logsumexp(-1)
        self.weights = scores.softmax(-1).masked_fill(self.sums.isneginf()[..., None], 0)
        self.kept = _kept(scores.shape, p, int(seed)) / (1 - p) if p else 1

    def output(self, tokens_first=False):
        """The real kernels lay it out like the query, or with tokens before heads."""
        q, values = self.inputs[0], (self.weights * self.kept) @ self.v
        if tokens_first or values.shape != q.shape:
            return values.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
        return torch.empty_like(q).copy_(values)

    def score_gradients(self, grad):
        of_weights = grad.float() @ self.v.mT * self.kept
        return self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))

    def gradients(self, grad):
        of_scores = self.score_gradients(grad) * self.scale
        shared = of_scores.mT @ self.q, (self.weights * self.kept).mT @ grad.float()
        found = of_scores @ self.k, *(each.unflatten(1, (-1, self.groups)).sum(2) for each in shared)
        return tuple(torch.empty_like(own).copy_(each) for own, each in zip(self.inputs, found, strict=True))


def _seed_and_offset(p):
    return torch.tensor(_seed() if p else 0), torch.tensor(0)


def _flash_state(p):
    """Its first value is the seed, for the backward pass."""
    seed, unused = _seed_and_offset(p)
    return seed.repeat(2), unused


@_stands_in_for("_scaled_dot_product_efficient_attention")
def _efficient(q, k, v, bias, _needs_sums, p=0.0, causal=False, *, scale=None):
    attention = _Attention(q, k, v, bias, p, causal, scale, _seed())
    return attention.output(tokens_first=True), attention.sums, *_seed_and_offset(p)


@_stands_in_for("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(grad, q, k, v, bias, _out, _sums, seed, _offset, p, wanted, causal=False, *, scale=None):
    attention = _Attention(q, k, v, bias, p, causal, scale, seed)
    return *attention.gradients(grad), attention.score_gradients(grad).to(q.dtype) if wanted[3] else None


@_stands_in_for("_scaled_dot_product_cudnn_attention")
def _cudnn(q, k, v, bias, _needs_sums, p=0.0, causal=False, _debug=False, *, scale=None):
    attention = _Attention(q, k, v, bias, p, causal, scale, _seed())
    return attention.output(), attention.sums[..., None], None, None, q.shape[2], k.shape[2], *_seed_and_offset(p), None


@_stands_in_for("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(grad, q, k, v, _out, _sums, seed, _offset, bias, _cq, _ck, _mq, _mk, p, causal, *, scale=None):
    return _Attention(q, k, v, bias, p, causal, scale, seed).gradients(grad)


@_stands_in_for("_scaled_dot_product_flash_attention")
def _flash(q, k, v, p=0.0, causal=False, _debug=False, *, scale=None):
    attention = _Attention(q, k, v, None, p, causal, scale, _seed())
    return attention.output(), attention.sums, None, None, q.shape[2], k.shape[2], *_flash_state(p), q.new_empty(0)


@_stands_in_for("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad, q, k, v, _out, _sums, _cq, _ck, _mq, _mk, p, causal, state, _unused, *, scale=None):
    return _Attention(q, k, v, None, p, causal, scale, state[0]).gradients(grad)


def _sequences(q, k, v, bounds, longest, p, causal, seed, options):
    """Of packed self-attention: each one's rows, and its attention."""
    if torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if bounds.dtype != torch.int32 or q.shape[-1] % 8 or q.shape[-1] > 256:
        raise RuntimeError("FlashAttention needs int32 bounds, and a head size that is a multiple of 8 up to 256")
    left, right = options.get("window_size_left"), options.get("window_size_right")
    for start, end in pairwise(bounds.tolist()):
        if end > start:
            rows, places = slice(start, end), torch.arange(end - start)
            back, bias = places[:, None] - places, torch.zeros(end - start, end - start)
            for distance, limit in (back, left), (-back, right):
                if limit is not None and limit >= 0:
                    bias[distance > limit] = -math.inf
            bias[math.ceil(longest / 128) * 128 :] = math.nan  # the real kernel's grid ends here
            inputs = (each[None, rows].transpose(1, 2) for each in (q, k, v))
            yield rows, _Attention(*inputs, bias, p, causal, options.get("scale"), seed + start)


@_stands_in_for("_flash_attention_forward")
def _packed(q, k, v, bounds, _ck, longest, _mk, p, causal, _debug, **options):
    out, sums = torch.full_like(q, math.nan), torch.zeros(q.shape[1], len(q))  # rows past the last bound stay unwritten
    for rows, attention in _sequences(q, k, v, bounds, longest, p, causal, _seed(), options):
        out[rows], sums[:, rows] = attention.output()[0].transpose(0, 1), attention.sums[0]
    return out, sums, *(each.view(torch.uint64) for each in _flash_state(p)), q.new_empty(0)


@_stands_in_for("_flash_attention_backward")
def _packed_backward(grad, q, k, v, _out, _sums, bounds, _ck, longest, _mk, p, causal, state, _unused, **options):
    found = [torch.full_like(each, math.nan) for each in (q, k, v)]
    for rows, attention in _sequences(q, k, v, bounds, longest, p, causal, state.view(torch.int64)[0], options):
        for whole, own in zip(found, attention.gradients(grad[None, rows].transpose(1, 2)), strict=True):
            whole[rows] = own[0].transpose(0, 1)
    return tuple(found)
