"""Dropout for a warpgroup's tile of scores. Each lane draws different words, and fetches those it needs by shuffles.

A "scalar" here is a register that differs from lane to lane, which ties this file to the layout of `accumulator`: warp w
has rows 16w to 16w + 15, and lane l has rows l // 4 and l // 4 + 8 of those, at columns 2 * (l % 4) and the next in
every eight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpwave.attn.dropout import Rate
from warpwave.attn.tiles import dropout


@gluon.jit
def _thread() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], dtype=gl.int32, is_pure=True, pack=1)


@gluon.jit
def _from_lane(x: gl.tensor, lane: gl.tensor) -> gl.tensor:
    # Not pure, so that a second use fetches again and does not keep a flag for every score.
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
        words += (dropout.dropped(row, column, streams, rate),)  # type: ignore[assignment]
    return words


@gluon.jit
def kept(words: gl.tuple, scores: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """For a tile like `scores`. All that is made of `row` and `column` folds to a constant for each register."""
    LAYOUT: gl.constexpr = scores.type.layout
    row = gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    lane = _thread() & 31
    if TRANSPOSED:
        q, kv, bit = 2 * (lane & 3), lane >> 2, dropout.query_bit(column & 9) + dropout.key_bit(row & 8)
    else:
        q, kv, bit = lane >> 2, 2 * (lane & 3), dropout.query_bit(row & 8) + dropout.key_bit(column & 9)
    word = column * 0
    for block in gl.static_range(scores.shape[1] // 16):
        fetched = _from_lane(words[block // 4], block % 4 * 8 + (q & 6) + (kv >> 2))
        word = gl.where(column >> 4 == block, fetched >> (dropout.query_bit(q) + dropout.key_bit(kv)), word)
    return (word & (1 << bit)) == 0
