"""A mask function, with a map of where it hides everything and where nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.inputs import whole_number
from warpwave.attn.mods import cells
from warpwave.attn.mods.graph import Mod
from warpwave.attn.mods.trace import trace_mask
from warpwave.attn.problem import MAX_ROWS


class BlockMask:
    """What `block_mask` returns. `shape` is (batch, heads, q_len, kv_len), with 1 for an axis given as None."""

    __slots__ = ("_cells", "_mod", "shape")

    def __init__(self, mod: Mod, cells: Tensor, shape: tuple[int, ...]) -> None:
        self._mod = mod
        self._cells = cells
        self.shape = shape

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, device={self._cells.device})"


def block_mask(
    mask_fn: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    q_len: int,
    kv_len: int,
    *,
    device: torch.device | str | int | None = None,
) -> BlockMask:
    """Find once which tiles `mask_fn` hides, for `attention(mask=...)` in any number of layers.

    Args:
        mask_fn: f(b, h, q_idx, kv_idx), True where a query attends.
        batch, heads: the numbers of sequences and query heads; None for an axis that the function ignores.
        q_len, kv_len: the lengths of the calls; with `Sequences`, at least the longest.
        device: by default that of the tensors it captures, else the current GPU if there is one.

    The result takes a byte for every 4,096 scores. Build it again after changing a tensor that `mask_fn` captures.
    """
    if not callable(mask_fn):
        raise TypeError(f"mask_fn must be a function f(b, h, q_idx, kv_idx), not {type(mask_fn).__name__}")
    sizes = (1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len)
    shape = tuple([_size(name, size) for name, size in zip(("batch", "heads", "q_len", "kv_len"), sizes, strict=True)])
    device = _default_device(trace_mask(mask_fn).tensors) if device is None else torch.device(device)
    text, ints, floats, tensors = trace_mask(mask_fn, device)
    tensors = tuple([x.detach() for x in captured_on(device, tensors)])
    found = cells.classify(torch.empty(0, device=device), list(tensors), text, ints, floats, shape)
    return BlockMask(Mod(text, ints, floats, tensors), found, shape)


def captured_on(device: torch.device, tensors: Sequence[Tensor]) -> list[Tensor]:
    """As in PyTorch, a scalar on the CPU goes with tensors anywhere."""
    return [x.to(device) if x.ndim == 0 and x.device.type == "cpu" else x for x in tensors]


def _size(name: str, size: Any) -> int:
    if size is None:
        raise TypeError(f"{name} must be an int, not None")
    size = whole_number(name, size)
    if not 0 <= size <= MAX_ROWS:
        raise ValueError(f"{name} is {size}; it must be from 0 to {MAX_ROWS}")
    return size


def _default_device(tensors: Sequence[Tensor]) -> torch.device:
    for x in tensors:
        if x.ndim or x.device.type != "cpu":
            return x.device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
