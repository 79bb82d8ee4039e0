"""`paddle.nn.functional.scaled_dot_product_attention`."""

from typing import Any

import paddle
import torch

from warpwave.attn.api import attention
from warpwave.compat.paddle._call import call, require_constant, untraced


@untraced
def scaled_dot_product_attention(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    attn_mask: paddle.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> paddle.Tensor:
    """Attention on (batch, length, heads, dim), or with no batch axis. The causal diagonal starts at the top left.

    A bool `attn_mask` is True where a query attends; any other is added to the scores, and is differentiable.
    `name` labels ops of static graphs alone, as in Paddle.
    """
    if backend is not None:
        raise NotImplementedError(f"backend is {backend!r}; it must be None. For a ring, see warpwave.parallel")
    require_constant("scale", scale)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = None, **options: Any) -> torch.Tensor:
        batched = q.dim() != 3
        if not batched:
            q, k, v = q[None], k[None], v[None]
        if not enable_gqa and q.shape[2:3] != k.shape[2:3]:
            raise ValueError(f"query {tuple(q.shape)} and key {tuple(k.shape)} differ in heads, which needs enable_gqa")
        if mask is not None:
            options["mask" if mask.dtype == torch.bool else "bias"] = _by_batch_and_head(mask, q)
        out = attention(q, k, v, causal=is_causal, align="top_left", scale=scale, **options)
        return out if batched else out.squeeze(0)

    masks = {} if attn_mask is None else {"attn_mask": attn_mask}
    return call(attend, {"query": query, "key": key, "value": value}, masks, dropout_p if training else 0.0)


def _by_batch_and_head(mask: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Of three axes, Paddle's flash kernel takes the first for the batch, and its plain maths for the heads."""
    if mask.dim() != 3 or q.dim() != 4 or mask.shape[0] == 1 or mask.shape[0] != q.shape[0]:
        return mask
    if q.shape[0] == q.shape[2]:
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, which may begin with batch or heads; give 4 axes")
    return mask[:, None]
