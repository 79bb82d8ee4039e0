"""`create_block_mask`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask

from warpwave.attn.mods.block_mask import block_mask
from warpwave.attn.operands import CELL, HIDDEN, SEEN
from warpwave.compat.flex._lists import PARTIAL, resized, to_lists
from warpwave.compat.flex._translation import remember


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """PyTorch's `BlockMask`, with the lists that PyTorch would give it.

    If the block sizes are multiples of 64, a fused kernel finds them and no (Q_LEN, KV_LEN) tensor is held,
    which is what `_compile` asks for.
    """
    if compute_dq_write_order or dq_kv_order is not True:
        raise NotImplementedError(
            "compute_dq_write_order and dq_kv_order steer PyTorch's FLASH backend; "
            "for repeatable gradients use torch.use_deterministic_algorithms(True)"
        )
    sizes = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else tuple(BLOCK_SIZE)
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"BLOCK_SIZE is {BLOCK_SIZE!r}; it must be a positive int, or a pair of them")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = block_mask(mask_mod, B, H, Q_LEN, KV_LEN, device=device)
    if sizes[0] % CELL or sizes[1] % CELL:
        seen = pytorch.create_mask(mask_mod, B, H, Q_LEN, KV_LEN, device)
        blocks = resized(torch.where(seen, SEEN, HIDDEN).byte(), (Q_LEN, KV_LEN), (1, 1), sizes)
    else:
        blocks = resized(ours._cells, (Q_LEN, KV_LEN), (CELL, CELL), sizes)
    # For PyTorch, a block that reaches past the end is never full.
    if Q_LEN % sizes[0]:
        blocks[:, :, -1] |= HIDDEN
    if KV_LEN % sizes[1]:
        blocks[..., -1] |= HIDDEN
    blocks = blocks.expand(*ours.shape[:2], -1, -1)

    partial, full = (blocks == PARTIAL, blocks == SEEN) if separate_full_blocks else (blocks != HIDDEN, None)
    lists: list[Any] = []
    for chosen in (partial, full, partial.mT, None if full is None else full.mT):
        lists += (None, None) if chosen is None else to_lists(chosen)
    mask = BlockMask((Q_LEN, KV_LEN), *lists, BLOCK_SIZE=(sizes[0], sizes[1]), mask_mod=mask_mod)  # type: ignore[misc]
    remember(mask, ours, ours._mod.tensors)
    return mask
