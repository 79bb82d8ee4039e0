"""Attention in plain PyTorch: the specification of the kernels, and the backend for devices without Triton.

Queries are taken a block of rows at a time, so memory stays linear in length. All arithmetic is float32.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.attn import dropout
from warpwave.attn.chance import Rate
from warpwave.attn.mods.evaluate import Evaluation
from warpwave.attn.problem import Indices, Problem
from warpwave.attn.variant import PLAIN
from warpwave.layers.autocast import without_autocast
from warpwave.layers.layout import Axes
from warpwave.layers.rows import Rows, extents_of, rows_of

_BLOCK_ROWS = 128
_BLOCK_SCORES = 2**23


class _Mask(NamedTuple):
    """A query row sees key rows `first <= j < end` of its batch row, if `valid`."""

    first: Tensor  # (batch, query rows)
    end: Tensor
    valid: Tensor  # (batch, key rows)
    diagonal: Tensor  # like `first`: the query at position i lies on the diagonal at key i + diagonal
    queries: Rows
    keys: Rows


class _Block(NamedTuple):
    """Some query rows against the keys that they may see."""

    rows: slice
    keys: slice
    scores: Tensor  # modified, and -inf where hidden
    kept: Tensor | None  # the factor that dropout gives each weight
    mods: Evaluation


class Reference:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, indices: Indices, extras: Sequence[Tensor], with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        problem = self._problem
        out = q.new_zeros(problem.laid_out(problem.out))
        lse = q.new_full(problem.lse_shape, -math.inf, dtype=torch.float32)
        if lse.numel() == 0 or problem.sequences == 0:
            return out, lse
        queries, sinks = _rows(problem, problem.q, indices[:3], q.device), lse.new_full((1, 1, 1, 1), -math.inf)
        if (slot := problem.variant.slot("sinks")) is not None:
            sinks = extras[slot].float().reshape(problem.k.head, -1, 1, 1)
        if not problem.empty:
            mask = _mask(problem, indices, queries)
            q, k, v = self._read(q, queries), self._read(k, mask.keys), self._read(v, mask.keys)
            with without_autocast(q.device):
                for rows, keys, s, kept, _ in self._blocks(q, k, mask, extras, v):
                    top = s.amax(-1, keepdim=True).maximum(sinks).nan_to_num(neginf=0.0)
                    p = s.sub_(top).exp_()
                    total = p.sum(-1, keepdim=True) + (sinks - top).exp()
                    summed = _by_keys(p if kept is None else p.mul_(kept), v[..., keys, :])
                    self._grouped(out)[..., rows, :] = summed / total.masked_fill(total == 0, 1)
                    self._grouped_rows(lse)[..., rows, :] = top + total.log()
        if slot is not None:  # Rows in no block have their sink alone.
            rows_lse, real = self._grouped_rows(lse), queries.real[:, None, None, :, None]
            rows_lse.copy_(torch.where(real, rows_lse.maximum(sinks), -math.inf))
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
        extras: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        problem = self._problem
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        sums = {slot: lse.new_zeros(extras[slot].shape) for slot in problem.variant.gradients}
        if lse.numel() == 0 or problem.sequences == 0:
            return dq, dk, dv, *(total.to(extras[slot].dtype) for slot, total in sums.items())
        queries = _rows(problem, problem.q, indices[:3], q.device)
        q, out, dout = (self._read(x, queries) for x in (q, out, dout))
        delta = (out * dout).sum(-1, keepdim=True)
        if dlse is not None:
            delta -= self._grouped_rows(dlse)
        if (slot := problem.variant.slot("sinks")) in sums:
            sums[slot] = sink_gradient(extras[slot], lse, delta.reshape(lse.shape))
        lse = self._grouped_rows(lse)
        blind = lse == -math.inf
        lse, delta = lse.masked_fill(blind, 0), delta.masked_fill(blind, 0)
        if not problem.empty:
            mask = _mask(problem, indices, queries)
            k, v = self._read(k, mask.keys), self._read(v, mask.keys)
            dk_sum, dv_sum = torch.zeros_like(k), torch.zeros_like(v)
            with without_autocast(q.device):
                for rows, keys, s, kept, mods in self._blocks(q, k, mask, extras, v, dout, delta):
                    p = s.sub_(lse[..., rows, :]).clamp_(max=0).exp_()
                    dp = _by_keys(dout[..., rows, :], v[..., keys, :].mT)
                    ds = (dp if kept is None else dp.mul_(kept)).sub_(delta[..., rows, :]).mul_(p)
                    mods.add_gradients(ds, sums)
                    if problem.program.slope is not None:
                        ds = torch.where(p == 0, 0.0, ds * mods[problem.program.slope])
                    self._grouped(dq)[..., rows, :] = _by_keys(ds.mul_(problem.scale), k[..., keys, :])
                    dk_sum[..., keys, :] += _over_queries(ds, q[..., rows, :])
                    dv_sum[..., keys, :] += _over_queries(p if kept is None else p.mul_(kept), dout[..., rows, :])
            self._grouped(dk).copy_(dk_sum)
            self._grouped(dv).copy_(dv_sum)
        return dq, dk, dv, *(total.to(extras[slot].dtype) for slot, total in sums.items())

    def _blocks(self, q: Tensor, k: Tensor, mask: _Mask, extras: Sequence[Tensor], *others: Tensor) -> Iterator[_Block]:
        problem, program = self._problem, self._problem.program
        shape, kv_rows = problem.q, problem.k.row
        scores = _BLOCK_SCORES if problem.variant == PLAIN else _BLOCK_SCORES // 4  # Each step of a mod is kept.
        step = min(max(scores // (shape.batch * shape.head * kv_rows), 1), _BLOCK_ROWS)
        if problem.packed and q.is_cpu and not all(x.isfinite().all() for x in (q, k, *others)):
            step = 1  # A block that spans sequences would spread one's inf or NaN to the others, as 0 * inf.
        h = torch.arange(shape.head, device=q.device).view(1, problem.k.head, -1, 1, 1)
        for start in range(0, shape.row, step):
            rows = slice(start, start + step)
            first, end = mask.first[:, rows, None], mask.end[:, rows, None]
            keys = slice(0, kv_rows)
            if q.is_cpu:  # Reading the bounds would stall any other device.
                seeing = first < end
                if not seeing.any():
                    continue
                keys = slice(int(first[seeing].min()), int(end[seeing].max()))
            column = torch.arange(keys.start, keys.stop, device=q.device)
            visible = ((first <= column) & (column < end) & mask.valid[:, None, keys])[:, None, None]
            s = _by_keys(q[..., rows, :], k[..., keys, :].mT).mul_(problem.scale)

            of_rows = (mask.queries.sequence, mask.queries.position, mask.diagonal)
            b, q_idx, diagonal = (x[:, None, None, rows, None] for x in of_rows)
            kv_idx = mask.keys.position[:, None, None, None, keys].clamp(0, kv_rows - 1)
            arguments = {"score": s, "b": b, "h": h, "q_idx": q_idx, "kv_idx": kv_idx, "diagonal": diagonal}
            mods, kept = Evaluation(program, extras, arguments), None
            if program.mask is not None:
                visible = visible & mods[program.mask]
            if program.score is not None:
                s = mods[program.score].expand(s.shape).clone(memory_format=torch.contiguous_format)
            if (slot := problem.variant.slot("seed")) is not None:
                rate, longest = Rate.of(problem.variant.dropout), int(kv_idx.max()) + 1 if q.is_cpu else kv_rows
                kept = dropout.kept(extras[slot], rate, b, h, q_idx, kv_idx, longest).float() * rate.rescale
            yield _Block(rows, keys, s.masked_fill_(~visible, -math.inf), kept, mods)

    def _grouped(self, x: Tensor) -> Tensor:
        """A view as (batch, kv heads, group, rows, dim). For k and v the group is 1."""
        layout = self._problem.options.layout
        x = x.transpose(0, 1)[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bhsd"])
        return x.unflatten(1, (self._problem.k.head, -1))

    def _grouped_rows(self, x: Tensor) -> Tensor:
        """The same for a value a query, such as the LSE."""
        return (x[None] if self._problem.packed else x).unflatten(1, (self._problem.k.head, -1))[..., None]

    def _read(self, x: Tensor, rows: Rows) -> Tensor:
        """A grouped float32 copy, with zeros for whatever the padding held."""
        x = self._grouped(x).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return x.masked_fill_(~rows.real[:, None, None, :, None], 0)


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a score whose value is 0. `delta` is shaped like the LSE, and may hold anything in padding."""
    terms = torch.where(lse == -math.inf, 0.0, (sinks.float()[:, None] - lse).exp() * delta)
    return -terms.sum((0, 2) if lse.ndim == 3 else 1)


def _by_keys(x: Tensor, y: Tensor) -> Tensor:
    """x @ y, where a group of x shares one y, which is not copied."""
    return (x.flatten(2, 3) @ y[:, :, 0]).unflatten(2, x.shape[2:4])


def _over_queries(x: Tensor, y: Tensor) -> Tensor:
    """x.mT @ y, summed over the group too."""
    return (x.flatten(2, 3).mT @ y.flatten(2, 3))[:, :, None]


def _mask(problem: Problem, indices: Indices, queries: Rows) -> _Mask:
    options, keys = problem.options, _rows(problem, problem.k, indices[3:6], queries.real.device)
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
    return _Mask(kv_start + first, kv_start + end, valid, diagonal - queries.position, queries, keys)


def _rows(problem: Problem, shape: Axes, given: tuple[Any, ...], device: torch.device) -> Rows:
    return rows_of(shape, problem.packed, *extents_of(shape, problem.packed, given, device))


def _look_up(table: Tensor, rows: Rows) -> Tensor:
    """table[sequence, position] for every row, and 0 past the table's width."""
    count, width = table.shape
    padded = torch.cat([table.long(), table.new_zeros(count, 1, dtype=torch.long)], dim=1)
    return padded[rows.sequence.clamp(max=count - 1), rows.position.clamp(0, width)]
