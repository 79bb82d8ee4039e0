"""A batch of requests, seeded caches that hold it, and the right answer for each cache."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.bench.check import SCORES_AT_ONCE

FLOAT8_SCALE = 0.05


class Cache(NamedTuple):
    """The tensors of one call. Slots that no request uses hold NaN."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    page_table: Tensor | None
    scale: float | None  # value = stored * scale


@dataclass(frozen=True)
class Case:
    """The queries are each request's last tokens, whose keys are in the cache already."""

    lengths: tuple[int, ...]
    dim: int
    page: int | None = None
    float8: bool = False
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8

    @property
    def bytes(self) -> int:
        """Of the keys and values in use."""
        return sum(self.lengths) * self.kv_heads * self.dim * (2 if self.float8 else 4)

    @property
    def flops(self) -> int:
        hidden = self.queries * (self.queries - 1) // 2
        return 4 * self.heads * self.dim * sum(self.queries * length - hidden for length in self.lengths)

    @property
    def label(self) -> str:
        runs = (f"{self.lengths.count(length)} x {_short(length)}" for length in dict.fromkeys(self.lengths))
        chunk = f", {_short(self.queries)} queries" if self.queries > 1 else ""
        return f"dim {self.dim}, {' + '.join(runs)}{chunk}"

    def facts(self) -> dict[str, Any]:
        dtype = "float8_e4m3fn" if self.float8 else "bfloat16"
        sizes = {name: getattr(self, name) for name in ("dim", "heads", "kv_heads", "queries", "page", "bytes")}
        return sizes | {"lengths": list(self.lengths), "dtype": "bfloat16", "cache_dtype": dtype}

    def cache(self, device: torch.device, seed: int) -> Cache:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(*shape, self.dim, generator=generator, device=device, dtype=torch.bfloat16)

        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        filled, rows, table = lengths, max(self.lengths), None
        if self.page is not None:
            rows, (table, filled) = self.page, _shuffled_pages(lengths, self.page, generator)
        unused = (torch.arange(rows, device=device) >= filled[:, None])[..., None, None]
        k, v = (normal(len(filled), rows, self.kv_heads).masked_fill_(unused, math.nan) for _ in range(2))
        if self.float8:
            k, v = (x.div_(FLOAT8_SCALE).to(torch.float8_e4m3fn) for x in (k, v))
        q = normal(len(lengths), self.queries, self.heads)
        return Cache(q, k, v, lengths, table, FLOAT8_SCALE if self.float8 else None)


def expected(case: Case, cache: Cache) -> Tensor:
    """The output in float32, from the values as they are stored, a few heads of one request at a time."""
    q = cache.q.unflatten(2, (case.kv_heads, -1))
    out = torch.empty_like(q, dtype=torch.float32)
    step = max(1, SCORES_AT_ONCE // (max(case.lengths) * max(case.dim, case.queries * q.shape[3])))
    for (request, length), first in product(enumerate(case.lengths), range(0, case.kv_heads, step)):
        heads = slice(first, first + step)
        k, v = (_values(cache, x[:, :, heads], request, length) for x in (cache.k, cache.v))
        s = torch.einsum("qhgd,khd->hgqk", q[request, :, heads].float() * case.dim**-0.5, k)
        position = torch.arange(length, device=q.device)
        s.masked_fill_(position > position[-case.queries :, None], -math.inf)
        out[request, :, heads] = torch.einsum("hgqk,khd->qhgd", s.softmax(-1), v)
    return out.flatten(2, 3)


def _values(cache: Cache, stored: Tensor, request: int, length: int) -> Tensor:
    if cache.page_table is None:
        rows = stored[request]
    else:
        pages = cache.page_table[request, : math.ceil(length / stored.shape[1])]
        rows = stored.view(torch.uint8)[pages].view(stored.dtype).flatten(0, 1)  # Not every torch indexes float8.
    return rows[:length].float() * (cache.scale or 1)


def _shuffled_pages(lengths: Tensor, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A page table, and the rows in use of each page. Entries past a request's end name an empty page."""
    rows = (lengths[:, None] - torch.arange(0, int(lengths.max()), size, device=lengths.device)).clamp(0, size)
    used = rows > 0
    ids = torch.randperm(int(used.sum()) + 1, generator=generator, device=lengths.device)
    table, filled = torch.full_like(rows, int(ids[-1])), torch.zeros_like(ids)
    table[used], filled[ids[:-1]] = ids[:-1], rows[used]
    return table.int(), filled


def _short(length: int) -> str:
    return f"{length // 1024}k" if length % 1024 == 0 else str(length)
