"""Rotary embedding of one tensor, at flash-attention's positions."""

import torch
from torch import Tensor

from warpwave.attn.inputs import require_tensor, whole_number
from warpwave.compat._tokens import places
from warpwave.layers.rotary.checks import check_tables
from warpwave.layers.rotary.ops import rotate
from warpwave.layers.rotary.problem import NO_EXTENTS, Setting


def turned(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offsets: int | Tensor, cu_seqlens: Tensor | None = None
) -> Tensor:
    """A new tensor. x is (batch, length, heads, dim), or with `cu_seqlens` (tokens, heads, dim)."""
    require_tensor("cos", cos)
    require_tensor("sin", sin)
    if x.ndim != (4 if cu_seqlens is None else 3):
        tokens = "batch, length" if cu_seqlens is None else "tokens"
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be ({tokens}, heads, dim)")
    check_tables(cos, sin, x.shape[-1], x.device)
    cos, sin = cos.detach(), sin.detach()
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if not isinstance(offsets, Tensor):
        offsets = whole_number("seqlen_offsets", offsets)
    elif offsets.shape != (count,) or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"seqlen_offsets has dtype {offsets.dtype} and shape {tuple(offsets.shape)}; it must be ({count},) integers"
        )

    if cu_seqlens is not None:
        sequence, position = places(cu_seqlens, len(x))
        position = position + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    elif isinstance(offsets, Tensor):
        position = (offsets[:, None] + torch.arange(x.shape[1], device=x.device)).flatten()
    else:
        end = offsets + x.shape[1]
        if offsets < 0 or end > len(cos):
            raise ValueError(
                f"seqlen_offsets is {offsets} and x has {x.shape[1]} tokens, but cos and sin have {len(cos)} positions"
            )
        return _by_row(x, cos[offsets:end], sin[offsets:end], interleaved)

    # Each token gets a row of its own in the tables. As in the original, one outside them is not turned.
    row = position.clamp(0, len(cos) - 1)
    inside = (row == position)[:, None]
    cos, sin = cos[row].where(inside, 1), sin[row].where(inside, 0)
    return _by_row(x.reshape(1, len(row), *x.shape[-2:]), cos, sin, interleaved).view(x.shape)


def _by_row(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    keys = x.detach()[:, :1, :1]  # The op turns a pair, so it is given the least that will pass for keys.
    return rotate(x, keys, cos, sin, NO_EXTENTS, Setting("bshd", bool(interleaved), False))[0]


def overwrite(x: Tensor, new: Tensor) -> None:
    """Write unseen by autograd, as the original's kernel does: x may be a leaf, or one of many views of a tensor."""
    if torch.compiler.is_compiling():
        with torch.no_grad():
            x.copy_(new)
    else:
        x.data.copy_(new.detach())
