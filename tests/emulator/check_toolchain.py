"""Compiles a step with Inductor and a kernel with Triton, loads them, and counts their launches. It needs no pytest.

In an image: python FOLDER --counting --inductor -- python FOLDER/check_toolchain.py
"""

import os
import tempfile

import cuda_emulator
import torch
import triton
import triton.language as tl


@triton.jit
def double(values, SIZE: tl.constexpr):
    places = values + tl.arange(0, SIZE)
    tl.store(places, 2 * tl.load(places))


def counted(act):
    act()  # which compiles it
    before = cuda_emulator.counts()
    act()
    return cuda_emulator.counts() - before


def main():
    x = torch.ones(64, 64, device="cuda", requires_grad=True)
    found = counted(lambda: double[(1,)](x, SIZE=64))
    assert (found.launches, found.compiled_launches) == (1, 1), found

    def loss():
        return ((x @ x).sin().relu() * 2).tanh().sum()

    fused = torch.compile(loss, fullgraph=True)
    eager, compiled = counted(lambda: loss().backward()), counted(lambda: fused().backward())
    assert compiled.compiled_launches >= 2 and compiled.launches < eager.launches, (compiled, eager)
    assert compiled.flops == eager.flops, (compiled, eager)
    print(f"torch {torch.__version__}, Triton {triton.__version__}: {compiled.launches} launches for {eager.launches}")


with tempfile.TemporaryDirectory() as cache:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "TRITON_CACHE_DIR": f"{cache}/triton"}
    main()
