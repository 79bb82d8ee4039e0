"""The log-sum-exp in flash-attention's conventions."""

import math
from typing import Any

import torch
from torch import Tensor

from warpwave.compat._tokens import places
from warpwave.compat.flash_attn._arguments import Keywords, bounds


def batched_lse(lse: Tensor, keywords: Keywords, kv_lengths: Tensor | int, longest: int) -> Tensor:
    """`lse` is (batch, heads, queries), and `kv_lengths` a number or (batch, 1, 1)."""
    if _counts_from_first_key(keywords, longest):
        diagonal = torch.arange(-lse.shape[2], 0, device=lse.device) + kv_lengths
        lse = lse + keywords["alibi"].float()[..., None] * diagonal
    return _plus_infinity_if_blind(lse)


def packed_lse(lse: Tensor, keywords: Keywords, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, longest: Any) -> Tensor:
    """`lse` is (heads, tokens)."""
    if _counts_from_first_key(keywords, longest) and len(cu_seqlens_q) > 1:
        sequence, position = places(cu_seqlens_q, lse.shape[1])
        diagonal = position + (cu_seqlens_k - cu_seqlens_q).diff()[sequence]
        lse = lse + keywords["alibi"].float().expand(len(cu_seqlens_q) - 1, -1)[sequence].T * diagonal
    return _plus_infinity_if_blind(lse)


def _counts_from_first_key(keywords: Keywords, longest: Any) -> bool:
    """Under a plain causal mask its ALiBi adds slope * key, which exceeds ours by slope * diagonal along a row."""
    return keywords["alibi"] is not None and bounds(keywords, longest) == (None, 0)


def _plus_infinity_if_blind(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, math.inf)
