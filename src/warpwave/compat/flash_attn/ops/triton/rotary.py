"""The counterpart of `flash_attn.ops.triton.rotary`, for models that write their own backward."""

import torch
from torch import Tensor

from warpwave.compat.flash_attn.layers.rotary import apply_rotary_emb

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb`, unseen by autograd. `conjugate` turns the other way."""
    with torch.no_grad():
        sin = -sin if conjugate else sin
        return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen)
