"""Between FlexAttention's lists of blocks and maps of them.

A map is (batch, heads, rows, columns) bytes: `SEEN` for a full block, `HIDDEN` for an absent one, or both flags.
"""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from warpwave.attn.operands import HIDDEN, SEEN

PARTIAL = SEEN | HIDDEN


def count(length: int, size: int) -> int:
    """Of blocks."""
    return (length + size - 1) // size


def to_lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has chosen, and its columns with those first."""
    order = chosen.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32).contiguous(), order.to(torch.int32, memory_format=torch.contiguous_format)


def to_map(mask: BlockMask, columns: int) -> Tensor:
    # One more column takes the entries that are not in use.
    blocks = mask.kv_indices.new_full((*mask.kv_indices.shape[:-1], columns + 1), HIDDEN, dtype=torch.uint8)
    lists = ((mask.kv_num_blocks, mask.kv_indices, PARTIAL), (mask.full_kv_num_blocks, mask.full_kv_indices, SEEN))
    for numbers, indices, kind in lists:
        if numbers is not None and indices is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < numbers[..., None]
            blocks = blocks.scatter(
                -1, torch.where(used & (indices >= 0), indices.long(), columns).clamp(max=columns), kind
            )
    return blocks[(None,) * (4 - blocks.ndim)][..., :columns]


def resized(blocks: Tensor, lengths: tuple[int, ...], old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    """The map for blocks of another size. Each has the flags of every old block that it overlaps."""
    for axis, length, before, after in zip((2, 3), lengths, old, new, strict=True):
        starts = torch.arange(count(length, after), device=blocks.device) * after
        first, last = starts // before, (starts + after - 1).clamp(max=length - 1) // before
        overlapped = count(min(after, length), before) + (max(before, after) % min(before, after) != 0)
        merged = blocks.index_select(axis, first)
        for step in range(1, overlapped):
            merged = merged | blocks.index_select(axis, torch.minimum(first + step, last))
        blocks = merged
    return blocks
