"""A Triton kernel, compiled for a GPU that need not be there."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _exponentiate(values):  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    at = values + tl.arange(0, 128)
    tl.store(at, tl.exp(tl.load(at)))


def compile_for(capability: int) -> bytes:
    # Before 3.2, arguments go by position.
    by_name = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 2)
    source = ASTSource(_exponentiate, {"values" if by_name else 0: "*fp32"})
    return bytes(triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"])
