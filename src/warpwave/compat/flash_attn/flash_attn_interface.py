"""The counterpart of `flash_attn.flash_attn_interface`. Callers pass by position, and some inspect the signatures."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from warpwave.attn.api import attention
from warpwave.compat.flash_attn import _paged, _passes
from warpwave.compat.flash_attn._arguments import Keywords, scoring, sequences, unpacked
from warpwave.compat.flash_attn._kvcache import flash_attn_with_kvcache
from warpwave.compat.flash_attn._lse import batched_lse, packed_lse
from warpwave.compat.flash_attn._weights import with_weights

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_flash_attn_forward = _wrapped_flash_attn_forward = _passes.forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes.backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Attention on (batch, length, heads, dim). The diagonal joins the last query and the last key.

    Args:
        window_size: (left, right) keys seen beside the diagonal; a negative side is unbounded.
        softcap: 0 is none.
        alibi_slopes: (heads,) or (batch, heads). They get no gradient.
        learnable_sink: (heads,) logits that join the softmax. Transformers drops a model's unless it finds this name.

    Returns:
        The output, or with `return_attn_probs` (output, lse, S_dmask). The LSE is float32, (batch, heads, queries),
        and +inf for a query that sees no key. S_dmask is empty without dropout. With it, it is (batch, heads, queries,
        keys), the last two rounded up to 128, and holds exp(score - the row's maximum), negated where dropped.
    """
    keywords = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    keywords.update(dropout=dropout_p, deterministic=deterministic, sinks=learnable_sink)
    if not return_attn_probs:
        return attention(q, k, v, **keywords)
    out, lse, weights = _with_probs(q, k, v, (q.shape[1], k.shape[1]), keywords)
    return out, batched_lse(lse, keywords, k.shape[1], k.shape[1]), weights


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with kv as (batch, length, 2, kv heads, dim)."""
    k, v = unpacked("kv", kv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv as (batch, length, 3, heads, dim)."""
    q, k, v = unpacked("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed tokens, (tokens, heads, dim). The LSE is (heads, tokens).

    With `block_table`, (sequences, pages), k and v are (pages, page size, kv heads, dim).
    """
    seqs = kv_seqs = sequences(cu_seqlens_q, max_seqlen_q)
    if is_compiling() or cu_seqlens_k is not cu_seqlens_q or max_seqlen_k is not max_seqlen_q:
        kv_seqs = sequences(cu_seqlens_k, max_seqlen_k)
    keywords = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    keywords.update(
        layout="thd", seqs=seqs, kv_seqs=kv_seqs, dropout=dropout_p, deterministic=deterministic, sinks=learnable_sink
    )
    if block_table is not None:
        _paged.check_table(k, v, block_table, cu_seqlens_k)
        if _paged.decodes(q, k, v, keywords):
            out, lse = _paged.decode(q, k, v, block_table, keywords)
            if not return_attn_probs:
                return out
            return out, packed_lse(lse, keywords, cu_seqlens_q, cu_seqlens_k, max_seqlen_k), out.new_empty(0)
        k, v, keywords["kv_seqs"] = _paged.unpaged(k, v, block_table, kv_seqs)
    if not return_attn_probs:
        return attention(q, k, v, **keywords)
    out, lse, weights = _with_probs(q, k, v, (max_seqlen_q, max_seqlen_k), keywords)
    return out, packed_lse(lse, keywords, cu_seqlens_q, cu_seqlens_k, max_seqlen_k), weights


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with kv as (tokens, 2, kv heads, dim)."""
    k, v = unpacked("kv", kv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with qkv as (tokens, 3, heads, dim)."""
    q, k, v = unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _with_probs(
    q: Tensor, k: Tensor, v: Tensor, longest: tuple[Any, Any], keywords: Keywords
) -> tuple[Tensor, Tensor, Tensor]:
    if keywords["dropout"] != 0:
        return with_weights(q, k, v, longest, keywords)
    out, lse = attention(q, k, v, return_lse=True, **keywords)
    return out, lse, out.new_empty(0)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys of S_dmask share one maximum, which its readers ask in order to normalise it: a whole row."""
    return 2**31 - 1
