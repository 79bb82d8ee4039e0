"""From PyTorch's `BlockMask` to ours, which is kept on it for as long as nothing that it rests on changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.attention.flex_attention import BlockMask

from warpwave.attn.mods.block_mask import BlockMask as Ours
from warpwave.attn.mods.trace import trace_mask
from warpwave.attn.operands import CELL, HIDDEN, SEEN
from warpwave.compat.flex._lists import count, resized, to_map
from warpwave.layers.eager import unobserved

_ANY_LENGTH = (1 << 30, 1 << 30)  # The block size of PyTorch's stand-in for no mask.


class _Kept(NamedTuple):
    ours: Ours
    created: bool  # with the lists, from mask_mod alone
    sources: tuple[Any, ...]
    sizes: tuple[Any, ...]
    watched: list[Tensor]
    versions: list[int]


def remember(mask: Any, ours: Ours, captured: Sequence[Tensor] | None = None) -> None:
    """`captured` is given if `ours` was found by evaluating mask_mod on these tensors, and not from the lists."""
    sources = _sources(mask)
    watched = [] if is_compiling() else [x for x in (*sources[1:], *(captured or ())) if _has_version(x)]
    sizes = (mask.seq_lengths, mask.BLOCK_SIZE)
    mask._warpwave = _Kept(ours, captured is not None, sources, sizes, watched, [x._version for x in watched])


def translated(mask: BlockMask, shape: tuple[int, int, int, int]) -> Ours:
    """For a call of this batch, heads, q_len and kv_len."""
    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, from create_block_mask, not {type(mask).__name__}")
    kept, lists = getattr(mask, "_warpwave", None), mask.kv_indices
    if kept is not None and kept.created and _serves(kept, mask, shape):
        return kept.ours
    # A graph reads the lists itself, so that it follows changes to them when it runs again.
    recording = is_compiling() or (lists.is_cuda and torch.cuda.is_current_stream_capturing())
    if kept is not None and not recording and _serves(kept, mask, shape):
        return kept.ours
    if recording or not unobserved(lists, lists, lists):
        return _from_lists(mask, shape)
    with torch.inference_mode(False):  # The same mask may serve training later.
        ours = _from_lists(mask, shape)
    remember(mask, ours)
    return ours


def _sources(mask: BlockMask) -> tuple[Any, ...]:
    return mask.mask_mod, mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def _has_version(x: Tensor | None) -> bool:
    return x is not None and not x.is_inference()


def _serves(kept: _Kept, mask: BlockMask, shape: tuple[int, ...]) -> bool:
    built, (function, numbers, indices, full_numbers, full_indices) = kept.ours.shape, kept.sources
    return (
        function is mask.mask_mod
        and numbers is mask.kv_num_blocks
        and indices is mask.kv_indices
        and full_numbers is mask.full_kv_num_blocks
        and full_indices is mask.full_kv_indices
        and kept.sizes == (mask.seq_lengths, mask.BLOCK_SIZE)
        and built[2:] == shape[2:]
        and (built[0] == shape[0] or (kept.created and built[0] == 1))
        and (built[1] == shape[1] or (kept.created and built[1] == 1))
        and (is_compiling() or kept.versions == [x._version for x in kept.watched])
    )


def _from_lists(mask: BlockMask, shape: tuple[int, int, int, int]) -> Ours:
    """Full blocks are seen and absent ones hidden whatever mask_mod says. It decides in partial ones, at every call."""
    (rows, columns), mask_mod, lengths = mask.BLOCK_SIZE, mask.mask_mod, shape[2:]
    if tuple(mask.seq_lengths) != lengths and (rows, columns) != _ANY_LENGTH:
        raise ValueError(f"block_mask is for the lengths {mask.seq_lengths}, but query and key have {lengths}")
    blocks = to_map(mask, count(lengths[1], columns))
    if blocks.shape[2] < count(lengths[0], rows):
        raise ValueError(
            f"block_mask has {blocks.shape[2]} rows of blocks, too few for {lengths[0]} queries at {rows} a block; "
            "after slicing one, set its seq_lengths"
        )
    for axis in (0, 1):
        if blocks.shape[axis] != 1 and blocks.shape[axis] != shape[axis]:  # PyTorch's kernel wraps around.
            blocks = blocks.index_select(axis, torch.arange(shape[axis], device=blocks.device) % blocks.shape[axis])
    by_batch, by_head = blocks.shape[0] != 1, blocks.shape[1] != 1

    # One of our tiles may span blocks of several kinds, so the function has to know the lists too.
    def listed(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        kind = blocks[b if by_batch else 0, h if by_head else 0, q_idx // rows, kv_idx // columns]
        return (kind == SEEN) | ((kind != HIDDEN) & mask_mod(b, h, q_idx, kv_idx))

    return Ours(trace_mask(listed, blocks.device), resized(blocks, lengths, (rows, columns), (CELL, CELL)), shape)
