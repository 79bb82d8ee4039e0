"""Positions in a warpgroup's tile of scores, each as one register of its thread plus a constant.

From plain sums LLVM would work out every position ahead of the loop, and every difference of two, and spill them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.variation import Site
from warpwave.runtime.pipeline import GROUP_ROWS, accumulator


@gluon.jit
def _split(first: gl.tensor, COLUMNS: gl.constexpr, AXIS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The two parts of the positions along one axis."""
    each = gl.arange(0, COLUMNS if AXIS == 1 else GROUP_ROWS, gl.SliceLayout(1 - AXIS, accumulator(COLUMNS)))
    BY_THREAD: gl.constexpr = 0b110 if AXIS == 1 else 0b110111
    own = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [first + (each & BY_THREAD)], gl.int32, True, 1)
    return gl.expand_dims(own & (2**30 - 1), 1 - AXIS), gl.expand_dims(each & ~BY_THREAD, 1 - AXIS)


@gluon.jit
def site_of(
    tile: Tile,
    head: gl.tensor,
    q_first: gl.tensor,
    kv_first: gl.tensor,
    COLUMNS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> Site:
    q, q_steps = _split(q_first, COLUMNS, 1 if TRANSPOSED else 0)
    kv, kv_steps = _split(kv_first, COLUMNS, 0 if TRANSPOSED else 1)
    return Site(tile, head, q + q_steps, kv + kv_steps, kv - q, (kv_steps - q_steps).to(gl.float32))


@gluon.jit
def between(start: gl.tensor, end: gl.tensor, first: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Whether each column's position, from `first`, is in its row's [start, end). `start` may be None.

    A thread has at most 32 columns of a row, so both bounds become one word, and each score one test of a bit.
    """
    gl.static_assert(COLUMNS <= 128)
    own, steps = _split(first, COLUMNS, 1)
    inside = ~_from(end - own)
    if start is not None:
        inside &= _from(start - own)
    return (inside & (1 << ((steps >> 3) * 2 + (steps & 1)))) != 0


@gluon.jit
def _from(step: gl.tensor) -> gl.tensor:
    """A bit for each of a thread's columns that is `step` or more past its first."""
    step = gl.maximum(step, 0)
    before = (step >> 3) * 2 + gl.minimum(step & 7, 2)
    # Unlike LLVM's shift, this one may be by 32 or more.
    return gl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [before], gl.int32, True, 1)
