"""Dropout for a warpgroup's tile of scores. Each lane draws different words, and fetches those it needs by shuffles.

A "scalar" here is a register that differs from lane to lane, which ties this file to the layout of `accumulator`:
warp w has rows 16w to 16w + 15, and lane l has rows l // 4 and l // 4 + 8 of those, at columns 2 * (l % 4) and the next
in every eight.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

from warpwave.attn.chance import Rate
from warpwave.attn.tiles import dropout
from warpwave.runtime.pipeline import GROUP_ROWS, accumulator


@builtin
def _thread(_semantic: Any = None) -> gl.tensor:
    """Not by inline assembly: after a second read of the register, ptxas no longer takes any branch as uniform."""
    name = "llvm.nvvm.read.ptx.sreg.tid.x"
    handle = _semantic.builder.create_extern_elementwise("", "", name, [], gl.int32.to_ir(_semantic.builder), True)
    return gl.tensor(handle, gl.int32)


@gluon.jit
def _from_lane(x: gl.tensor, lane: gl.tensor) -> gl.tensor:
    # Not pure, so that a second use fetches again and does not keep a mask for every pair of scores.
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [x, lane], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def draw(
    q_first: gl.tensor,
    kv_first: gl.tensor,
    streams: gl.tuple,
    rate: Rate,
    COLUMNS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tuple:
    """A word for every 64 columns. Lanes 8i to 8i + 7 have those of the warp's ith block of 16 by 16 there."""
    thread, words = _thread(), ()
    for first in gl.static_range(0, COLUMNS // 16, 4):
        down, across = (thread >> 5) & 3, first + ((thread >> 3) & 3)
        row = (q_first >> 2) + 4 * (across if TRANSPOSED else down) + ((thread >> 1) & 3)
        column = (kv_first >> 3) + 2 * (down if TRANSPOSED else across) + (thread & 1)
        words += (dropout.dropped(row, column, streams, rate, True),)  # type: ignore[assignment]
    return words


@gluon.jit
def where_kept(x: gl.tensor, otherwise: gl.tensor, words: gl.tuple, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """Chooses between two tiles of 16 or 32 bits."""
    down, across, fetched = (_thread() >> 2) & 7, 2 * (_thread() & 3), ()
    if TRANSPOSED:  # The shift brings the bits of a thread's first pair of weights to the tops of two bytes.
        lane, shift = across + (down >> 2), 16 * (~down & 1) + 2 * (down & 2)
    else:
        lane, shift = (down & 6) + (across >> 2), 8 * (~down & 1) + 2 * (across & 2)
    for block in gl.static_range(x.shape[1] // 16):
        fetched += (_from_lane(words[block // 4], block % 4 * 8 + lane) << shift,)  # type: ignore[assignment]
    by_block = gl.convert_layout(_side_by_side(fetched), x.type.layout, assert_trivial=True)
    BITS: gl.constexpr = x.dtype.primitive_bitwidth
    operands = [x, otherwise, by_block]
    return gl.inline_asm_elementwise(_choosing(BITS, TRANSPOSED), _constraints(BITS), operands, x.dtype, True, 8)


@gluon.jit
def _side_by_side(values: gl.tuple) -> gl.tensor:
    """A tile in which each of these fills 16 columns."""
    if len(values) == 1:
        return gl.full([GROUP_ROWS, 16], values[0], gl.int32, accumulator(16))
    else:
        halves = gl.join(_side_by_side(values[: len(values) // 2]), _side_by_side(values[len(values) // 2 :]))
        return halves.permute(0, 2, 1).reshape([GROUP_ROWS, 16 * len(values)])


@gluon.constexpr_function
def _constraints(bits: int) -> str:
    return ",".join(["=r"] * (bits // 4) + ["r"] * (bits // 2 + 8))


@gluon.constexpr_function
def _choosing(bits: int, transposed: bool) -> str:
    """For a thread's four pairs in one block. A pick of n + 8 has `prmt` fill a byte with the top bit of byte n."""
    registers, first, second = bits // 4, "a" if transposed else "9", "b"
    picks = [2 * second + 2 * first] if bits == 16 else [4 * first, 4 * second]
    lines = [".reg .b32 word, mask;", f"mov.b32 word, ${3 * registers};"]
    for pair in (0, 2, 1, 3) if transposed else range(4):
        for out, pick in enumerate(picks, pair * len(picks)):
            lines.append(f"prmt.b32 mask, word, 0, 0x{pick};")
            lines.append(f"lop3.b32 ${out}, mask, ${2 * registers + out}, ${registers + out}, 0xca;")
        lines.append("shl.b32 word, word, 1;")
    return f"{{ {' '.join(lines)} }}"
