"""Finding packed tokens and paged ones, with nothing read on the host."""

import math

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


def at_row_ends(q: Tensor, cu_seqlens: Tensor, count: int) -> Tensor:
    """Packed queries as `cached_attention` takes them: each sequence's at the end of a row, and so on its diagonal."""
    return rows_from(q, cu_seqlens[1:] - count, count)


def packed_again(out: Tensor, lse: Tensor, cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The results for `at_row_ends`, as (tokens, heads, dim) and (heads, tokens)."""
    count, (sequence, position) = out.shape[1], places(cu_seqlens, tokens)
    row = position + count - cu_seqlens.diff()[sequence]
    padding, row = (row >= count)[:, None], row.clamp(0, count - 1)
    out, lse = out[sequence, row], lse[sequence, :, row]
    return out.masked_fill(padding[..., None], 0), lse.masked_fill(padding, -math.inf).T.contiguous()


def joined(pages: Tensor, table: Tensor) -> Tensor:
    """(sequences, capacity, heads, dim): a copy of each sequence's pages. Unused entries may hold any number."""
    return pages[table.clamp(0, len(pages) - 1)].flatten(1, 2)
