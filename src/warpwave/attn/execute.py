"""From tensors to results: validating and planning once for each signature, then running the backend."""

import functools
import warnings
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from warpwave.attn import checks
from warpwave.attn.plan import Plan, make_plan
from warpwave.attn.problem import NO_INDICES, Array, Indices, Options, Problem, validate
from warpwave.attn.reference import Reference
from warpwave.runtime.backends import best_allowed
from warpwave.runtime.launch import Queue
from warpwave.runtime.queues import queue_of

_Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


class Backend(Protocol):
    """Runs one problem. Results are new contiguous tensors."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indices: Indices) -> tuple[Tensor, Tensor]: ...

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
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class Call(NamedTuple):
    problem: Problem
    plan: Plan
    backend: Backend


def prepare(q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options) -> Call:
    """The call for tensors like these. This is on every call's path, so it only builds a cache key."""
    device = q.device
    return _prepare(
        (q.shape, q.stride(), q.dtype, device),
        (k.shape, k.stride(), k.dtype, k.device),
        (v.shape, v.stride(), v.dtype, v.device),
        indices if indices is NO_INDICES else tuple([x if x is None else _signature(x) for x in indices]),
        options,
        queue_of(device),
        best_allowed(),
    )


def forward(
    call: Call, q: Tensor, k: Tensor, v: Tensor, indices: Indices, max_lengths: checks.MaxLengths
) -> tuple[Tensor, Tensor]:
    if indices is not NO_INDICES and checks.wanted(q.device):
        checks.check_values(call.problem, indices, max_lengths)
    return call.backend.forward(q, k, v, indices)


def describe(q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options) -> Problem:
    """Validate without planning. Serves fake tensors with symbolic shapes too."""
    signatures = tuple(x if x is None else _signature(x) for x in indices)
    return _problem(_signature(q), _signature(k), _signature(v), signatures, options)


def _signature(x: Tensor) -> _Signature:
    return x.shape, x.stride(), x.dtype, x.device


def _array(signature: _Signature) -> Array:
    shape, strides, dtype, device = signature
    return Array(tuple(shape), strides, str(dtype).removeprefix("torch."), str(device))


def _problem(q: _Signature, k: _Signature, v: _Signature, indices: tuple[Any, ...], options: Options) -> Problem:
    return validate(_array(q), _array(k), _array(v), Indices(*(x and _array(x) for x in indices)), options)


@functools.lru_cache(maxsize=1024)
def _prepare(
    q: _Signature,
    k: _Signature,
    v: _Signature,
    indices: tuple[Any, ...],
    options: Options,
    queue: Queue,
    best: str | None,
) -> Call:
    problem = _problem(q, k, v, indices, options)
    plan = make_plan(problem, queue.target, best)
    if plan.backend == "reference" and q[3].type != "cpu" and "reference" not in (options.backend, best):
        _warn_once(f"warpwave is using its slow reference backend on {plan.target.name}: {plan.declined['portable']}")
    if plan.backend == "reference" or problem.empty:  # With no scores there is nothing to launch, only zeros to return.
        return Call(problem, plan, Reference(problem))
    from warpwave.attn.fused import Fused  # Needs Triton.

    return Call(problem, plan, Fused(problem, plan, queue, (q[1], k[1], v[1])))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
