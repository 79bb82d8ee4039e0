"""Appending to a cache and reading one, in plain PyTorch, with nothing read on the host."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.cache.problem import CacheProblem, Tensors
from warpwave.attn.problem import Indices, Problem
from warpwave.attn.reference import Reference
from warpwave.layers.rotary.problem import Setting
from warpwave.layers.rotary.reference import turned


def extents(problem: CacheProblem, x: Tensors) -> tuple[Tensor, Tensor]:
    """The first slot of each request and its number of tokens, the new ones included, cut to fit the cache."""
    ends = (x.lengths.clamp(0, problem.capacity) + problem.added).clamp_(max=problem.capacity)
    starts = torch.zeros_like(ends) if x.starts is None else x.starts.clamp(min=0).minimum(ends)
    return starts, ends - starts


def append(problem: CacheProblem, x: Tensors) -> Tensor:
    """Write the new tokens, and return q turned."""
    q, k, counts = x.q, x.k, extents(problem, x)[1]
    if x.cos is not None:
        setting = Setting("bshd", problem.setting.interleaved, True, 0, 0, None)
        q, k = (
            None if y is None else turned(y, counts[:, None] - y.shape[1] + _upto(y.shape[1], y), x.cos, x.sin, setting)
            for y in (q, k)
        )
    if k is None or k.numel() == 0 or 0 in (problem.pool.batch, problem.capacity):
        return q
    fits = (x.lengths >= 0) & (x.lengths <= problem.capacity - problem.added)
    page, row, real = _places(problem, x, x.lengths[:, None].long() + _upto(problem.added, q))
    real = (real & fits[:, None]).flatten()
    # A token with no place repeats one that has a place. If none has, all put back what the first one's place holds.
    token = torch.where(real, _upto(len(real), q), real.int().argmax())
    page, row = page.flatten()[token], row.flatten()[token]
    for new, cache, scale in zip((k, x.v), (x.k_cache, x.v_cache), _scales(problem, x), strict=True):
        if problem.float8:
            new = (new.float() / scale).clamp_(-problem.float8.largest, problem.float8.largest).to(cache.dtype)
            new, cache = new.view(torch.uint8), cache.view(torch.uint8)
        cache[page, row] = torch.where(real.any(), new.flatten(0, 1)[token], cache[page, row])
    return q


def gather(problem: CacheProblem, x: Tensors) -> tuple[Tensor, Tensor]:
    """Keys and values as (batch, capacity, heads, dim), with zeros behind the window."""
    (starts, counts), left = extents(problem, x), problem.attention.options.left
    if x.page_table is left is problem.float8 is None:
        return x.k_cache, x.v_cache
    slots = _upto(problem.capacity, x.q).expand(len(starts), -1)
    page, row, real = _places(problem, x, slots)
    if left is not None:
        real = real & (slots >= (starts + counts - x.q.shape[1] - left)[:, None])
    results = []
    for cache, scale in zip((x.k_cache, x.v_cache), _scales(problem, x), strict=True):
        if len(cache) == 0:
            cache = cache.new_empty(1, *cache.shape[1:])
        found = (
            cache.view(torch.uint8)[page, row].view(cache.dtype).float() * scale if problem.float8 else cache[page, row]
        )
        results.append(found.masked_fill_(~real[:, :, None, None], 0))
    return results[0], results[1]


def attend(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, indices: Indices, extras: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Under `deterministic` a request at a time, since the order of a sum follows the longest in a batch."""
    if problem.empty or not problem.options.deterministic:
        return Reference(problem).forward(q, k, v, indices, extras, True)
    results = []
    for b in range(problem.sequences):
        own: list[Any] = [y if y is None else y[b % len(y), None] for y in (q, k, v, *indices)]
        results.append(_OneRequest(problem, b).forward(own[0], own[1], own[2], Indices(*own[3:]), extras, True))
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out, lse


class _OneRequest(Reference):
    """A batch of one, whose mods get the request's number in the whole batch."""

    def __init__(self, problem: Problem, number: int) -> None:
        q, k, v = (shape._replace(batch=1) for shape in (problem.q, problem.k, problem.v))
        super().__init__(dataclasses.replace(problem, q=q, k=k, v=v, sequences=1))
        self._number = number

    def _blocks(self, q: Tensor, k: Tensor, mask: Any, extras: Sequence[Tensor], *others: Tensor) -> Iterator[Any]:
        queries = mask.queries._replace(sequence=mask.queries.sequence + self._number)
        return super()._blocks(q, k, mask._replace(queries=queries), extras, *others)


def _upto(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _places(problem: CacheProblem, x: Tensors, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The page and row of each request's `slots`, both inside the cache, and whether the page is the true one."""
    slots, (pages, size) = slots.clamp(0, problem.capacity - 1), problem.pool[:2]
    page = (
        _upto(pages, slots)[:, None].expand_as(slots) if x.page_table is None else x.page_table.gather(1, slots // size)
    )
    return page.clamp(0, max(pages - 1, 0)).long(), slots % size, (page >= 0) & (page < pages)


def _scales(problem: CacheProblem, x: Tensors) -> list[Tensor]:
    """Tensors, since a GPU divides by a number as it multiplies by its reciprocal, which rounds otherwise."""
    given = zip((x.k_scale, x.v_scale), problem.setting[:2], strict=True)
    return [
        x.q.new_full((), factor, dtype=torch.float32) if y is None else y.float().reshape(-1, 1) for y, factor in given
    ]
