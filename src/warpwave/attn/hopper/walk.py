"""The order in which the backward takes the blocks of queries of a group of heads.

Head by head, the tiles of one sequence drift apart under a causal mask, and miss the L2 for q, dout and dq. So blocks
with no mask go across the heads, and all tiles meet them at the same time: a program's first tile starts from the
sequence's end, and the second of a pair finishes there. The warpgroups with dk and dv need not know.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpwave.attn.operands import Order
from warpwave.attn.tiles import ranges
from warpwave.attn.tiles.sequence import Reach


class Walk(NamedTuple):
    """The next block with no mask."""

    member: gl.tensor  # of the group
    rank: gl.tensor
    step: gl.tensor


@gluon.jit
def start(reach: Reach, work: gl.tensor, order: Order) -> Walk:
    from_the_end = (order.share > 1) & (work & order.paired == 0)
    return Walk(work * 0, gl.where(from_the_end, reach.full_hi - 1, reach.full_lo), gl.where(from_the_end, -1, 1))


@gluon.jit
def nth(
    walk: Walk, blocks: Reach, head: gl.tensor, q_head: gl.tensor, n: gl.tensor, order: Order, ACROSS: gl.constexpr
) -> tuple[Walk, gl.tensor, gl.tensor]:
    """The query head and the rank that take the place of `q_head`'s `n`th block. Unless `ACROSS`, its own."""
    if ACROSS:
        full = n >= ranges.count(blocks, True)
        wraps = full & (walk.member == order.share - 1)
        member, rank = gl.where(wraps, 0, walk.member + full.to(gl.int32)), walk.rank + gl.where(wraps, walk.step, 0)
        return (
            Walk(member, rank, walk.step),
            gl.where(full, head * order.share + walk.member, q_head),
            gl.where(full, walk.rank, ranges.nth(blocks, n, True)),
        )
    else:
        return walk, q_head, ranges.edges_first(blocks, n)


@gluon.constexpr_function
def blind(SPEC: gl.constexpr) -> bool:
    """Whether a block with no mask is worked on alike wherever it lies."""
    return SPEC.score.value is None and SPEC.mask.value is None and not SPEC.dropout.value
