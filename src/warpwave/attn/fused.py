"""Running the `portable` and `hopper` kernels on torch tensors: buffers, copies, and the order of launches.

Constructors work out everything that can be known ahead, since what is left runs on every call.
"""

import abc
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import operands
from warpwave.attn.plan import Plan
from warpwave.attn.problem import Axes, Indices, Problem
from warpwave.attn.tiles.sequence import TABLE_WIDTH
from warpwave.attn.tiles.table import table_launch
from warpwave.runtime import queues

_Gradients = tuple[Tensor, Tensor, Tensor]
_NO_SCHEDULE = (None,) * 4


class _Input:
    """How the kernels read a tensor with these strides: in place, or from a copy if they cannot do so in vectors."""

    def __init__(self, problem: Problem, shape: Axes, given: Sequence[int]) -> None:
        strides = operands.strides_of(problem, shape, given)
        self.copied = strides is None
        self.strides = operands.new_strides(problem, shape) if strides is None else strides

    def readable(self, x: Tensor) -> Tensor:
        if self.copied:
            return x.clone(memory_format=torch.contiguous_format)
        return _aligned(x) if x.data_ptr() % 16 else x


def _aligned(x: Tensor) -> Tensor:
    """A copy with the same strides."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())


class Fused:
    """One problem, on one device, with one set of input strides."""

    def __init__(self, problem: Problem, plan: Plan, device: torch.device, strides: Sequence[Sequence[int]]) -> None:
        self.problem, self.plan, self.device, self.queue = problem, plan, device, queues.queue_of(device)
        self.launches = importlib.import_module(f"warpwave.attn.{plan.backend}.launches")
        shapes = (problem.q, problem.k, problem.v)
        self.inputs = tuple(_Input(problem, shape, given) for shape, given in zip(shapes, strides, strict=True))
        self._copies = any(x.copied for x in self.inputs)
        self._new_out = self.allocator(problem.out)
        self._new_lse = queues.allocator(device, problem.lse_shape, torch.float32)
        self._null = torch.empty(0, dtype=torch.float32, device=device)
        self._schedule = self.scheduler(plan.tiles["forward"].block_q, (problem.out,), of_keys=False)
        self._forward = self.queue.bind(self.launches.forward(problem, plan, tuple(x.strides for x in self.inputs)))
        self._backwards: dict[tuple[Any, ...], _Backward] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indices: Indices, with_lse: bool) -> tuple[Tensor, Tensor]:
        stream = self.queue.stream()
        if stream is None:
            with torch.cuda.device(self.device):
                return self.forward(q, k, v, indices, with_lse)
        if self._copies or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
            q, k, v = map(_Input.readable, self.inputs, (q, k, v))
        out, lse = self._new_out(), self._new_lse() if with_lse else self._null
        self._forward(stream, q, k, v, out, lse, *self._schedule(stream, indices, out, None, lse))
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
    ) -> _Gradients:
        stream = self.queue.stream()
        if stream is None:
            with torch.cuda.device(self.device):
                return self.backward(q, k, v, out, lse, dout, dlse, indices)
        key = (dout.stride(), dlse is None)
        backward = self._backwards.get(key)
        if backward is None:
            kind = _HopperBackward if self.plan.backend == "hopper" else _PortableBackward
            backward = self._backwards[key] = kind(self, dout.stride())
        return backward.run(stream, (q, k, v, dout, out.contiguous()), lse, dlse, indices)

    def allocator(self, shape: Axes, dtype: str | None = None) -> Callable[[], Tensor]:
        return queues.allocator(self.device, self.problem.laid_out(shape), getattr(torch, dtype or self.problem.dtype))

    def scheduler(self, block: int, results: tuple[Axes, ...], *, of_keys: bool) -> Callable[..., tuple[Any, ...]]:
        """A function that lists the tiles, clears the padding of `results`, and returns a kernel's last buffers."""
        if not operands.has_table(self.problem):
            return lambda stream, indices, result, second, lse: _NO_SCHEDULE
        launch = table_launch(self.problem, block, results, of_keys=of_keys)
        run = self.queue.bind(launch)
        new_table = queues.allocator(self.device, (launch.grid, TABLE_WIDTH.value), torch.int32)

        def schedule(stream: int, indices: Indices, *to_clear: Tensor | None) -> tuple[Any, ...]:
            table, spans = new_table(), indices[6:]
            run(stream, table, *[x if x is None else x.contiguous() for x in indices[:6]], *spans, *to_clear)
            return table, *spans

        return schedule


class _Backward(abc.ABC):
    """What both backends do around their kernels."""

    def __init__(self, fused: Fused, dout_strides: Sequence[int], key_pass: str) -> None:
        problem, block = fused.problem, fused.plan.tiles[key_pass].block_kv
        out_strides = (dout_strides, operands.contiguous(problem, problem.out))
        self._inputs = (*fused.inputs, *(_Input(problem, problem.out, given) for given in out_strides))
        self.strides = tuple(x.strides for x in self._inputs[:4])
        self.splits = operands.group_splits(problem, fused.plan.target, block)
        partial = operands.split_heads(problem, self.splits)
        self.schedule_keys = fused.scheduler(block, partial, of_keys=True)
        self._new_dq, self._new_dk, self._new_dv = map(fused.allocator, (problem.q, *partial))
        self._new_statistics = queues.allocator(fused.device, (*problem.lse_shape, 2), torch.float32)
        self._head_axis = problem.options.layout.index("h")

    def run(
        self, stream: int, inputs: Sequence[Tensor], lse: Tensor, dlse: Tensor | None, indices: Indices
    ) -> _Gradients:
        dq, dk, dv = grads = self._new_dq(), self._new_dk(), self._new_dv()
        rows = (lse.contiguous(), None if dlse is None else dlse.contiguous(), self._new_statistics())
        self.launch(stream, [*map(_Input.readable, self._inputs, inputs)], rows, grads, indices)
        return grads if self.splits == 1 else (dq, self._sum_of_splits(dk), self._sum_of_splits(dv))

    def _sum_of_splits(self, x: Tensor) -> Tensor:
        return x.unflatten(self._head_axis, (-1, self.splits)).sum(self._head_axis + 1, dtype=x.dtype)

    @abc.abstractmethod
    def launch(
        self, stream: int, inputs: list[Tensor], rows: tuple[Any, ...], grads: _Gradients, indices: Indices
    ) -> None:
        """`inputs` is q, k, v, dout and out; `rows` is the LSE, its gradient, and room for the statistics."""


class _PortableBackward(_Backward):
    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        super().__init__(fused, dout_strides, "dkdv")
        problem, plan, bind = fused.problem, fused.plan, fused.queue.bind
        self._schedule_queries = fused.scheduler(plan.tiles["dq"].block_q, (problem.q,), of_keys=False)
        self._dq = bind(fused.launches.dq(problem, plan, self.strides))
        dkdv = fused.launches.dkdv(problem, plan, self.strides, self.splits)
        self._dkdv, self._dv_apart = bind(dkdv), bind(dkdv) if plan.tiles["dkdv"].apart else None

    def launch(
        self, stream: int, inputs: list[Tensor], rows: tuple[Any, ...], grads: _Gradients, indices: Indices
    ) -> None:
        dq, dk, dv = grads
        self._dq(stream, *inputs, dq, *rows, *self._schedule_queries(stream, indices, dq, None, None))
        rest = (rows[2], *self.schedule_keys(stream, indices, dk, dv, None))
        if self._dv_apart is not None:
            self._dv_apart(stream, *inputs[:4], None, dv, *rest)
        self._dkdv(stream, *inputs[:4], dk, dv if self._dv_apart is None else None, *rest)


class _HopperBackward(_Backward):
    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        super().__init__(fused, dout_strides, "backward")
        problem, plan, bind = fused.problem, fused.plan, fused.queue.bind
        self._new_dq_sum = fused.allocator(problem.q, "float32")
        self._begin = bind(fused.launches.begin_backward(problem, plan, self.strides[3]))
        self._backward = bind(fused.launches.backward(problem, plan, self.strides, self.splits))
        self._finish = bind(fused.launches.finish_backward(problem, plan))

    def launch(
        self, stream: int, inputs: list[Tensor], rows: tuple[Any, ...], grads: _Gradients, indices: Indices
    ) -> None:
        (q, k, v, dout, out), (dq, dk, dv), dq_sum = inputs, grads, self._new_dq_sum()
        schedule = self.schedule_keys(stream, indices, dk, dv, None)
        self._begin(stream, out, dout, dq_sum, *rows)
        self._backward(stream, q, k, v, dout, dk, dv, dq_sum, rows[2], *schedule)
        self._finish(stream, dq_sum, dq)
