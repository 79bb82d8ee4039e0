"""The form in which a mask travels from the mask builder, through the model, to each attention layer.

Transformers passes on only a 4-D tensor untouched, and a model may detach it, move it or hand it to a compiled graph.
So a mask is an int32 tensor, and whatever the host must know about it lies in its shape:

- a `Band` has no elements: (0, 1, left + 1 or 0 if unbounded, 1 if causal or 0 if its sides are equal);
- `Spans` are (batch or 1, 1, n, 1), with `first`, `end`, `valid` (if any) and `shift` end to end along n;
- `Spans` with `tiles` are (1, 1, 1, n): the above for every row, `valid` included, then the tiles' own fields.

None broadcasts to the shape of the scores, or stays valid when padded out to the keys, so a model that applies or
extends the mask itself fails instead of going wrong.
"""

from typing import NamedTuple

import torch

from warpwave.compat.transformers._tiles import SIDE, WORDS, Tiles, count


class Band(NamedTuple):
    """Each query sees this many keys on each side of the bottom-right diagonal. None is unbounded."""

    left: int | None
    right: int | None

    def is_usual(self) -> bool:
        """Causal, or the same on both sides. Only these can be packed."""
        return self.right == 0 or self.right == self.left


class Spans(NamedTuple):
    """Query i of row b sees the keys `first[b, i] <= j < end[b, i]` for which `valid[b, j]` is not 0.

    In self-attention the query's own key is `i + shift[b, 0]`. Any of these may have one row for the whole batch.
    Where the mask leaves other gaps in a span, `tiles` tells which of its keys are seen.
    """

    first: torch.Tensor
    end: torch.Tensor
    valid: torch.Tensor | None
    shift: torch.Tensor
    tiles: Tiles | None = None


def pack(mask: Band | Spans, device: torch.device | str) -> torch.Tensor:
    """The tensor that stands for `mask`."""
    if isinstance(mask, Band):
        assert mask.is_usual()
        height = 0 if mask.left is None else mask.left + 1
        return torch.empty((0, 1, height, 1 if mask.right == 0 else 0), dtype=torch.int32, device=device)
    fields = [field for field in (mask.first, mask.end, mask.valid, mask.shift) if field is not None]
    rows = max(field.shape[0] for field in fields)
    flat = torch.cat([field.expand(rows, -1) for field in fields], dim=1).to(torch.int32)
    if mask.tiles is None:
        return flat[:, None, :, None]
    assert mask.valid is not None and rows == mask.tiles.layout.shape[0]
    return torch.cat([part.flatten() for part in (flat, *mask.tiles)]).view(1, 1, 1, -1)


def unpack(tensor: torch.Tensor, batch: int, q_len: int, kv_len: int) -> Band | Spans | None:
    """The mask that `pack` was given, or None if `tensor` is not its result for these sizes."""
    if tensor.dtype != torch.int32 or tensor.ndim != 4 or tensor.shape[1] != 1:
        return None
    rows, _, height, width = tensor.shape
    if rows == 0:
        left = height - 1 if height else None
        return Band(left, 0 if width else left) if width <= 1 else None
    # Views of `tensor` itself would keep it alive, and it is the weak key under which they are remembered.
    tensor = tensor.detach()
    if width == 1 and (height == 2 * q_len + 1 or height == 2 * q_len + kv_len + 1):
        return _spans(tensor[:, 0, :, 0], q_len, None)
    sizes = [batch * (2 * q_len + kv_len + 1), batch * count(q_len) * count(kv_len)]
    rest = width - sum(sizes)
    if rows != 1 or height != 1 or rest <= 0 or rest % (SIDE * WORDS):
        return None
    flat, layout, patterns = tensor.flatten().split([*sizes, rest])
    tiles = Tiles(layout.view(batch, count(q_len), -1), patterns.view(-1, SIDE, WORDS))
    return _spans(flat.view(batch, -1), q_len, tiles)


def _spans(flat: torch.Tensor, q_len: int, tiles: Tiles | None) -> Spans:
    valid = flat[:, 2 * q_len : -1] if flat.shape[1] > 2 * q_len + 1 else None
    return Spans(flat[:, :q_len], flat[:, q_len : 2 * q_len], valid, flat[:, -1:], tiles)
