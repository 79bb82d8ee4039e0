"""The kernel that finds the position of every row, when the sequences are known only to the device."""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.layers.layout import Axes
from warpwave.layers.rotary.problem import PADDING, Setting
from warpwave.runtime.launch import Launch

NO_POSITION = tl.constexpr(PADDING)


@dataclasses.dataclass(frozen=True)
class Spec:
    packed: bool
    block: int = 256  # rows of a program
    chunk: int = 256  # sequences looked through at once


class Side(NamedTuple):
    """The sequences of q or of k, and the rows that they lie in."""

    cu_seqlens: tl.tensor
    lengths: tl.tensor
    starts: tl.tensor
    rows: tl.tensor


def positions_launch(q: Axes, k: Axes, sequences: int, setting: Setting) -> Launch:
    """Buffers: int64 room for (batch, q rows + k rows), and the six `Extents`, contiguous."""
    spec = Spec(setting.layout == "thd")
    operands = (q.row, k.row, sequences, int(setting.bottom_right), setting.q_offset, setting.kv_offset)
    return Launch(rotary_positions, q.batch * triton.cdiv(q.row + k.row, spec.block), operands, spec, {"num_warps": 4})


@triton.jit(do_not_specialize_on_alignment=range(1, 7))
def rotary_positions(
    positions: tl.tensor,
    q_cu_seqlens: tl.tensor,
    q_lengths: tl.tensor,
    q_starts: tl.tensor,
    kv_cu_seqlens: tl.tensor,
    kv_lengths: tl.tensor,
    kv_starts: tl.tensor,
    q_rows: tl.tensor,
    kv_rows: tl.tensor,
    sequences: tl.tensor,
    bottom_right: tl.tensor,
    q_offset: tl.tensor,
    kv_offset: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Number one block of slots. A batch row has a slot for each row of q, and then one for each row of k."""
    queries = Side(q_cu_seqlens, q_lengths, q_starts, tl.cast(q_rows, tl.int64))
    keys = Side(kv_cu_seqlens, kv_lengths, kv_starts, tl.cast(kv_rows, tl.int64))
    slots = queries.rows + keys.rows
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(slots, SPEC.block)
    batch, first = program // blocks, program % blocks * SPEC.block
    position = tl.full([SPEC.block], NO_POSITION, tl.int64)
    q_before, kv_before = batch * 0, batch * 0
    for base in range(0, sequences if SPEC.packed else 1, SPEC.chunk):
        i = batch + base + tl.arange(0, SPEC.chunk if SPEC.packed else 1)
        q_start, q_len, q_before = _extents(queries, i, i < sequences, q_before)
        kv_start, kv_len, kv_before = _extents(keys, i, i < sequences, kv_before)
        q_first = (kv_len - q_len) * bottom_right + q_offset
        position = _number(position, first, q_start, tl.where(kv_len > 0, q_len, 0), q_first)
        position = _number(position, first, queries.rows + kv_start, kv_len, kv_len * 0 + kv_offset)
    slot = first + tl.arange(0, SPEC.block)
    tl.store(positions + batch * slots + slot, position, mask=slot < slots)


@triton.jit
def _clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x.to(tl.int64), 0), most)


@triton.jit
def _extents(side: Side, i: tl.tensor, exists: tl.tensor, before: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The starts and lengths of sequences `i`, cut to fit the tensor, and `before` with their rows added."""
    if side.cu_seqlens is not None:
        at = side.cu_seqlens + i
        length = tl.load(at + 1, mask=exists, other=0) - tl.load(at, mask=exists, other=0)
    elif side.lengths is not None:
        length = tl.load(side.lengths + i, mask=exists, other=0)
    else:
        length = tl.where(exists, side.rows, 0)
    length = _clamp(length, side.rows)
    if side.starts is not None:
        start = tl.load(side.starts + i, mask=exists, other=0)
    else:
        start = before + tl.cumsum(length, 0) - length
        before += tl.sum(length)
    start = _clamp(start, side.rows)
    return start, tl.minimum(length, side.rows - start), before


@triton.jit
def _number(position: tl.tensor, first: tl.tensor, start: tl.tensor, length: tl.tensor, base: tl.tensor) -> tl.tensor:
    """Give the slots from `first` that lie in these sequences their positions, which count from each one's `base`."""
    slot, i = first + tl.arange(0, position.shape[0]), tl.arange(0, start.shape[0])
    here = (length > 0) & (start < first + position.shape[0]) & (start + length > first)
    # Few sequences meet one block, so they are taken one at a time.
    # No `while`: on AMD, LLVM merges a reduction before the loop with one at its end, and a thread misses a barrier.
    taken = start.shape[0]
    for _ in range(tl.sum(here.to(tl.int32))):
        taken = tl.max(tl.where(here & (i < taken), i, -1))
        within = slot - _pick(start, i == taken)
        inside = (within >= 0) & (within < _pick(length, i == taken))
        position = tl.where(inside, _pick(base, i == taken) + within, position)
    return position


@triton.jit
def _pick(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, x, 0))
