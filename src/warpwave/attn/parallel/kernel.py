"""The kernel that merges a piece into the total. It is bound by memory, and serves every GPU."""

import dataclasses

import triton
import triton.language as tl

from warpwave.attn.operands import Divisor, cdiv, tile_width
from warpwave.attn.tiles import schedule
from warpwave.runtime.launch import Launch

_ELEMENTS = 2048


@dataclasses.dataclass(frozen=True)
class MergeSpec:
    block: int
    dim: int
    width: int


def merge_launch(shape: tuple[int, ...], first: int, end: int) -> Launch:
    """For rows [first, end) of a total of `shape`, in "bshd"."""
    batch, total_rows, heads, dim = shape
    spec = MergeSpec(_ELEMENTS // tile_width(dim), dim, tile_width(dim))
    tiles = cdiv(end - first, spec.block)
    values = (total_rows, first, end - first, Divisor.of(heads), Divisor.of(tiles))
    return Launch(merge_piece, batch * tiles * heads, values, spec, {"num_warps": 4})


@triton.jit
def merge_piece(
    total: tl.tensor,
    total_lse: tl.tensor,
    piece: tl.tensor,
    piece_lse: tl.tensor,
    total_rows: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    heads: Divisor,
    tiles: Divisor,
    SPEC: tl.constexpr,
) -> None:
    """All four tensors are contiguous. A row that saw none of the piece's keys is neither read nor written."""
    rest, head = schedule.divide(tl.program_id(0), heads)
    batch, index = schedule.divide(rest, tiles)
    batch, row = batch.to(tl.int64), index * SPEC.block + tl.arange(0, SPEC.block)
    lane = batch * heads.value + head
    lse_at = total_lse + lane * total_rows + first + row
    new_lse = tl.load(piece_lse + lane * rows + row, mask=row < rows, other=float("-inf"))
    old_lse = tl.load(lse_at, mask=row < rows, other=float("-inf"))
    seeing = new_lse != float("-inf")
    top = tl.where(seeing, tl.maximum(old_lse, new_lse), 0.0)
    old_mass, new_mass = tl.exp(old_lse - top), tl.exp(new_lse - top)
    mass = tl.where(seeing, old_mass + new_mass, 1.0)

    column = tl.arange(0, SPEC.width)[None, :]
    wanted = seeing[:, None] & (column < SPEC.dim)
    at = total + (((batch * total_rows + first + row) * heads.value + head) * SPEC.dim)[:, None] + column
    new_at = piece + (((batch * rows + row) * heads.value + head) * SPEC.dim)[:, None] + column
    old = tl.load(at, mask=wanted & (old_lse != float("-inf"))[:, None], other=0.0)
    new = tl.load(new_at, mask=wanted, other=0.0).to(tl.float32)
    tl.store(at, old * (old_mass / mass)[:, None] + new * (new_mass / mass)[:, None], mask=wanted)
    tl.debug_barrier()  # Several warps may read a row's LSE, and one of them writes it.
    tl.store(lse_at, top + tl.log(mass), mask=seeing)
