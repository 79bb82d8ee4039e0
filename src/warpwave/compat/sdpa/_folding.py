"""From any leading axes, broadcast against each other, to one of batch and one of heads."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor


def fold(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The four with four axes each, as views wherever their strides allow, and the shape of the caller's output."""
    given = (q.shape, k.shape, v.shape)
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa:
        raise ValueError(f"{_spelt(given)}; each must end in {'heads, ' * enable_gqa}length and dim")
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (q, k, v))
    lead = [_broadcast(sizes, given) for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    heads = q.shape[-3] if enable_gqa else _broadcast((q.shape[-3], k.shape[-3], v.shape[-3]), given)
    if k.shape[-3] != v.shape[-3]:
        k, v = _with_equal_heads(k, v, heads, given)
    q, k, v = _spread(q, (*lead, heads)), _spread(k, (*lead, k.shape[-3])), _spread(v, (*lead, v.shape[-3]))
    shape = (*q.shape[:-1], v.shape[-1])[-rank:]
    if mask is not None:
        scores = (*shape[:-1], k.shape[-2])
        if mask.ndim > rank or any(m != 1 and m != n for m, n in zip(mask.shape[::-1], scores[::-1], strict=False)):
            raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {scores}")
    if rank <= 4:
        return q, k, v, mask, shape

    # The axes before a split become the batch, and the rest the heads. With no split that is a view, flatten copies.
    mask = None if mask is None else _with_rank(mask, rank)
    split = rank - 3
    for other in range(rank - 3, 0, -1):
        tensors = (q, k, v) if mask is None else (q, k, v, _spread_mask(mask, q, other))
        if all(_merge(x, 0, other) and _merge(x, other, rank - 2) for x in tensors):
            split = other
            break
    mask = None if mask is None else _flat(_spread_mask(mask, q, split), split)
    return _flat(q, split), _flat(k, split), _flat(v, split), mask, shape


def _spelt(given: Sequence[Sequence[int]]) -> str:
    return f"query, key and value have shapes {', '.join(str(tuple(shape)) for shape in given)}"


def _broadcast(sizes: Sequence[int], given: Sequence[Sequence[int]]) -> int:
    others = [size for size in sizes if size != 1]
    if any(size != others[0] for size in others):
        raise ValueError(f"{_spelt(given)}, whose leading axes must broadcast; grouped heads need enable_gqa=True")
    return others[0] if others else 1


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _spread(x: Tensor, lead: tuple[int, ...]) -> Tensor:
    return x if x.shape[:-2] == lead else x.expand(*lead, -1, -1)


def _with_equal_heads(k: Tensor, v: Tensor, heads: int, given: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """One head is shared by a view. More have to be repeated."""
    counts = (k.shape[-3], v.shape[-3])
    if heads and any(count == 0 or heads % count for count in counts):
        raise ValueError(f"{_spelt(given)}; the heads of key and of value must each divide those of query")
    common = max(counts) if min(counts) and max(counts) % min(counts) == 0 else heads
    k, v = (x.unsqueeze(-3).expand(*x.shape[:-2], common // max(x.shape[-3], 1), -1, -1) for x in (k, v))
    return k.flatten(-4, -3), v.flatten(-4, -3)


def _spread_mask(mask: Tensor, q: Tensor, split: int) -> Tensor:
    """A side of the split along which the mask does not vary stays unexpanded, and so does its gradient."""
    batch, heads = (
        mask.shape[side] if math.prod(mask.shape[side]) == 1 else q.shape[side]
        for side in (slice(split), slice(split, -2))
    )
    return _spread(mask, (*batch, *heads))


def _merge(x: Tensor, start: int, stop: int) -> bool:
    """Whether one stride steps through these axes."""
    axes = [axis for axis in range(start, stop) if x.shape[axis] != 1]
    return all(x.stride(outer) == x.stride(inner) * x.shape[inner] for outer, inner in itertools.pairwise(axes))


def _flat(x: Tensor, split: int) -> Tensor:
    return x.flatten(split, -3).flatten(0, split - 1)
