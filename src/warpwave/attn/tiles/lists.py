"""Under a mask function or tensor: for each tile, a list of the blocks it must visit, and which of them need a mask.

A list is two counts and then its entries. Blocks that need a mask fill those from the end, and have negative ranks;
the others fill them from the start. So a `Reach` of ranks is walked just as one of blocks is.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from warpwave.attn import operands
from warpwave.attn.mods import emit
from warpwave.attn.mods.program import Program
from warpwave.attn.operands import Divisor, Listing, Sizes, cdiv
from warpwave.attn.problem import Problem
from warpwave.attn.tiles import ranges, schedule, sequence
from warpwave.attn.tiles.sequence import Reach, Tile
from warpwave.attn.tiles.variation import Variation
from warpwave.attn.tuning import Tiles
from warpwave.attn.variant import Array, Extent
from warpwave.runtime.launch import Launch

_CELL, _SEEN, _HIDDEN = map(tl.constexpr, (operands.CELL, operands.SEEN, operands.HIDDEN))
_CHUNK = tl.constexpr(128)
_CELLS_IN_A_PROGRAM = tl.constexpr(16)


@triton.jit
def _list_of(lists: tl.tensor, slot: tl.tensor, head: tl.tensor, listing: Listing) -> tl.tensor:
    """Its entries. The counts lie before them."""
    return lists + (head.to(tl.int64) * listing.head + slot) * (listing.entries + 2) + 2


@triton.jit
def ranks(blocks: Reach, tile: Tile, head: tl.tensor, variation: Variation, SPEC: tl.constexpr) -> Reach:
    """What to walk in place of `blocks`."""
    if SPEC.mask is None:
        return blocks
    else:
        entries = _list_of(variation.extras.lists, tile.slot, head, variation.numbers.listing)
        edges, full = tl.load(entries - 2), tl.load(entries - 1)
        return Reach(-edges, edges * 0, full, full)


@triton.jit
def block(rank: tl.tensor, tile: Tile, head: tl.tensor, variation: Variation, SPEC: tl.constexpr) -> tl.tensor:
    """The block with this rank. In an empty list, rank -1 has a block past the sequence's end."""
    if SPEC.mask is None:
        return rank
    else:
        listing = variation.numbers.listing
        entries = _list_of(variation.extras.lists, tile.slot, head, listing)
        return tl.load(entries + tl.where(rank < 0, rank + listing.entries, rank))


@triton.jit
def nth(
    walk: Reach, n: tl.tensor, tile: Tile, head: tl.tensor, variation: Variation, EDGE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """As `ranges.nth`, for the result of `ranks`. One past the last may be asked for, and means nothing.

    Ask a turn ahead: Triton would spend half of a loop's stages on a load that the turn's other loads wait for.
    """
    return block(ranges.nth(walk, n, EDGE), tile, head, variation, SPEC)


@dataclasses.dataclass(frozen=True)
class ListSpec:
    block_q: int
    block_kv: int
    mask: Any  # the emitted function; None if a block mask's cells are read instead
    left: bool = False
    right: bool = False
    of_keys: bool = False


def lists_launch(problem: Problem, tiles: Tiles, *, of_keys: bool) -> Launch:
    """Buffers: the lists, the table, the block mask's cells and the extras, of which one is None."""
    listing, slot = operands.listing_of(problem, tiles.block_q, tiles.block_kv, of_keys), problem.variant.slot("cells")
    code, cells = emit.Code(), None
    if slot is None:
        code = emit.mask_code(problem.program, problem.extras, problem.largest_extent)
    else:
        shape, strides = problem.extras[slot][:2]
        cells = (*(stride * (size > 1) for size, stride in zip(shape, strides, strict=True)), *shape[2:])
    window = (problem.options.left is not None, problem.options.right is not None)
    spec = ListSpec(tiles.block_q, tiles.block_kv, code.function, *window, of_keys)
    values = (cells, code.numbers, operands.sizes_of(problem), listing, Divisor.of(listing.slots))
    return Launch(list_blocks, listing.slots * (problem.q.head if listing.head else 1), values, spec, {"num_warps": 4})


@triton.jit(do_not_specialize_on_alignment=["cells"])
def list_blocks(
    lists: tl.tensor,
    table: tl.tensor,
    cells: tl.tensor,
    tensors: tl.tuple,
    cell_geometry: tl.tuple,
    numbers: tl.tuple,
    sizes: Sizes,
    listing: Listing,
    slots: Divisor,
    SPEC: tl.constexpr,
) -> None:
    """Write one tile's list, from the blocks that its window and sequence leave it."""
    head, slot = schedule.divide(tl.program_id(0), slots)
    tile = sequence.read_tile(table, slot)
    if SPEC.of_keys:
        blocks, past = ranges.query_blocks(tile, sizes, SPEC), tl.cdiv(tile.q_len, SPEC.block_q)
    else:
        blocks, past = (
            ranges.key_blocks(tile, tile.first, SPEC.block_q, sizes, SPEC),
            tl.cdiv(tile.kv_len, SPEC.block_kv),
        )
    entries, edges, full = _list_of(lists, slot, head, listing), slot * 0, slot * 0
    hi = tl.minimum(blocks.hi, listing.entries - 1)  # Less only if a sequence is longer than it may be.
    for base in range(blocks.lo, hi, _CHUNK):
        each = base + tl.arange(0, _CHUNK)
        if cells is None:
            kinds = tl.zeros([_CHUNK], tl.int32)
            for one in range(base, tl.minimum(base + _CHUNK, hi)):
                q_first, kv_first = _corner(tile, tl.cast(one, tl.int32), SPEC)
                lengths = (tile.q_len, tile.kv_len)
                kind = _evaluated(tile.sequence, head, q_first, kv_first, lengths, tensors, numbers, SPEC)
                kinds = tl.where(each == one, kind, kinds)
        else:
            kinds = _looked_up(cells, cell_geometry, tile, head, each, SPEC)
        visited = ((kinds & _SEEN) != 0) & (each < hi)
        is_full = visited & (kinds == _SEEN) & (each >= blocks.full_lo) & (each < blocks.full_hi)
        is_edge = visited & (is_full == 0)
        tl.store(entries + full + tl.cumsum(is_full.to(tl.int32), 0) - 1, each, mask=is_full)
        tl.store(entries + listing.entries - edges - tl.cumsum(is_edge.to(tl.int32), 0), each, mask=is_edge)
        edges, full = edges + tl.sum(is_edge.to(tl.int32)), full + tl.sum(is_full.to(tl.int32))
    tl.store(entries - 2, edges)
    tl.store(entries - 1, full)
    tl.store(entries + listing.entries - 1 - edges, past)


@triton.jit
def _corner(tile: Tile, block: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first query and key of a block's scores."""
    own = block * 0 + tile.first
    if SPEC.of_keys:
        return block * SPEC.block_q, own
    else:
        return own, block * SPEC.block_kv


@triton.jit
def _evaluated(
    b: tl.tensor,
    h: tl.tensor,
    q_first: tl.tensor,
    kv_first: tl.tensor,
    lengths: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """`SEEN` and `HIDDEN` for one block of scores, 16 rows at a time."""
    kv_idx, counts = kv_first + tl.arange(0, SPEC.block_kv)[None, :], tl.zeros([16, SPEC.block_kv], tl.int32)
    for row in range(0, SPEC.block_q, 16):
        q_idx = q_first + row + tl.arange(0, 16)[:, None]
        inside = (q_idx < lengths[0]) & (kv_idx < lengths[1])
        counts += (inside & SPEC.mask(b, h, q_idx, kv_idx, tensors, numbers)).to(tl.int32)
    seen = tl.sum(counts)
    scores = tl.minimum(lengths[0] - q_first, SPEC.block_q) * tl.minimum(lengths[1] - kv_first, SPEC.block_kv)
    return tl.where(seen > 0, _SEEN, 0) | tl.where(seen < scores, _HIDDEN, 0)


@triton.jit
def _looked_up(
    cells: tl.tensor, geometry: tl.tuple, tile: Tile, head: tl.tensor, blocks: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """`geometry` is the four strides of the cells, and their number along queries and keys."""
    q_first, kv_first = _corner(tile, blocks, SPEC)
    plane = cells + tile.sequence.to(tl.int64) * geometry[0] + head.to(tl.int64) * geometry[1]
    kinds = blocks * 0
    for down in tl.static_range(0, SPEC.block_q, _CELL):
        for across in tl.static_range(0, SPEC.block_kv, _CELL):
            row, column = (q_first + down) // _CELL, (kv_first + across) // _CELL
            at = plane + row.to(tl.int64) * geometry[2] + column * geometry[3]
            kind = tl.load(at, mask=(row < geometry[4]) & (column < geometry[5]), other=_SEEN | _HIDDEN).to(tl.int32)
            kinds |= tl.where((q_first + down < tile.q_len) & (kv_first + across < tile.kv_len), kind, 0)
    return kinds


def cells_launch(program: Program, extras: Sequence[Array], extent: Extent) -> Launch:
    """Buffers: the contiguous cells, and the captured tensors."""
    assert extent.q_idx is not None and extent.kv_idx is not None
    code, rows = emit.mask_code(program, extras, extent), cdiv(extent.q_idx, operands.CELL)
    runs = cdiv(extent.kv_idx, operands.CELL * _CELLS_IN_A_PROGRAM.value)
    values = (code.numbers, (extent.q_idx, extent.kv_idx), *map(Divisor.of, (extent.h, rows, runs)))
    spec = ListSpec(operands.CELL, operands.CELL, code.function)
    return Launch(classify_cells, extent.b * extent.h * rows * runs, values, spec, {"num_warps": 4})


@triton.jit
def classify_cells(
    cells: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    lengths: tl.tuple,
    heads: Divisor,
    rows: Divisor,
    runs: Divisor,
    SPEC: tl.constexpr,
) -> None:
    """Fill a run of cells in one row."""
    line, run = schedule.divide(tl.program_id(0), runs)
    plane, row = schedule.divide(line, rows)
    b, h = schedule.divide(plane, heads)
    columns = tl.cdiv(lengths[1], _CELL)
    for column in range(run * _CELLS_IN_A_PROGRAM, tl.minimum((run + 1) * _CELLS_IN_A_PROGRAM, columns)):
        kind = _evaluated(b, h, row * _CELL, tl.cast(column, tl.int32) * _CELL, lengths, tensors, numbers, SPEC)
        tl.store(cells + line.to(tl.int64) * columns + column, kind.to(tl.uint8))
