"""Which scores count: the window, the sequence's end and `KeySpans`."""

from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.attn.operands import Sizes, SpanStrides
from warpwave.attn.tiles import sequence
from warpwave.attn.tiles.sequence import Tile


class Spans(NamedTuple):
    """The tensors of a `KeySpans`, each None if absent, and their strides in the same order."""

    first: tl.tensor
    end: tl.tensor
    valid: tl.tensor
    strides: tuple[SpanStrides, SpanStrides, SpanStrides]


@triton.jit
def _look_up(values: tl.tensor, strides: SpanStrides, tile: Tile, position: tl.tensor) -> tl.tensor:
    at = values + tile.sequence.to(tl.int64) * strides.sequence + position.to(tl.int64) * strides.position
    return tl.load(at, mask=position < strides.width, other=0)


@triton.jit
def span_of(q_idx: tl.tensor, tile: Tile, spans: Spans) -> tuple[tl.tensor, tl.tensor]:
    """Each query's span [first, end), cut to the keys that exist."""
    first = tl.minimum(tl.maximum(_look_up(spans.first, spans.strides[0], tile, q_idx), 0), tile.kv_len)
    end = tl.minimum(tl.maximum(_look_up(spans.end, spans.strides[1], tile, q_idx), 0), tile.kv_len)
    return first.to(tl.int32), end.to(tl.int32)


@triton.jit
def is_valid(kv_idx: tl.tensor, tile: Tile, spans: Spans) -> tl.tensor:
    return _look_up(spans.valid, spans.strides[2], tile, kv_idx) != 0


@triton.jit
def bounds(q_idx: tl.tensor, tile: Tile, spans: Spans, sizes: Sizes, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys [first, end) that each query may see."""
    if spans.first is None:
        first = q_idx * 0
        end = first + tile.kv_len
    else:
        first, end = span_of(q_idx, tile, spans)
    on_diagonal = q_idx + sequence.diagonal(tile, sizes)
    if SPEC.left:
        first = tl.maximum(first, on_diagonal - sizes.left)
    if SPEC.right:
        end = tl.minimum(end, on_diagonal + sizes.right + 1)
    return first, end


@triton.jit
def visible(
    first: tl.tensor, end: tl.tensor, kv_idx: tl.tensor, tile: Tile, spans: Spans, SPEC: tl.constexpr
) -> tl.tensor:
    """Whether each score counts. The queries' `bounds` and `kv_idx` broadcast against each other, either way round."""
    seen = kv_idx < end
    if SPEC.left or spans.first is not None:
        seen = seen & (kv_idx >= first)
    if spans.valid is not None:
        seen = seen & is_valid(kv_idx, tile, spans)
    return seen
