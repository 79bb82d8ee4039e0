"""Packed queries against a cache of pages: `flash_attn_varlen_func` with `block_table`."""

import torch
from torch import Tensor

from warpwave.attn.cache.api import cached_attention
from warpwave.attn.cache.execute import FEW_QUERIES
from warpwave.attn.checks import first_true
from warpwave.attn.inputs import Sequences, require_tensor
from warpwave.attn.problem import INDEX_DTYPES
from warpwave.compat._tokens import at_row_ends, joined, packed_again
from warpwave.compat.flash_attn._arguments import Keywords
from warpwave.layers.rows import may_read_values


def check_table(k: Tensor, v: Tensor, block_table: Tensor, cu_seqlens_k: Tensor) -> None:
    require_tensor("block_table", block_table)
    for name, pages in (("k", k), ("v", v)):
        if pages.ndim != 4:
            raise ValueError(
                f"{name} has shape {tuple(pages.shape)}; with block_table it must be (pages, page size, heads, dim)"
            )
    count, dtype = len(cu_seqlens_k) - 1, str(block_table.dtype).removeprefix("torch.")
    if block_table.ndim != 2 or len(block_table) != count or dtype not in INDEX_DTYPES:
        raise ValueError(
            f"block_table has dtype {dtype} and shape {tuple(block_table.shape)}; "
            f"it must be int32 or int64, and ({count}, pages)"
        )
    if not torch.compiler.is_compiling() and may_read_values(k.device):
        _check_entries(block_table.cpu(), cu_seqlens_k.cpu().diff(), *k.shape[:2])


def _check_entries(table: Tensor, lengths: Tensor, pages: int, size: int) -> None:
    width = table.shape[1]
    if (i := first_true(lengths > width * size)) is not None:
        raise ValueError(f"sequence {i} has {int(lengths[i])} keys, but a row of block_table holds {width * size}")
    used = torch.arange(width) * size < lengths[:, None]
    if (at := first_true((used & ((table < 0) | (table >= pages))).flatten())) is not None:
        i, j = divmod(at, width)
        raise ValueError(f"block_table[{i}, {j}] is {int(table[i, j])}, but k has {pages} pages")


def decodes(q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> bool:
    """Whether the decode kernel serves the call, and so the pages can be read where they lie."""
    longest = keywords["seqs"].max_length
    learning = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, keywords["sinks"]))
    few = longest is not None and 0 < longest <= FEW_QUERIES and len(keywords["seqs"].cu_seqlens) > 1
    return few and not learning and keywords["dropout"] == 0


def decode(q: Tensor, k: Tensor, v: Tensor, block_table: Tensor, keywords: Keywords) -> tuple[Tensor, Tensor]:
    """(out, lse)."""
    cu_seqlens, count = keywords["seqs"].cu_seqlens, keywords["seqs"].max_length
    if not torch.compiler.is_compiling() and may_read_values(q.device) and cu_seqlens.diff().max() > count:
        raise ValueError(f"max_seqlen_q is {count}, but a sequence has {int(cu_seqlens.diff().max())} queries")
    shared = {name: keywords[name] for name in ("scale", "causal", "window", "softcap", "alibi", "sinks")}
    out, lse = cached_attention(
        at_row_ends(q, cu_seqlens, count),
        k,
        v,
        keywords["kv_seqs"].cu_seqlens.diff(),
        page_table=block_table,
        deterministic=keywords["deterministic"],
        return_lse=True,
        **shared,
    )
    return packed_again(out, lse, cu_seqlens, len(q))


def unpaged(k: Tensor, v: Tensor, block_table: Tensor, kv_seqs: Sequences) -> tuple[Tensor, Tensor, Sequences]:
    """Copies of the keys and values as packed tokens, and where the sequences lie in them."""
    assert kv_seqs.cu_seqlens is not None
    size, longest = k.shape[1], kv_seqs.max_length
    table = block_table if longest is None else block_table[:, : -(-longest // size)]
    starts = torch.arange(len(table), device=table.device) * (table.shape[1] * size)
    copied = Sequences(lengths=kv_seqs.cu_seqlens.diff(), starts=starts, max_length=longest)
    return joined(k, table).flatten(0, 1), joined(v, table).flatten(0, 1), copied
