"""Attention in plain PyTorch: the specification of the kernels, and the backend for devices without Triton.

Queries are taken a block of rows at a time, so memory stays linear in length. All arithmetic is float32.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.attn.problem import Indices, Problem
from warpwave.attn.rows import Rows, rows_of

_BLOCK_ROWS = 128
_BLOCK_SCORES = 2**23


class _Mask(NamedTuple):
    """A query row sees key rows `first <= j < end` of its batch row, if `valid`."""

    first: Tensor  # (batch, query rows)
    end: Tensor
    valid: Tensor  # (batch, key rows)
    real_queries: Tensor
    real_keys: Tensor


class Reference:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indices: Indices, with_lse: bool) -> tuple[Tensor, Tensor]:
        problem = self._problem
        out = q.new_zeros(problem.laid_out(problem.out))
        lse = q.new_full(problem.lse_shape, -math.inf, dtype=torch.float32)
        if problem.empty:
            return out, lse
        mask = _mask(problem, indices, q.device)
        q, k, v = self._read(q, mask.real_queries), self._read(k, mask.real_keys), self._read(v, mask.real_keys)
        with _without_autocast(q.device):
            for rows, keys, s in self._scores(q, k, mask, v):
                top = s.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
                p = s.sub_(top).exp_()
                total = p.sum(-1, keepdim=True)
                self._grouped(out)[..., rows, :] = _by_keys(p, v[..., keys, :]) / total.masked_fill(total == 0, 1)
                self._grouped_rows(lse)[..., rows, :] = top + total.log()
        return out, lse

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
        indices: Indices,
    ) -> tuple[Tensor, Tensor, Tensor]:
        problem = self._problem
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        if problem.empty:
            return dq, dk, dv
        mask = _mask(problem, indices, q.device)
        q, out, dout = (self._read(x, mask.real_queries) for x in (q, out, dout))
        k, v = self._read(k, mask.real_keys), self._read(v, mask.real_keys)
        lse = self._grouped_rows(lse)
        delta = (out * dout).sum(-1, keepdim=True)
        if dlse is not None:
            delta -= self._grouped_rows(dlse)
        blind = lse == -math.inf
        lse, delta = lse.masked_fill(blind, 0), delta.masked_fill(blind, 0)
        dk_sum, dv_sum = torch.zeros_like(k), torch.zeros_like(v)
        with _without_autocast(q.device):
            for rows, keys, s in self._scores(q, k, mask, v, dout, delta):
                p = s.sub_(lse[..., rows, :]).clamp_(max=0).exp_()
                dp = _by_keys(dout[..., rows, :], v[..., keys, :].mT)
                ds = dp.sub_(delta[..., rows, :]).mul_(p).mul_(problem.scale)
                self._grouped(dq)[..., rows, :] = _by_keys(ds, k[..., keys, :])
                dk_sum[..., keys, :] += _over_queries(ds, q[..., rows, :])
                dv_sum[..., keys, :] += _over_queries(p, dout[..., rows, :])
        self._grouped(dk).copy_(dk_sum)
        self._grouped(dv).copy_(dv_sum)
        return dq, dk, dv

    def _scores(self, q: Tensor, k: Tensor, mask: _Mask, *others: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each block of query rows, the keys it may see, and their scaled scores with -inf where hidden."""
        shape, kv_rows = self._problem.q, self._problem.k.row
        step = min(max(_BLOCK_SCORES // (shape.batch * shape.head * kv_rows), 1), _BLOCK_ROWS)
        if self._problem.packed and q.is_cpu and not all(x.isfinite().all() for x in (q, k, *others)):
            step = 1  # A block that spans sequences would spread one's inf or NaN to the others, as 0 * inf.
        for start in range(0, shape.row, step):
            rows = slice(start, start + step)
            first, end = mask.first[:, rows, None], mask.end[:, rows, None]
            keys = slice(0, kv_rows)
            if q.is_cpu:  # Reading the bounds would stall any other device.
                seeing = first < end
                if not seeing.any():
                    continue
                keys = slice(int(first[seeing].min()), int(end[seeing].max()))
            kv_idx = torch.arange(keys.start, keys.stop, device=q.device)
            visible = (first <= kv_idx) & (kv_idx < end) & mask.valid[:, None, keys]
            s = _by_keys(q[..., rows, :], k[..., keys, :].mT).mul_(self._problem.scale)
            yield rows, keys, s.masked_fill_(~visible[:, None, None], -math.inf)

    def _grouped(self, x: Tensor) -> Tensor:
        """A view as (batch, kv heads, group, rows, dim). For k and v the group is 1."""
        layout = self._problem.options.layout
        x = x.transpose(0, 1)[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bhsd"])
        return x.unflatten(1, (self._problem.k.head, -1))

    def _grouped_rows(self, x: Tensor) -> Tensor:
        """The same for a value a query, such as the LSE."""
        return (x[None] if self._problem.packed else x).unflatten(1, (self._problem.k.head, -1))[..., None]

    def _read(self, x: Tensor, real: Tensor) -> Tensor:
        """A grouped float32 copy, with zeros for whatever the padding held."""
        x = self._grouped(x).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return x.masked_fill_(~real[:, None, None, :, None], 0)


def _by_keys(x: Tensor, y: Tensor) -> Tensor:
    """x @ y, where a group of x shares one y, which is not copied."""
    return (x.flatten(2, 3) @ y[:, :, 0]).unflatten(2, x.shape[2:4])


def _over_queries(x: Tensor, y: Tensor) -> Tensor:
    """x.mT @ y, summed over the group too."""
    return (x.flatten(2, 3).mT @ y.flatten(2, 3))[:, :, None]


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _mask(problem: Problem, indices: Indices, device: torch.device) -> _Mask:
    options = problem.options
    queries, keys = rows_of(problem, problem.q, indices[:3], device), rows_of(problem, problem.k, indices[3:6], device)
    kv_len = keys.lengths[queries.sequence]
    diagonal = queries.position + options.q_offset - options.kv_offset
    if options.bottom_right:
        diagonal = diagonal + kv_len - queries.lengths[queries.sequence]
    first, end, valid = torch.zeros_like(kv_len), kv_len * queries.real, keys.real
    if options.left is not None:
        first = first.maximum(diagonal - options.left)
    if options.right is not None:
        end = end.minimum(diagonal + options.right + 1)
    if indices.first is not None:
        first = first.maximum(_look_up(indices.first, queries)).minimum(kv_len)
        end = end.minimum(_look_up(indices.end, queries))
    if indices.valid is not None:
        valid = valid & (_look_up(indices.valid, keys) != 0)
    kv_start = keys.starts[queries.sequence]
    return _Mask(kv_start + first, kv_start + end, valid, queries.real, keys.real)


def _look_up(table: Tensor, rows: Rows) -> Tensor:
    """table[sequence, position] for every row, and 0 past the table's width."""
    count, width = table.shape
    padded = torch.cat([table.long(), table.new_zeros(count, 1, dtype=torch.long)], dim=1)
    return padded[rows.sequence.clamp(max=count - 1), rows.position.clamp(0, width)]
