"""Running the decode kernels on torch tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import operands
from warpwave.attn.fused import aligned, needs_real_lse
from warpwave.attn.mods.band import as_window
from warpwave.attn.plan import Plan
from warpwave.attn.portable.decode_launches import launches
from warpwave.attn.problem import NO_INDICES, Indices, Problem
from warpwave.attn.scheduling import bundler
from warpwave.attn.tiles.pages import Store
from warpwave.attn.tiles.variation import Extras
from warpwave.runtime import queues

_NO_PAGING = (None, None, None)


class Decoder:
    """One problem, on one device, with one set of input strides. It has no backward."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        device: torch.device,
        q_strides: Sequence[int],
        store: Store,
        splits: int | None = None,
    ) -> None:
        problem = as_window(problem)
        self._device, self._queue, self._packed = device, queues.queue_of(device), problem.packed
        decode, merge, scratch = launches(problem, plan, q_strides, store, splits)
        self._decode, self._merge = self._queue.bind(decode), merge and self._queue.bind(merge)
        self._bundle = bundler(problem) if operands.has_extras(problem) else None
        self._copies = store.added is None  # A cache is compiled for as it lies, aligned or not.
        shape, dtype = problem.laid_out(problem.out), getattr(torch, problem.dtype)
        self._new_out = queues.allocator(device, shape, dtype)
        self._new_lse = queues.allocator(device, problem.lse_shape, torch.float32)
        if any(x is not None for x in problem.indices[:3]):  # No worker comes by the padding among the queries.
            self._new_out = functools.partial(torch.zeros, shape, dtype=dtype, device=device)
            self._new_lse = functools.partial(
                torch.full, problem.lse_shape, -math.inf, dtype=torch.float32, device=device
            )
        self._new_scratch = queues.allocator(device, (scratch,), torch.float32)
        self._null = torch.empty(0, dtype=torch.float32, device=device)
        self._always_lse = needs_real_lse(problem)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Indices,
        extras: Sequence[Tensor],
        with_lse: bool,
        paging: tuple[Any, ...] = _NO_PAGING,
    ) -> tuple[Tensor, Tensor]:
        """`paging` is the page table and the two scales."""
        stream = self._queue.stream()
        if stream is None:
            with torch.cuda.device(self._device):
                return self.forward(q, k, v, indices, extras, with_lse, paging)
        q = aligned(q)
        if self._copies:
            k, v = aligned(k), aligned(v)
            if indices is not NO_INDICES:
                indices = Indices._make([*self._located(*indices[:3]), *self._located(*indices[3:6]), *indices[6:]])
        out, lse = self._new_out(), self._new_lse() if with_lse or self._always_lse else self._null
        scratch, bundle = self._new_scratch(), self._bundle and self._bundle(extras, None, None)
        self._decode(stream, k, v, out, lse, scratch, q, *indices, *paging, bundle)
        if self._merge:
            self._merge(stream, out, lse, scratch, bundle and Extras(bundle.sinks, None, None, None, None))
        return out, lse

    def backward(self, *args: Any) -> tuple[Tensor, ...]:
        raise AssertionError("a call that may need a gradient is never planned as a decode")

    def _located(self, cu_seqlens: Any, lengths: Any, starts: Any) -> list[Tensor | None]:
        if self._packed and cu_seqlens is starts is None:
            starts = lengths.cumsum(0) - lengths
        return [x if x is None else x.contiguous() for x in (cu_seqlens, lengths, starts)]
