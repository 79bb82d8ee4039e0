"""Running the `portable` and `hopper` kernels on torch tensors: buffers, copies, and the order of launches."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import operands
from warpwave.attn.operands import Strides
from warpwave.attn.plan import Plan
from warpwave.attn.problem import Axes, Indices, Problem
from warpwave.attn.tiles.sequence import TABLE_WIDTH
from warpwave.attn.tiles.table import table_launch
from warpwave.runtime.launch import Queue

_NO_SCHEDULE = (None,) * 4
_Scheduler = Callable[[Indices, Tensor, Tensor | None, Tensor | None], tuple[Any, ...]]


class _Input:
    """How the kernels read a tensor with these strides: in place, or from a copy if they cannot do so in vectors."""

    def __init__(self, problem: Problem, shape: Axes, given: Sequence[int]) -> None:
        strides = operands.strides_of(problem, shape, given)
        self.copied = strides is None
        self.strides = operands.new_strides(problem, shape) if strides is None else strides
        self._given = given

    def __call__(self, x: Tensor) -> Tensor:
        if self.copied:
            return x.clone(memory_format=torch.contiguous_format)
        if x.data_ptr() % 16:  # Only the start is misaligned, so the copy keeps the strides.
            extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, self._given, strict=True))
            return x.as_strided((extent,), (1,)).clone().as_strided(x.shape, self._given)
        return x


class Fused:
    """One problem with one set of input strides. Everything that can be is worked out once, here."""

    def __init__(self, problem: Problem, plan: Plan, queue: Queue, strides: tuple[Sequence[int], ...]) -> None:
        self.problem, self.plan, self.queue = problem, plan, queue
        self.launches = importlib.import_module(f"warpwave.attn.{plan.backend}.launches")
        shapes = (problem.q, problem.k, problem.v)
        self.inputs = tuple(_Input(problem, shape, given) for shape, given in zip(shapes, strides, strict=True))
        self._out_shape, self._lse_shape = problem.laid_out(problem.out), problem.lse_shape
        self._schedule = self.scheduler(plan.tiles["forward"].block_q, (problem.out,), of_keys=False)
        self._forward = queue.bind(self.launches.forward(problem, plan, tuple(x.strides for x in self.inputs)))
        self._backwards: dict[tuple[Any, ...], _Backward] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indices: Indices) -> tuple[Tensor, Tensor]:
        read_q, read_k, read_v = self.inputs
        out, lse = q.new_empty(self._out_shape), q.new_empty(self._lse_shape, dtype=torch.float32)
        self._forward(read_q(q), read_k(k), read_v(v), out, lse, *self._schedule(indices, out, None, lse))
        return out, lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, indices: Indices
    ) -> tuple[Tensor, Tensor, Tensor]:
        key = (dout.stride(), dlse is None)
        run = self._backwards.get(key)
        if run is None:
            kind = _HopperBackward if self.plan.backend == "hopper" else _PortableBackward
            run = self._backwards[key] = kind(self, dout.stride())
        return run(q, k, v, out, lse, dout, dlse, indices)

    def scheduler(self, block: int, results: tuple[Axes, ...], *, of_keys: bool) -> _Scheduler:
        """A function that lists the tiles, clears the padding of `results`, and returns a kernel's last four buffers."""
        if not operands.has_table(self.problem):
            return _no_schedule
        launch = table_launch(self.problem, block, results, of_keys=of_keys)
        run, shape = self.queue.bind(launch), (launch.grid, TABLE_WIDTH.value)

        def schedule(indices: Indices, result: Tensor, second: Tensor | None, lse: Tensor | None) -> tuple[Any, ...]:
            table, spans = result.new_empty(shape, dtype=torch.int32), indices[6:]
            run(table, *[x if x is None else x.contiguous() for x in indices[:6]], *spans, result, second, lse)
            return table, *spans

        return schedule


def _no_schedule(indices: Indices, result: Tensor, second: Tensor | None, lse: Tensor | None) -> tuple[Any, ...]:
    return _NO_SCHEDULE


class _Backward:
    """What both backends do around their kernels."""

    def __init__(self, fused: Fused, dout_strides: Sequence[int], key_pass: str) -> None:
        problem, block = fused.problem, fused.plan.tiles[key_pass].block_kv
        self.inputs = (*fused.inputs, _Input(problem, problem.out, dout_strides))
        self.strides: tuple[Strides, ...] = tuple(x.strides for x in self.inputs)
        self.splits = operands.group_splits(problem, fused.plan.target, block)
        partial = operands.split_heads(problem, self.splits)
        self.schedule_keys = fused.scheduler(block, partial, of_keys=True)
        self._read_out = _Input(problem, problem.out, operands.contiguous(problem, problem.out))
        self._shapes = [problem.laid_out(shape) for shape in (problem.q, *partial)]
        self._statistics_shape = (*problem.lse_shape, 2)
        self._head_axis = problem.options.layout.index("h")

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, indices: Indices
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = [read(x) for read, x in zip(self.inputs, (q, k, v, dout), strict=True)]
        dq, dk, dv = [q.new_empty(shape) for shape in self._shapes]
        rows = (lse.contiguous(), None if dlse is None else dlse.contiguous(), lse.new_empty(self._statistics_shape))
        self.launch(inputs, self._read_out(out.contiguous()), rows, dq, dk, dv, indices)
        if self.splits > 1:
            dk, dv = [x.unflatten(self._head_axis, (-1, self.splits)).sum(self._head_axis + 1, dtype=x.dtype) for x in (dk, dv)]
        return dq, dk, dv

    def launch(
        self, inputs: list[Tensor], out: Tensor, rows: tuple[Any, ...], dq: Tensor, dk: Tensor, dv: Tensor, indices: Indices
    ) -> None:
        """`inputs` is q, k, v and dout; `rows` is the LSE, its gradient, and room for the statistics."""
        raise NotImplementedError


class _PortableBackward(_Backward):
    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        super().__init__(fused, dout_strides, "dkdv")
        problem, plan, bind = fused.problem, fused.plan, fused.queue.bind
        self._schedule_queries = fused.scheduler(plan.tiles["dq"].block_q, (problem.q,), of_keys=False)
        self._dq = bind(fused.launches.dq(problem, plan, self.strides))
        self._dkdv = bind(fused.launches.dkdv(problem, plan, self.strides, self.splits))

    def launch(
        self, inputs: list[Tensor], out: Tensor, rows: tuple[Any, ...], dq: Tensor, dk: Tensor, dv: Tensor, indices: Indices
    ) -> None:
        self._dq(*inputs, out, dq, *rows, *self._schedule_queries(indices, dq, None, None))
        self._dkdv(*inputs, dk, dv, rows[2], *self.schedule_keys(indices, dk, dv, None))


class _HopperBackward(_Backward):
    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        super().__init__(fused, dout_strides, "backward")
        problem, plan, bind = fused.problem, fused.plan, fused.queue.bind
        self._begin = bind(fused.launches.begin_backward(problem, plan, self.strides[3]))
        self._backward = bind(fused.launches.backward(problem, plan, self.strides, self.splits))
        self._finish = bind(fused.launches.finish_backward(problem, plan))

    def launch(
        self, inputs: list[Tensor], out: Tensor, rows: tuple[Any, ...], dq: Tensor, dk: Tensor, dv: Tensor, indices: Indices
    ) -> None:
        dq_sum = dq.new_empty(dq.shape, dtype=torch.float32)
        schedule = self.schedule_keys(indices, dk, dv, None)
        self._begin(out, inputs[3], dq_sum, *rows)
        self._backward(*inputs, dk, dv, dq_sum, rows[2], *schedule)
        self._finish(dq_sum, dq)
