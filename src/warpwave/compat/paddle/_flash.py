"""`paddle.nn.functional.flash_attention`. Each function returns (output, None).

`name` labels ops of static graphs alone, as in Paddle.
"""

import functools
from typing import Any

import paddle
import torch
from torch import Tensor

from warpwave.attn.api import attention
from warpwave.attn.inputs import Sequences
from warpwave.compat.paddle._call import call, require_constant, untraced

Result = tuple[paddle.Tensor, None]

# Paddle's fork of FlashAttention 2 keeps the diagonal where its plain maths has it, unlike the original.
_attention = functools.partial(attention, align="top_left")


@untraced
def flash_attention(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: paddle.Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> Result:
    """Attention on (batch, length, heads, dim)."""
    _refuse(return_softmax)
    require_constant("softmax_scale", softmax_scale)

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return _attention(q, k, v, causal=causal, scale=softmax_scale, **options)

    operands = {"query": query, "key": key, "value": value}
    return call(attend, operands, {}, dropout if training else 0.0, fixed_seed_offset, rng_name), None


@untraced
def flash_attn_qkvpacked(
    qkv: paddle.Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: paddle.Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> Result:
    """Attention on (batch, length, heads / kv heads + 2, kv heads, dim), whose last two groups are k and v."""
    _refuse(return_softmax)

    def attend(packed: Tensor, **options: Any) -> Tensor:
        return _attention(*_parts(packed, 5), causal=causal, **options)

    return call(attend, {"qkv": qkv}, {}, dropout if training else 0.0, fixed_seed_offset, rng_name), None


@untraced
def flash_attn_unpadded(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    cu_seqlens_q: paddle.Tensor,
    cu_seqlens_k: paddle.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: paddle.Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> Result:
    """Attention on (tokens, heads, dim), within sequences that lie end to end."""
    _refuse(return_softmax)
    require_constant("scale", scale)

    def attend(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, **options: Any) -> Tensor:
        seqs, kv_seqs = _end_to_end(cu_q, max_seqlen_q), _end_to_end(cu_k, max_seqlen_k)
        return _attention(q, k, v, layout="thd", seqs=seqs, kv_seqs=kv_seqs, causal=causal, scale=scale, **options)

    operands = {"query": query, "key": key, "value": value}
    totals = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return call(attend, operands, totals, dropout if training else 0.0, fixed_seed_offset, rng_name), None


@untraced
def flash_attn_varlen_qkvpacked(
    qkv: paddle.Tensor,
    cu_seqlens_q: paddle.Tensor,
    cu_seqlens_k: paddle.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: paddle.Tensor | None = None,
    rng_name: str = "",
    varlen_padded: bool = True,
    training: bool = True,
    name: str | None = None,
) -> Result:
    """Attention on (tokens, heads / kv heads + 2, kv heads, dim). If `varlen_padded`, each sequence has max_seqlen."""
    _refuse(return_softmax)
    require_constant("scale", scale)
    placed = _evenly_spaced if varlen_padded else _end_to_end

    def attend(packed: Tensor, cu_q: Tensor, cu_k: Tensor, **options: Any) -> Tensor:
        q, k, v = _parts(packed, 4)
        seqs, kv_seqs = placed(cu_q, max_seqlen_q), placed(cu_k, max_seqlen_k)
        return _attention(q, k, v, layout="thd", seqs=seqs, kv_seqs=kv_seqs, causal=causal, scale=scale, **options)

    totals = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return call(attend, {"qkv": qkv}, totals, dropout if training else 0.0, fixed_seed_offset, rng_name), None


def _refuse(return_softmax: bool) -> None:
    if return_softmax:
        raise NotImplementedError("return_softmax is not supported: the weights are never held in memory")


def _parts(qkv: Tensor, axes: int) -> tuple[Tensor, Tensor, Tensor]:
    if qkv.dim() != axes or qkv.shape[-3] < 3:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)}; it must have {axes} axes, and end (heads / kv heads + 2, kv heads, dim)"
        )
    q, k, v = qkv.split([qkv.shape[-3] - 2, 1, 1], -3)
    return q.flatten(-3, -2), k.squeeze(-3), v.squeeze(-3)


def _end_to_end(cu_seqlens: Tensor, longest: Any) -> Sequences:
    # The bound is never needed, so one in a tensor is not worth a wait for its device.
    return Sequences(cu_seqlens, max_length=None if isinstance(longest, paddle.Tensor) else longest)


def _evenly_spaced(cu_seqlens: Tensor, longest: Any) -> Sequences:
    rows = int(longest)
    return Sequences(cu_seqlens, starts=torch.arange(len(cu_seqlens), device=cu_seqlens.device) * rows, max_length=rows)
