"""The form in which a mask travels from the mask builder, through the model, to each attention layer.

Transformers passes on only a 4-D tensor untouched, and a model may detach it, move it or hand it to a compiled graph.
So a mask is an int32 tensor, and whatever the host must know about it lies in its shape:

- a `Band` has no elements: (0, 1, left + 1, right + 1), with 0 for an unbounded side;
- `Spans` are (batch or 1, 1, n, 1), with `first`, `end`, `valid` (if any) and `shift` end to end along n.

Neither broadcasts to the shape of the scores, so a model that applies the mask itself fails instead of going wrong.
"""

from typing import NamedTuple

import torch


class Band(NamedTuple):
    """Each query sees this many keys on each side of the bottom-right diagonal. None is unbounded."""

    left: int | None
    right: int | None


class Spans(NamedTuple):
    """Query i of row b sees the keys `first[b, i] <= j < end[b, i]` for which `valid[b, j]` is not 0.

    In self-attention the query's own key is `i + shift[b, 0]`. Any field may have one row for the whole batch.
    """

    first: torch.Tensor
    end: torch.Tensor
    valid: torch.Tensor | None
    shift: torch.Tensor


def pack(mask: Band | Spans, device: torch.device | str) -> torch.Tensor:
    """The tensor that stands for `mask`."""
    if isinstance(mask, Band):
        sides = [0 if side is None else side + 1 for side in mask]
        return torch.empty((0, 1, *sides), dtype=torch.int32, device=device)
    fields = [field for field in mask if field is not None]
    rows = max(field.shape[0] for field in fields)
    return torch.cat([field.expand(rows, -1) for field in fields], dim=1).to(torch.int32)[:, None, :, None]


def unpack(tensor: torch.Tensor, q_len: int, kv_len: int) -> Band | Spans | None:
    """The mask that `pack` was given, or None if `tensor` is not its result for these lengths."""
    if tensor.dtype != torch.int32 or tensor.ndim != 4 or tensor.shape[1] != 1:
        return None
    rows, _, height, width = tensor.shape
    if rows == 0:
        return Band(height - 1 if height else None, width - 1 if width else None)
    if width != 1 or (height != 2 * q_len + 1 and height != 2 * q_len + kv_len + 1):
        return None
    # Views of `tensor` itself would keep it alive, and it is the weak key under which they are remembered.
    flat = tensor.detach()[:, 0, :, 0]
    valid = flat[:, 2 * q_len : -1] if height > 2 * q_len + 1 else None
    return Spans(flat[:, :q_len], flat[:, q_len : 2 * q_len], valid, flat[:, -1:])
