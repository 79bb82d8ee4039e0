"""From tensors to results: checking and choosing a backend once for each signature, then running it."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.layers.operands import described, signature
from warpwave.quant import reference
from warpwave.quant.packed import Packed
from warpwave.quant.plan import Plan, make_plan
from warpwave.quant.problem import DTYPES, Problem
from warpwave.runtime import backends, queues

Product = Callable[..., Tensor]
_slot: Callable[..., list[Product]] = queues.slots()


def multiply(
    x: Tensor, bias: Tensor | None, packed: Packed, backend: str | None, transposed: bool, onto: Tensor | None = None
) -> Tensor:
    """A new contiguous tensor; or with no bias, `onto`, which is such a tensor, after the product is added to it.

    This is on every call's path, so it only builds a flat cache key.
    """
    words, pairs, order, groups, packing = packed
    known = _slot(
        packing, backend, transposed, backends.setting(), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16,
        words.device, words.dtype, (words.data_ptr() | pairs.data_ptr()) % 16,
        words.is_contiguous() and pairs.is_contiguous(), onto is None or signature(onto),
        order is None or order.data_ptr() % 16 - 16, groups is None or groups.data_ptr() % 16 - 16,
        bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device, bias.data_ptr() % 16),
    )  # fmt: skip
    if not known:
        known.append(_prepare(x, bias, packed, backend, transposed, onto))
    return known[0](x, bias, packed) if onto is None else known[0](x, bias, packed, onto)


def validate(x: Tensor, bias: Tensor | None, packed: Packed, transposed: bool) -> None:
    """Serves fake tensors with symbolic shapes too."""
    packing, device = packed.packing, packed.words.device
    width = packing.outputs if transposed else packing.inputs
    if not x.dim() or x.shape[-1] != width:
        raise ValueError(f"x has shape {tuple(x.shape)}, but its last axis must be the layer's {width} inputs")
    if _name(x.dtype) not in DTYPES:
        raise ValueError(f"x has dtype {_name(x.dtype)}; it must be one of {', '.join(DTYPES)}")
    for name, tensor in (("x", x), ("the bias", bias)):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device} but the weights are on {device}")
    if bias is not None and (bias.shape != (packing.outputs,) or not bias.is_floating_point()):
        raise ValueError(f"the bias is {bias.dtype} {tuple(bias.shape)}; it must be {packing.outputs} floats")
    if packed.words.dtype != torch.int32 or packed.pairs.dtype != torch.int32:
        raise ValueError(f"the packed weights were converted to {packed.words.dtype}; they must stay int32")


def problem_of(x: Tensor, packed: Packed, transposed: bool = False) -> Problem:
    return Problem(packed.packing, math.prod(x.shape[:-1]), _name(x.dtype), packed.order is not None, transposed)


def plan_of(problem: Problem, device: torch.device, backend: str | None) -> Plan:
    return make_plan(problem, queues.queue_of(device).target, backend, backends.best_allowed())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _check_onto(x: Tensor, bias: Tensor | None, onto: Tensor, width: int) -> None:
    if bias is not None:
        raise ValueError("a product that is added to `onto` takes no bias; put the bias into `onto`")
    shape = (*x.shape[:-1], width)
    if (onto.shape, onto.dtype, onto.device) != (shape, x.dtype, x.device) or not onto.is_contiguous():
        raise ValueError(f"onto is {described(onto)}; it must be a contiguous {x.dtype} {shape} on {x.device}")


def _prepare(
    x: Tensor, bias: Tensor | None, packed: Packed, backend: str | None, transposed: bool, onto: Tensor | None
) -> Product:
    validate(x, bias, packed, transposed)
    if onto is not None:
        _check_onto(x, bias, onto, packed.packing.inputs if transposed else packed.packing.outputs)
    adds = onto is not None
    problem = problem_of(x, packed, transposed)
    plan = plan_of(problem, x.device, backend)
    backends.warn_if_fallen_back(plan.backend, plan.target, plan.declined, backend, backends.best_allowed())
    if plan.backend == "reference" or not (x.numel() and packed.words.numel()):  # Or nothing to launch on.
        product: Product = functools.partial(_reference, transposed)
    else:
        from warpwave.quant import fused  # This needs Triton.

        if adds and fused.can_add(problem, plan):
            return fused.prepare(x, bias, packed, problem, plan, adds)
        product = fused.prepare(x, bias, packed, problem, plan)
    return (lambda x, bias, packed, onto: onto.add_(product(x, bias, packed))) if adds else product


def _reference(transposed: bool, x: Tensor, bias: Tensor | None, packed: Packed) -> Tensor:
    return reference.multiply(x, packed, bias, transposed)
