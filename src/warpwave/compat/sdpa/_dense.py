"""`scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor

from warpwave.attn.api import attention
from warpwave.attn.forms import following
from warpwave.attn.inputs import require_tensor
from warpwave.compat._scale import scale_of
from warpwave.compat.sdpa._folding import fold


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, on (..., heads, length, dim).

    `is_causal` joins the first query and key. `attn_mask` is bool (True attends), floats to add, or a `CausalBias`.
    A query that sees no key gives 0, also where `finfo.min` hides them all.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        for name, x in (("query", query), ("key", key), ("value", value)):
            require_tensor(name, x)
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("query, key or value is a nested tensor; give its values and offsets to varlen_attn")
    align, bias, shape = "top_left", None, None
    if attn_mask is not None and type(attn_mask) is not Tensor:
        require_tensor("attn_mask", attn_mask)
        if hasattr(attn_mask, "seq_len_kv"):  # A CausalBias, whose module takes seconds to import.
            align, is_causal, attn_mask = _corner(attn_mask, is_causal, query, key), True, None
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])):
        query, key, value, attn_mask, shape = fold(query, key, value, attn_mask, enable_gqa)
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        if not attn_mask.is_floating_point():
            raise ValueError(f"attn_mask has dtype {attn_mask.dtype}; it must be bool (True attends) or floats to add")
        attn_mask, bias = None, attn_mask
    if scale is not None and type(scale) is not float:
        scale = scale_of(scale)

    out = attention(
        query,
        key,
        value,
        layout=following(query),
        causal=is_causal,
        align=align,
        scale=scale,
        dropout=0.0 if dropout_p == 1 else dropout_p,
        bias=bias,
        mask=attn_mask,
    )
    out = out * 0 if dropout_p == 1 else out
    return out if shape is None else out.reshape(shape)


def _corner(causal_bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> str:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, which does not go with is_causal=True")
    built, lengths = (causal_bias.seq_len_q, causal_bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if built[0] == built[1] or causal_bias.variant.name == "UPPER_LEFT":  # PyTorch takes these for is_causal.
        return "top_left"
    if built != lengths:
        raise ValueError(f"attn_mask is a CausalBias for the lengths {built}, but query and key have {lengths}")
    return "bottom_right"
