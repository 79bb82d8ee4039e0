"""`varlen_attn`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.attn.api import attention
from warpwave.attn.cache.api import cached_attention
from warpwave.attn.inputs import Sequences
from warpwave.compat._tokens import at_row_ends, packed_again

_GROUPS_ARE_ASKED_FOR = torch.__version__ >= "2.13"  # In 2.11 there is no `enable_gqa`, and heads are grouped unasked.


class AuxRequest(NamedTuple):
    """What `varlen_attn` returns beside its output. PyTorch's own class serves too."""

    lse: bool = False


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: Sequence[int | None] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """As `torch.nn.attention.varlen.varlen_attn`, on (tokens, heads, dim). The LSE is (heads, tokens).

    `window_size` counts from the diagonal that joins the last query and key, so (-1, 0) is causal. With `block_table`,
    key and value are (pages, page size, heads, dim), and there are no gradients.
    """
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be (left, right), with -1 for no bound")
    if _GROUPS_ARE_ASKED_FOR and not enable_gqa and query.shape[-2] != key.shape[-2]:
        raise ValueError(f"query has {query.shape[-2]} heads and key {key.shape[-2]}, which needs enable_gqa=True")
    window, with_lse = window_of(*window_size), return_aux is not None and return_aux.lse
    if block_table is not None:
        results = _paged(query, key, value, cu_seq_q, max_q, seqused_k, block_table, num_splits, window, scale)
        return results if with_lse else results[0]
    if num_splits is not None and num_splits > 1:
        raise NotImplementedError(f"num_splits is {num_splits}; without block_table it must be 1 or None")
    seqs, kv_seqs = sequences_of(cu_seq_q, cu_seq_k, max_q, max_k, seqused_k)
    return attention(
        query,
        key,
        value,
        layout="thd",
        window=window,
        scale=scale,
        seqs=seqs,
        kv_seqs=kv_seqs,
        deterministic=num_splits == 1,
        return_lse=with_lse,
    )


def window_of(left: int | None, right: int | None) -> tuple[int | None, int | None]:
    return None if left is None or left < 0 else left, None if right is None or right < 0 else right


def sequences_of(
    cu_seq_q: Tensor, cu_seq_k: Tensor | None, max_q: int, max_k: int, seqused_k: Tensor | None
) -> tuple[Sequences, Sequences | None]:
    """Those of the queries, and those of the keys if they differ."""
    if cu_seq_k is None:
        raise ValueError("cu_seq_k is None, which only block_table allows")
    seqs = Sequences(cu_seq_q, max_length=max_q)
    if seqused_k is not None:
        return seqs, Sequences(lengths=seqused_k, starts=cu_seq_k, max_length=max_k)
    return seqs, None if cu_seq_k is cu_seq_q and max_k == max_q else Sequences(cu_seq_k, max_length=max_k)


def _paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor,
    max_q: int,
    lengths: Tensor | None,
    table: Tensor,
    splits: int | None,
    window: tuple[int | None, int | None],
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    if lengths is None:
        raise ValueError("block_table needs seqused_k, the length of each sequence of keys")
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise NotImplementedError("block_table has no gradients; call under torch.no_grad()")
    sequences, tokens = cu_seq_q.shape[0] - 1, q.shape[0]
    even = tokens == sequences * max_q or tokens == 0
    q = q.unflatten(0, (sequences, max_q if tokens else 0)) if even else at_row_ends(q, cu_seq_q, max_q)
    out, lse = cached_attention(
        q,
        k,
        v,
        lengths,
        page_table=table,
        splits=splits or None,
        causal=False,
        window=window,
        scale=scale,
        deterministic=splits == 1,
        return_lse=True,
    )
    if even:
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    return packed_again(out, lse, cu_seq_q, tokens)
