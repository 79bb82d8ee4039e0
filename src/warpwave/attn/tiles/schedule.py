"""Which tiles a program takes, and in what order. `operands.pass_of` makes the choices."""

import triton
import triton.language as tl

from warpwave.attn.operands import Divisor, Order, Sizes
from warpwave.attn.tiles import sequence
from warpwave.attn.tiles.sequence import Tile


@triton.jit
def divide(n: tl.tensor, by: Divisor) -> tuple[tl.tensor, tl.tensor]:
    quotient = ((n.to(tl.int64) * by.factor) >> by.shift).to(tl.int32)
    return quotient, n - quotient * by.value


@triton.jit
def steps(order: Order) -> tl.tensor:
    """How many tiles this program takes."""
    return ((order.units - tl.program_id(0) - 1) // tl.num_programs(0) + 1) * order.run


@triton.jit
def locate(
    step: tl.tensor, table: tl.tensor, order: Order, sizes: Sizes, BLOCK: tl.constexpr, OF_KEYS: tl.constexpr
) -> tuple[Tile, tl.tensor, tl.tensor]:
    """This program's `step`th tile, the head it is for, and that head's kv head.

    A tile of keys is for query heads `head * order.share` up to the next head's.
    """
    paired = order.run - 1
    second = step & paired
    rest, inner = divide(tl.program_id(0) + (step >> paired) * tl.num_programs(0), order.section)
    outer, rank = divide(rest, order.tiles)
    lane = (outer * order.section.value + inner) * order.run + second
    # Under a causal mask the last queries and the first keys have the most work, so they go first.
    index = tl.where(second == (0 if OF_KEYS else 1), rank, order.tiles.value - 1 - rank)
    if table is None:
        batch, head = divide(lane, order.heads)
        tile = sequence.dense_tile(batch, index * BLOCK, sizes, OF_KEYS)
    else:
        head = lane
        tile = sequence.read_tile(table, index)
    kv_head, _ = divide(head * order.share, sizes.group)
    return tile, head, kv_head
