"""Finding packed tokens and paged ones, with nothing read on the host."""

import torch
from torch import Tensor


def places(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its position there. Tokens after the last sequence count as its continuation."""
    token = torch.arange(tokens, device=cu_seqlens.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), token, right=True)
    return sequence, token - cu_seqlens[sequence]


def rows_from(packed: Tensor, firsts: Tensor, count: int) -> Tensor:
    """(sequences, count, heads, dim): a copy of `count` tokens from each of `firsts`. Past an end, any will do."""
    if len(packed) == 0:
        return packed.new_zeros(len(firsts), count, *packed.shape[1:])
    return packed[(firsts[:, None] + torch.arange(count, device=packed.device)).clamp(0, len(packed) - 1)]


def joined(pages: Tensor, table: Tensor) -> Tensor:
    """(sequences, capacity, heads, dim): a copy of each sequence's pages. Unused entries may hold any number."""
    return pages[table.clamp(0, len(pages) - 1)].flatten(1, 2)
