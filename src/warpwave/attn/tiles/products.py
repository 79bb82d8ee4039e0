"""Matrix products of tiles, in plain Triton, and the forms of them that spare registers on AMD."""

import triton
import triton.language as tl

from warpwave.attn.tiles import memory
from warpwave.attn.tiles.memory import Rows


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`acc + a @ b` in float32. `acc` may be None."""
    total = tl.dot(a, b, acc, input_precision="ieee")
    if SPEC.pinned:
        # LLVM would put the product off until it is used, and hold both operands in registers across every barrier.
        # This emits nothing, but counts as a use.
        tl.inline_asm_elementwise("", "=s,v", [total], tl.int32, is_pure=False, pack=1)
    return total


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Weights, or their gradients, as the operand of a product."""
    if SPEC.rounds and tl.bfloat16 == DTYPE:
        # Add half of the last place and cut: two instructions, where ties to even take five. NaN and inf stay so.
        power = (x.to(tl.uint32, bitcast=True) & 0xFF800000).to(tl.float32, bitcast=True)
        return (tl.fma(power, 2.0**-8, x).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def in_chunks(
    own: Rows,
    first: tl.tensor,
    OWN: tl.constexpr,
    other: Rows,
    at: tl.tensor,
    OTHER: tl.constexpr,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """[OWN, OTHER] products of the rows of both, from `first` and `at`, loading `SPEC.chunk` columns at a time."""
    total = tl.zeros([OWN, OTHER], tl.float32)
    first += tl.minimum(at, 0)  # Adds nothing, and keeps Triton from moving these loads out of the caller's loop.
    for column in tl.static_range(0, DIM, SPEC.chunk):
        a = memory.load(memory.from_column(own, column), first, OWN, DIM - column, SPEC.chunk)
        b = memory.load(memory.from_column(other, column), at, OTHER, DIM - column, SPEC.chunk, EDGE)
        total = dot(a, b.T, total, SPEC)
    return total
