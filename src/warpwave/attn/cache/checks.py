"""Checks that read lengths, page ids and scales: always for CPU tensors, and on a GPU under WARPWAVE_CHECK=1."""

import math

import torch
from torch import Tensor

from warpwave.attn.cache.problem import CacheProblem, Tensors
from warpwave.attn.checks import first_true
from warpwave.attn.mods.limits import limits_of
from warpwave.attn.mods.program import compose
from warpwave.layers.rotary.problem import check_positions


def check_values(problem: CacheProblem, x: Tensors) -> None:
    """Raise ValueError unless every slot to be read or written lies in the cache, and every position in its tables."""
    if len(x.lengths) == 0:
        return
    lengths, added, queries = x.lengths.cpu().long(), problem.added, x.q.shape[1]
    starts, ends = torch.zeros_like(lengths) if x.starts is None else x.starts.cpu().long(), lengths + added
    if (i := first_true(lengths < 0)) is not None:
        raise ValueError(f"lengths[{i}] is {int(lengths[i])}; a length cannot be negative")
    if (i := first_true(lengths > problem.capacity - added)) is not None:
        more = f" and {added} more are appended" if added else ""
        holder = "k_cache has a capacity of" if x.page_table is None else "a row of page_table has a capacity of"
        raise ValueError(f"lengths[{i}] is {int(lengths[i])}{more}, but {holder} {problem.capacity} tokens")
    if (i := first_true((starts < 0) | (starts > ends))) is not None:
        raise ValueError(f"starts[{i}] is {int(starts[i])}; it must be from 0 to the request's length, {int(ends[i])}")
    if x.page_table is not None:
        left = problem.attention.options.left
        seen = starts if left is None else starts.maximum(ends - queries - left)
        _check_pages(problem, x.page_table.cpu(), seen.minimum(lengths), ends)
    longest = int((ends - starts).max())
    if x.cos is not None and longest and (queries or added):
        # A query in the left padding has a negative position, which matters only if it can see a key.
        right, first = problem.attention.options.right, int((ends - starts)[ends > starts].min()) - queries
        check_positions(len(x.cos), "token", min(first if right is None else max(first, -right), 0), longest - 1)
    if x.valid is not None and longest > x.valid.shape[1]:
        raise ValueError(f"mask.valid is {x.valid.shape[1]} wide, but a request has {longest} tokens")
    if problem.spans_by_position and longest > x.first.shape[1]:
        raise ValueError(
            f"mask.first is {x.first.shape[1]} wide, but there are {queries} queries and a request has {longest} tokens"
        )
    for name, scale in (("k_scale", x.k_scale), ("v_scale", x.v_scale)):
        for value in () if scale is None else scale.float().flatten().tolist():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} holds {value}; a scale must be positive and finite")
    _check_limits(problem, longest)


def _check_pages(problem: CacheProblem, table: Tensor, firsts: Tensor, ends: Tensor) -> None:
    pages, size = problem.pool[:2]
    slot = torch.arange(table.shape[1]) * size
    used = (slot + size > firsts[:, None]) & (slot < ends[:, None]) & (firsts < ends)[:, None]
    if (at := first_true((used & ((table < 0) | (table >= pages))).flatten())) is not None:
        i, j = divmod(at, table.shape[1])
        raise ValueError(f"page_table[{i}, {j}] is {int(table[i, j])}, but k_cache has {pages} pages")


def _check_limits(problem: CacheProblem, longest: int) -> None:
    """A mod's q_idx is a sum, and so has no limit in the program that runs. Before the sum it has."""
    variant, extras = problem.attention.variant, problem.attention.extras
    if problem.attention.empty:
        return
    unshifted = compose(variant._replace(names=variant.names.replace("shift", "unused")), extras)
    for limit in limits_of(unshifted, variant, extras):
        by_row = limit.what == "mask" and limit.argument == "q_idx"
        if limit.argument.endswith("idx") and not by_row and longest > limit.size:
            raise limit.exceeded(longest)
