"""`flash_attn_with_kvcache`, on `ww.cached_attention`."""

from typing import Any

import torch
from torch import Tensor

from warpwave.attn.api import attention
from warpwave.attn.cache.api import cached_attention
from warpwave.attn.inputs import Sequences, require_tensor, whole_number
from warpwave.attn.rotary import Rotary
from warpwave.compat._tokens import joined
from warpwave.compat.flash_attn._arguments import Keywords, bounds, scoring
from warpwave.compat.flash_attn._lse import batched_lse
from warpwave.compat.flash_attn._turning import turned


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches from slot `cache_seqlens` on, and attend. There are no gradients.

    Args:
        rotary_cos, rotary_sin: turn each new key by its slot, left padding included. Query i is turned by
            `cache_seqlens + i` under `causal` or a window, and otherwise every query by `cache_seqlens`.
        cache_seqlens: slots in use, left padding included: a number or (batch,). By default all. It is not advanced.
        cache_batch_idx: (batch,) the row of the caches that each request has.
        cache_leftpad: (batch,) the slot of each request's first key.
        block_table: (batch, pages), for caches of shape (pages, page size, kv heads, dim).
        num_splits: the most pieces that a request's keys are cut into; 0 leaves it to the kernel.

    Returns:
        The output, or with `return_softmax_lse` (output, lse). The rest is as in `flash_attn_func`.
    """
    q_shape, cache_shape = q.shape, k_cache.shape
    if len(q_shape) != 4 or len(cache_shape) != 4:
        raise ValueError(f"q has shape {tuple(q_shape)} and k_cache {tuple(cache_shape)}; each must have four axes")
    keywords = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = block_table if cache_batch_idx is None else _one_page_each(cache_batch_idx, block_table)
    if table is None and cache_shape[0] > q_shape[0]:
        k_cache, v_cache = k_cache[: q_shape[0]], v_cache[: q_shape[0]]
    capacity = cache_shape[1] * (1 if block_table is None else block_table.shape[-1])
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else _filled(cache_seqlens, capacity, q, k)
    queries, added = q_shape[1], 0 if k is None else k.shape[1]

    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary_cos and rotary_sin go together, and need new tokens in k and v")
        if rotary_cos.shape[0] < capacity:
            raise ValueError(f"rotary_cos has {len(rotary_cos)} positions, but the cache holds {capacity} a request")
        advancing = queries == 1 or bounds(keywords, capacity) != (None, None)
        if advancing and queries == added and cache_leftpad is None:  # Only then are the positions those of `Rotary`.
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved)
        else:
            angles = (rotary_cos, rotary_sin, rotary_interleaved, lengths)
            q = turned(q if advancing else q.flatten(1, 2)[:, None], *angles).view(q_shape)
            k = turned(k, *angles)

    # `cached_attention` takes the queries for the cache's last tokens, and blanks those that then fall in its padding.
    apart = cache_leftpad is not None and not causal and queries > max(added, 1)
    results = cached_attention(
        q[:, :0] if apart else q,
        k_cache,
        v_cache,
        lengths,
        k=k,
        v=v,
        starts=cache_leftpad,
        page_table=table,
        splits=None if num_splits == 0 else num_splits,
        rotary=rotary,
        return_lse=return_softmax_lse,
        **keywords,
    )
    if not (apart or return_softmax_lse):
        return results
    counts = lengths + added if cache_leftpad is None else lengths + added - cache_leftpad
    if apart:
        results = _attend_apart(q, k_cache, v_cache, table, Sequences(lengths=counts, starts=cache_leftpad), keywords)
    out, lse = results
    return (out, batched_lse(lse, keywords, counts[:, None, None], capacity)) if return_softmax_lse else out


def _one_page_each(cache_batch_idx: Tensor, block_table: Tensor | None) -> Tensor:
    require_tensor("cache_batch_idx", cache_batch_idx)
    if block_table is not None:
        raise ValueError("cache_batch_idx cannot be given with block_table; pick the table's rows instead")
    if cache_batch_idx.ndim != 1:
        raise ValueError(f"cache_batch_idx has shape {tuple(cache_batch_idx.shape)}; it must be (batch,)")
    return cache_batch_idx.unsqueeze(1)


def _filled(cache_seqlens: int | None, capacity: int, q: Tensor, k: Tensor | None) -> Tensor:
    if cache_seqlens is None and k is not None:
        raise ValueError("k and v need cache_seqlens, which says where they are written")
    length = capacity if cache_seqlens is None else whole_number("cache_seqlens", cache_seqlens)
    if not 0 <= length <= capacity - (0 if k is None else k.shape[1]):
        more = "" if k is None else f" and {k.shape[1]} more are appended"
        raise ValueError(f"cache_seqlens is {length}{more}, but the cache holds {capacity} tokens a request")
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def _attend_apart(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor | None, keys: Sequences, keywords: Keywords
) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        k, v = (x if table is None else joined(x, table) for x in (k_cache, v_cache))
        return attention(q, k, v, kv_seqs=keys, return_lse=True, **keywords)
