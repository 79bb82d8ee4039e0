"""Ready-made masks for `attention` and `block_mask`.

Each is a plain function f(b, h, q_idx, kv_idx), True where a query sees a key, and works in FlexAttention too.
Queries and keys both count from 0 within their sequence, whatever `align` is.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["all_of", "any_of", "causal", "chunks", "documents", "neighbourhood", "prefix_lm", "window"]

_Mask = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def causal() -> _Mask:
    """Query i sees keys 0 to i."""
    return lambda b, h, q_idx, kv_idx: kv_idx <= q_idx


def window(left: int | None, right: int | None) -> _Mask:
    """Query i sees keys i - left to i + right, both included. None on a side is unbounded."""
    sides: list[_Mask] = []
    if left is not None:
        behind = _count("left", left, 0)
        sides.append(lambda b, h, q_idx, kv_idx: q_idx - kv_idx <= behind)
    if right is not None:
        ahead = _count("right", right, 0)
        sides.append(lambda b, h, q_idx, kv_idx: kv_idx - q_idx <= ahead)
    return all_of(*sides)


def prefix_lm(prefix_length: int | Tensor) -> _Mask:
    """Causal, but every query sees all of the first `prefix_length` keys: an int, or (B,) ints, one a sequence."""
    if isinstance(prefix_length, Tensor):
        lengths = _ints("prefix_length", prefix_length, (0, 1), "(B,)")
        if lengths.dim() == 1:
            return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < lengths[b])
    length = prefix_length if isinstance(prefix_length, Tensor) else _count("prefix_length", prefix_length, 0)
    return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < length)


def documents(ids: Tensor) -> _Mask:
    """A token sees those with its own id, before and after it. `ids` is (L,) or (B, L) ints, read at each call."""
    if _ints("ids", ids, (1, 2), "(L,) or (B, L)").dim() == 1:
        return lambda b, h, q_idx, kv_idx: ids[q_idx] == ids[kv_idx]
    return lambda b, h, q_idx, kv_idx: ids[b, q_idx] == ids[b, kv_idx]


def chunks(size: int) -> _Mask:
    """A token sees all of its own chunk. The chunks have `size` tokens, and the first starts at 0."""
    size = _count("size", size, 1)
    return lambda b, h, q_idx, kv_idx: q_idx // size == kv_idx // size


def neighbourhood(height: int, width: int, kernel: int | tuple[int, int]) -> _Mask:
    """In an image laid out row by row, a pixel sees the `kernel` x `kernel` pixels around it, or (rows, columns).

    At a border the window shifts inward, so every pixel sees equally many. An even side reaches one further back.
    """
    height, width = _count("height", height, 1), _count("width", width, 1)
    sides = kernel if isinstance(kernel, (tuple, list)) else (kernel, kernel)
    if len(sides) != 2:
        raise ValueError(f"kernel is {kernel!r}; it must be an int or (rows, columns)")
    rows, columns = _count("kernel", sides[0], 1), _count("kernel", sides[1], 1)
    if rows > height or columns > width:
        raise ValueError(f"kernel is {rows} x {columns}, which does not fit in the image of {height} x {width}")

    def near(query: Tensor, key: Tensor, side: int, extent: int) -> Tensor:
        first = (query - side // 2).clamp(0, extent - side)
        return (key >= first) & (key < first + side)

    return lambda b, h, q_idx, kv_idx: (
        near(q_idx // width, kv_idx // width, rows, height) & near(q_idx % width, kv_idx % width, columns, width)
    )


def all_of(*masks: _Mask) -> _Mask:
    """A query sees a key if every one of these functions lets it. With none, it sees every key."""
    return _joined("all_of", masks, operator.and_, True)


def any_of(*masks: _Mask) -> _Mask:
    """A query sees a key if at least one of these functions lets it. With none, it sees no key."""
    return _joined("any_of", masks, operator.or_, False)


def _joined(name: str, masks: tuple[_Mask, ...], join: Callable[[Tensor, Tensor], Tensor], empty: bool) -> _Mask:
    for mask in masks:
        if not callable(mask):
            raise TypeError(f"{name} takes functions f(b, h, q_idx, kv_idx), not a {type(mask).__name__}")

    def joined(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if not masks:
            return q_idx.new_full((), empty, dtype=torch.bool)
        seen = masks[0](b, h, q_idx, kv_idx)
        for mask in masks[1:]:
            seen = join(seen, mask(b, h, q_idx, kv_idx))
        return seen

    return joined


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, (bool, Tensor)) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


def _ints(name: str, value: Any, ranks: tuple[int, ...], shape: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool or value.dim() not in ranks:
        raise ValueError(f"{name} is {value.dtype} of shape {tuple(value.shape)}; it must be {shape} ints")
    return value
