"""Running the `portable` and `hopper` kernels on torch tensors: buffers, copies, and the order of launches.

Constructors work out everything that can be known ahead, since what is left runs on every call.
"""

import abc
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import operands
from warpwave.attn.forms import Form
from warpwave.attn.mods.band import as_window
from warpwave.attn.plan import Plan
from warpwave.attn.portable import launches as portable
from warpwave.attn.problem import Axes, Indices, Problem
from warpwave.attn.reference import sink_gradient
from warpwave.attn.scheduling import scheduler
from warpwave.attn.tuning import Tiles
from warpwave.runtime import queues
from warpwave.runtime.launch import Queue

_Gradients = tuple[Tensor, Tensor, Tensor]


class _Input:
    """How the kernels read a tensor with these strides: in place, or from a copy if they cannot do so in vectors."""

    def __init__(self, problem: Problem, shape: Axes, given: Sequence[int]) -> None:
        strides = operands.strides_of(problem, shape, given)
        self.copied = strides is None
        self.strides = operands.new_strides(problem, shape) if strides is None else strides

    def readable(self, x: Tensor) -> Tensor:
        if self.copied:
            return x.clone(memory_format=torch.contiguous_format)
        return aligned(x)


def aligned(x: Tensor) -> Tensor:
    """`x` if it starts on 16 bytes, or else a copy with the same strides."""
    if x.data_ptr() % 16 == 0:
        return x
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride())


def needs_real_lse(problem: Problem) -> bool:
    """AMD's compiler looks at the size of the first call's buffers, and would address a null LSE with 32 bits."""
    return 4 * math.prod(problem.lse_shape) >= 2**31


class Fused:
    """One problem, on one device, with one set of input strides."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        device: torch.device,
        strides: Sequence[Sequence[int]],
        form: Form | None = None,
        queue: Queue | None = None,
    ) -> None:
        """With a `form`, the forward gives its output as that sees it. Unless it `copies`, it takes inputs so too.

        Launches go to `queue`, which is by default the device's.
        """
        problem = as_window(problem)
        self.problem, self.plan, self.device, self.queue = problem, plan, device, queue or queues.queue_of(device)
        self.launches = importlib.import_module(f"warpwave.attn.{plan.backend}.launches")
        shapes = (problem.q, problem.k, problem.v)
        self.inputs = tuple(_Input(problem, shape, given) for shape, given in zip(shapes, strides, strict=True))
        self.given_strides = strides
        self.copies = any(x.copied for x in self.inputs)
        self._new_out = self.allocator(problem.out)
        if form is not None:
            seen = form.seen_output(torch.empty(problem.laid_out(problem.out), device="meta"))
            self._new_out = queues.allocator(device, seen.shape, getattr(torch, problem.dtype), seen.stride())
        self._new_lse = queues.allocator(device, problem.lse_shape, torch.float32)
        self._null = torch.empty(0, dtype=torch.float32, device=device)
        self._always_lse = needs_real_lse(problem)
        self._schedule = self.scheduler(plan.tiles["forward"], (problem.out,), of_keys=False)
        launch = self.launches.forward(problem, plan, tuple(x.strides for x in self.inputs))
        self.spec, self._forward = launch.spec, self.queue.bind(launch)
        self._backwards: dict[tuple[Any, ...], _Backward] = {}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, indices: Indices, extras: Sequence[Tensor], with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        stream = self.queue.stream()
        if stream is None:
            with torch.cuda.device(self.device):
                return self.forward(q, k, v, indices, extras, with_lse)
        if self.copies or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
            q, k, v = map(_Input.readable, self.inputs, (q, k, v))
        out, lse = self._new_out(), self._new_lse() if with_lse or self._always_lse else self._null
        schedule = self._schedule(stream, indices, extras, None, out, None, lse)
        self._forward(stream, q, k, v, out, *self.launches.tails(self.spec, k, v), lse, *schedule)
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
        stream = self.queue.stream()
        if stream is None:
            with torch.cuda.device(self.device):
                return self.backward(q, k, v, out, lse, dout, dlse, indices, extras)
        key = (dout.stride(), dlse is None)
        backward = self._backwards.get(key)
        if backward is None:
            backward = self._backwards[key] = self.new_backward(dout.stride())
        made = backward.run(stream, (q, k, v, dout, out.contiguous()), lse, dlse, indices, extras)
        return backward.finish(made, lse, extras)

    def new_backward(self, dout_strides: Sequence[int]) -> "_Backward":
        return (_DqFirst if "dq" in self.plan.tiles else _AllAtOnce)(self, dout_strides)

    def allocator(self, shape: Axes, dtype: str | None = None) -> Callable[[], Tensor]:
        return queues.allocator(self.device, self.problem.laid_out(shape), getattr(torch, dtype or self.problem.dtype))

    def scheduler(self, tiles: Tiles, results: tuple[Axes, ...], *, of_keys: bool) -> Callable[..., tuple[Any, ...]]:
        return scheduler(self.problem, self.device, self.queue, tiles, results, of_keys=of_keys)


class _Backward(abc.ABC):
    """What both ways of the backward do around their kernels."""

    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        problem, tiles = fused.problem, fused.plan.tiles["dkdv" if fused.plan.backend == "portable" else "backward"]
        out_strides = (dout_strides, operands.contiguous(problem, problem.out))
        self._inputs = (*fused.inputs, *(_Input(problem, problem.out, given) for given in out_strides))
        self.strides = tuple(x.strides for x in self._inputs[:4])
        self.splits = operands.group_splits(problem, fused.plan.target, tiles.block_kv)
        partial = operands.split_heads(problem, self.splits)
        self.schedule_keys = fused.scheduler(tiles, partial, of_keys=True)
        self._new_dq, self._new_dk, self._new_dv = map(fused.allocator, (problem.q, *partial))
        self._new_statistics = queues.allocator(fused.device, (*problem.lse_shape, 2), torch.float32)
        self._head_axis = problem.options.layout.index("h")
        self._wanted, self._sinks = problem.variant.gradients, problem.variant.slot("sinks")
        self._summed = problem.summed_gradients()

    def run(
        self,
        stream: int,
        inputs: Sequence[Tensor],
        lse: Tensor,
        dlse: Tensor | None,
        indices: Indices,
        extras: Sequence[Tensor],
    ) -> tuple[_Gradients, Any, Tensor]:
        """dq, dk and dv by split, the extras' gradients, and the rows' statistics."""
        grads = self._new_dq(), self._new_dk(), self._new_dv()
        rows = (lse.contiguous(), None if dlse is None else dlse.contiguous(), self._new_statistics())
        sums = tuple([self._zeros(slot, x) for slot, x in enumerate(extras)]) if self._wanted else None
        self.launch(stream, [*map(_Input.readable, self._inputs, inputs)], rows, grads, (indices, extras, sums))
        return grads, sums, rows[2]

    def finish(self, made: tuple[_Gradients, Any, Tensor], lse: Tensor, extras: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The gradients, from what `run` has `made`."""
        (dq, dk, dv), sums, statistics = made
        if self.splits > 1:
            dk, dv = self._sum_of_splits(dk), self._sum_of_splits(dv)
        if sums is None:
            return dq, dk, dv
        found = {slot: sums[slot] for slot in self._wanted}
        if self._sinks in found:
            found[self._sinks] = sink_gradient(extras[self._sinks], lse, statistics[..., 1])
        return dq, dk, dv, *(total.to(extras[slot].dtype) for slot, total in found.items())

    def _zeros(self, slot: int, x: Tensor) -> Any:
        if slot not in self._wanted or slot == self._sinks:
            return None
        return x.new_zeros(x.shape, dtype=torch.float32 if slot in self._summed else x.dtype)

    def _sum_of_splits(self, x: Tensor) -> Tensor:
        return x.unflatten(self._head_axis, (-1, self.splits)).sum(self._head_axis + 1, dtype=x.dtype)

    @abc.abstractmethod
    def launch(
        self, stream: int, inputs: list[Tensor], rows: tuple[Any, ...], grads: _Gradients, given: tuple[Any, ...]
    ) -> None:
        """`inputs` is q, k, v, dout and out; `rows` is the LSE, its gradient, and room for the statistics.

        `given` is the indices, the extras and their gradients, for a scheduler.
        """


class _DqFirst(_Backward):
    """The portable kernel for dq, then either backend's for dk and dv. Every sum has a fixed order."""

    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        super().__init__(fused, dout_strides)
        problem, plan, bind = fused.problem, fused.plan, fused.queue.bind
        self._schedule_queries = fused.scheduler(plan.tiles["dq"], (problem.q,), of_keys=False)
        self._dq = bind(portable.dq(problem, plan, self.strides))
        dkdv = fused.launches.dkdv(problem, plan, self.strides, self.splits)
        apart = plan.backend == "portable" and plan.tiles["dkdv"].apart
        self._dkdv, self._dv_apart = bind(dkdv), bind(dkdv) if apart else None
        self._no_dq_sum = (None,) if plan.backend == "hopper" else ()

    def launch(
        self, stream: int, inputs: list[Tensor], rows: tuple[Any, ...], grads: _Gradients, given: tuple[Any, ...]
    ) -> None:
        dq, dk, dv = grads
        self._dq(stream, *inputs, dq, *rows, *self._schedule_queries(stream, *given, dq, None, None))
        rest = (*self._no_dq_sum, rows[2], *self.schedule_keys(stream, *given[:2], None, dk, dv, None))
        if self._dv_apart is not None:
            self._dv_apart(stream, *inputs[:4], None, dv, *rest)
        self._dkdv(stream, *inputs[:4], dk, dv if self._dv_apart is None else None, *rest)


class _AllAtOnce(_Backward):
    """The hopper kernel for all three gradients, between its bookends."""

    def __init__(self, fused: Fused, dout_strides: Sequence[int]) -> None:
        super().__init__(fused, dout_strides)
        problem, plan, bind = fused.problem, fused.plan, fused.queue.bind
        self._new_dq_sum = fused.allocator(problem.q, "float32")
        self._begin = bind(fused.launches.begin_backward(problem, plan, self.strides[3]))
        self._backward = bind(fused.launches.backward(problem, plan, self.strides, self.splits))
        self._finish = bind(fused.launches.finish_backward(problem, plan))

    def launch(
        self, stream: int, inputs: list[Tensor], rows: tuple[Any, ...], grads: _Gradients, given: tuple[Any, ...]
    ) -> None:
        (q, k, v, dout, out), (dq, dk, dv), dq_sum = inputs, grads, self._new_dq_sum()
        schedule = self.schedule_keys(stream, *given[:2], None, dk, dv, None)
        self._begin(stream, out, dout, dq_sum, *rows)
        self._backward(stream, q, k, v, dout, dk, dv, dq_sum, rows[2], *schedule)
        self._finish(stream, dq_sum, dq)
