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
def first_work(order: Order) -> tl.tensor:
    """The number of this program's first tile. Numbers from `order.total` on mean that there is none."""
    return tl.program_id(0) << order.paired


@triton.jit
def next_work(work: tl.tensor, table: tl.tensor, order: Order) -> tl.tensor:
    if table is None:
        return tl.where(
            (work & order.paired) < order.paired, work + 1, work - order.paired + (tl.num_programs(0) << order.paired)
        )
    else:  # Only the device knows how unequal these tiles are, so whoever is free takes the next.
        return tl.num_programs(0) + tl.atomic_add(sequence.taken(table), 1, sem="relaxed")


@triton.jit
def locate(
    work: tl.tensor, table: tl.tensor, order: Order, sizes: Sizes, BLOCK: tl.constexpr, OF_KEYS: tl.constexpr
) -> tuple[Tile, tl.tensor, tl.tensor]:
    """The tile with this number, the head it is for, and that head's kv head.

    A tile of keys is for query heads `head * order.share` up to the next head's.
    """
    second = work & order.paired
    rest, inner = divide(work >> order.paired, order.section)
    outer, rank = divide(rest, order.tiles)
    lane = ((outer * order.section.value + inner) << order.paired) + second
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
