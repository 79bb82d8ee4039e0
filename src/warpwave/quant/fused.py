"""A product on a GPU backend: its launches bound once, and the buffers between them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.layers.operands import copied, is_tidy, row_stride
from warpwave.quant import dense
from warpwave.quant.dense import Step
from warpwave.quant.packed import Packed
from warpwave.quant.plan import Plan
from warpwave.quant.problem import Problem
from warpwave.quant.shared import operands, passes
from warpwave.runtime import queues
from warpwave.runtime.launch import Queue


def can_add(problem: Problem, plan: Plan) -> bool:
    """Whether BLAS writes the result, and so can add to what is there."""
    return not problem.reordered if problem.transposed else plan.tiles.kernel == "dense"


def prepare(
    x: Tensor, bias: Tensor | None, packed: Packed, problem: Problem, plan: Plan, adds: bool = False
) -> Callable[..., Tensor]:
    """For every call with these shapes, strides and alignments. With `adds`, each brings a tensor to add to."""
    packing, device, queue = problem.packing, x.device, queues.queue_of(x.device)
    width = packing.inputs if problem.transposed else packing.outputs
    new_out = queues.allocator(device, (*x.shape[:-1], width), x.dtype)
    stride = row_stride(x, x.shape[-1])
    # Views into a flat buffer, as sharding and offloading make them, may lie anywhere.
    copies = stride is None, not is_tidy(bias), not all(map(is_tidy, packed[:4]))
    untidy, stride = any(copies), x.shape[-1] if stride is None else stride
    if problem.transposed and problem.reordered:
        step = _restoring(problem, plan, queue, x)
    elif problem.transposed:
        step = dense.backward(problem, plan, queue, x, adds)
    elif problem.reordered and (plan.backend, plan.tiles.kernel) != ("hopper", "vector"):
        step = _reordering(problem, plan, queue, x, stride, adds)
    else:
        step = _product(problem, plan, queue, x, stride, adds)

    def run(x: Tensor, bias: Tensor | None, packed: Packed, onto: Tensor | None = None) -> Tensor:
        stream = queue.stream()
        if stream is None:
            with torch.cuda.device(device):
                return run(x, bias, packed, onto)
        if untidy:
            x = copied(x) if copies[0] else x
            bias = copied(bias) if copies[1] and bias is not None else bias
            packed = _tidied(packed) if copies[2] else packed
        out = new_out() if onto is None else onto
        step(stream, x, bias, packed, out)
        return out

    return run


def _tidied(packed: Packed) -> Packed:
    words, pairs, order, groups, packing = packed
    order, groups = (x if x is None else copied(x) for x in (order, groups))
    return Packed(copied(words), copied(pairs), order, groups, packing)


def _reordering(problem: Problem, plan: Plan, queue: Queue, like: Tensor, stride: int, adds: bool) -> Step:
    """The product, after a pass that puts x in the weights' order."""
    inputs = problem.packing.inputs
    reorder = queue.bind(passes.reorder(problem, plan, stride))
    product = _product(problem, plan, queue, like, inputs, adds)
    new_x = queues.allocator(like.device, (problem.rows, inputs), like.dtype)

    def step(stream: int, x: Tensor, bias: Tensor | None, packed: Packed, out: Tensor) -> None:
        reordered = new_x()
        reorder(stream, x, packed.order, reordered)
        product(stream, reordered, bias, packed, out)

    return step


def _restoring(problem: Problem, plan: Plan, queue: Queue, like: Tensor) -> Step:
    """The gradient, and then a pass that puts it in x's order."""
    inputs = problem.packing.inputs
    gradient = dense.backward(problem, plan, queue, like)
    reorder = queue.bind(passes.reorder(problem, plan, inputs))
    new_dx = queues.allocator(like.device, (problem.rows, inputs), like.dtype)

    def step(stream: int, grad: Tensor, bias: Tensor | None, packed: Packed, out: Tensor) -> None:
        assert packed.order is not None
        gradient(stream, grad, bias, packed, stored := new_dx())
        positions = torch.arange(inputs, dtype=torch.int32, device=out.device)
        reorder(stream, stored, torch.empty_like(positions).scatter_(0, packed.order.long(), positions), out)

    return step


def _product(problem: Problem, plan: Plan, queue: Queue, like: Tensor, stride: int, adds: bool) -> Step:
    if plan.tiles.kernel == "dense":
        return dense.forward(problem, plan, queue, like, adds)
    spec, sizes = operands.describe(problem, plan, stride)
    if plan.backend == "portable":
        from warpwave.quant.portable.kernels import product
    else:
        from warpwave.quant.hopper.launches import product
    multiply = queue.bind(product(plan, spec, sizes))
    if (plan.backend, plan.tiles.kernel) == ("hopper", "vector"):
        return lambda stream, x, bias, packed, out: multiply(stream, x, *packed[:3], bias, out)
    if plan.splits == 1:
        unused = _no_sums(like.device)
        return lambda stream, x, bias, packed, out: multiply(
            stream, x, packed.words, packed.pairs, packed.groups, bias, out, unused
        )
    add = queue.bind(passes.add(spec, sizes))
    new_sums = queues.allocator(like.device, (plan.splits, problem.rows, problem.packing.outputs), torch.float32)

    def step(stream: int, x: Tensor, bias: Tensor | None, packed: Packed, out: Tensor) -> None:
        sums = new_sums()
        multiply(stream, x, packed.words, packed.pairs, packed.groups, bias, out, sums)
        add(stream, sums, bias, out)

    return step


@functools.cache
def _no_sums(device: torch.device) -> Tensor:
    """A null pointer of the right type, so that one kernel serves with splits and without."""
    return torch.empty(0, dtype=torch.float32, device=device)
