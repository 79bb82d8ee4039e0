"""Running the kernels of `cached_attention` on torch tensors."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from warpwave.attn import operands
from warpwave.attn.cache import kernels
from warpwave.attn.cache.execute import indices_of
from warpwave.attn.cache.problem import CacheProblem, Tensors
from warpwave.attn.decoding import Decoder
from warpwave.attn.fused import Fused
from warpwave.attn.plan import Plan
from warpwave.attn.problem import Indices
from warpwave.attn.tiles.pages import Store
from warpwave.runtime import queues


class Cached:
    """One problem, on one device: append, and then decode, or attend a long chunk as training does."""

    def __init__(self, problem: CacheProblem, plan: Plan, device: torch.device) -> None:
        self._problem, self._device, self._queue = problem, device, queues.queue_of(device)
        attention, arrays = problem.attention, problem.arrays
        table = arrays.page_table
        self._copies_table = table is not None and table.shape[1] > 1 and table.strides[1] != 1
        if self._copies_table:
            table = table._replace(strides=(table.shape[1], 1))
        store = Store(
            arrays.k_cache, arrays.v_cache, table, arrays.k_scale, arrays.v_scale, *problem.setting[:2], problem.added
        )
        self._as_bytes, self._append, self._new_q = problem.float8 is not None, None, None
        q_strides = arrays.q.strides
        if arrays.cos is not None:
            self._new_q = queues.allocator(device, attention.q, getattr(torch, attention.dtype))
            q_strides = operands.contiguous(attention, attention.q)
        if arrays.cos is not None or problem.added:
            self._append = self._queue.bind(kernels.append_launch(problem, store, plan.target))

        self._decoder = self._gather = None
        if "decode" in plan.tiles:
            self._decoder = Decoder(attention, plan, device, q_strides, store, problem.setting.splits)
            return
        strides = [q_strides, arrays.k_cache.strides, arrays.v_cache.strides]
        # Those kernels read whole blocks, and what lies behind the window may be NaN.
        if not (arrays.page_table is attention.options.left is problem.float8 is None):
            self._gather = self._queue.bind(kernels.gather_launch(problem, store, plan.target))
            self._new_k, self._new_v = (
                queues.allocator(device, shape, getattr(torch, attention.dtype)) for shape in (attention.k, attention.v)
            )
            strides[1:] = (operands.contiguous(attention, shape) for shape in (attention.k, attention.v))
        indices = attention.indices._replace(kv_starts=arrays.lengths)
        self._prefill = Fused(dataclasses.replace(attention, indices=indices), plan, device, strides)

    def run(self, x: Tensors, extras: Sequence[Tensor], with_lse: bool) -> tuple[Tensor, Tensor]:
        stream = self._queue.stream()
        if stream is None:
            with torch.cuda.device(self._device):
                return self.run(x, extras, with_lse)
        q, keys, values = x[:3]
        if self._as_bytes:
            keys, values = keys.view(torch.uint8), values.view(torch.uint8)
        lengths, starts = x.lengths.contiguous(), None if x.starts is None else x.starts.contiguous()
        paging = (x.page_table.contiguous() if self._copies_table else x.page_table, x.k_scale, x.v_scale)
        if self._append is not None:
            turned = None if self._new_q is None else self._new_q()
            self._append(stream, keys, values, turned, q, x.k, x.v, x.cos, x.sin, lengths, starts, *paging)
            q = q if turned is None else turned
        if self._decoder is not None:
            indices = Indices(None, None, None, None, lengths, starts, x.first, x.end, x.valid)
            return self._decoder.forward(q, keys, values, indices, extras, with_lse, paging)
        if self._gather is not None:
            gathered = self._new_k(), self._new_v()
            self._gather(stream, keys, values, *gathered, lengths, starts, *paging)
            keys, values = gathered
        return self._prefill.forward(q, keys, values, indices_of(self._problem, x), extras, with_lse)
