"""From tensors to results: validating and planning once for each signature, then running the backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from warpwave.attn.forms import FORMS
from warpwave.attn.overrides import overrides
from warpwave.attn.plan import Decode, Plan, make_plan
from warpwave.attn.problem import NO_INDICES, Indices, Options, Problem, validate
from warpwave.attn.reference import Reference
from warpwave.attn.variant import Array
from warpwave.runtime import backends, queues

_Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


class Backend(Protocol):
    """Runs one problem. Results are new contiguous tensors."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, indices: Indices, extras: Sequence[Tensor], with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        """The second result means nothing unless `with_lse`."""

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
        """dq, dk, dv, and the gradient of each of `Variant.gradients`."""


class Call(NamedTuple):
    problem: Problem
    backend: Backend
    needs_views: bool = False  # whether a call in one of the `FORMS` must be made again in its real layout


def prepare(q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options, extras: Sequence[Tensor] = ()) -> Call:
    """The call for tensors like these. This is on every call's path, so it only builds a flat cache key."""
    signatures = None if indices is NO_INDICES else tuple([x if x is None else _signature(x) for x in indices])
    call = _prepare(
        options, signatures, tuple(map(_signature, extras)) if extras else (), backends.setting(),
        q.shape, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
    )  # fmt: skip
    if options.deterministic and options.variant.gradients and not isinstance(call.backend, Reference):
        _refuse_unordered_sums(call.problem)
    return call


def describe(
    q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options, extras: Sequence[Tensor] = ()
) -> Problem:
    """Validate without planning. Serves fake tensors with symbolic shapes too."""
    arrays = Indices(*(x if x is None else array(x) for x in indices))
    return validate(array(q), array(k), array(v), arrays, options, tuple(map(array, extras)))


def plan_for(problem: Problem, device: torch.device, decode: Decode | None = None) -> Plan:
    target = queues.queue_of(device).target
    return make_plan(problem, target, backends.best_allowed(), overrides(problem, target), decode)


def warn_if_fallen_back(plan: Plan, options: Options) -> None:
    backends.warn_if_fallen_back(plan.backend, plan.target, plan.declined, options.backend, backends.best_allowed())


def array(x: Tensor) -> Array:
    return array_of(_signature(x))


def _refuse_unordered_sums(problem: Problem) -> None:
    for slot in problem.summed_gradients():
        message = (
            f"the gradient of {problem.variant.spoken(slot)}, of shape {tuple(problem.extras[slot].shape)}, is summed "
            "by atomics and so is not deterministic; detach it, index a full (B, H, Lq, Lk) tensor, "
            "or use backend='reference'"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise NotImplementedError(message)
        backends.warn_once(message)


def _signature(x: Tensor) -> _Signature:
    return x.shape, x.stride(), x.dtype, x.device


def array_of(signature: _Signature) -> Array:
    shape, strides, dtype, device = signature
    return Array(tuple(shape), strides, str(dtype).removeprefix("torch."), str(device))


@queues.cached
def _prepare(
    options: Options, indices: tuple[Any, ...] | None, extras: tuple[_Signature, ...], setting: object, *qkv: Any
) -> Call:
    q, k, v = qkv[:4], qkv[4:8], qkv[8:]
    if form := FORMS.get(options.layout):
        options = options._replace(layout=form.layout)
        q, k, v = ((form.real_sizes(x[0]), form.real_sizes(x[1]), *x[2:]) for x in (q, k, v))
    arrays = Indices(*(None if x is None else array_of(x) for x in indices or ()))
    problem = validate(array_of(q), array_of(k), array_of(v), arrays, options, tuple(map(array_of, extras)))
    device = q[3]
    plan = plan_for(problem, device)
    warn_if_fallen_back(plan, options)
    if plan.backend == "reference" or problem.empty:  # With no scores there is nothing to launch, only zeros to return.
        return Call(problem, Reference(problem), form is not None)
    from warpwave.attn.decoding import Decoder, Store  # These need Triton.
    from warpwave.attn.fused import Fused
    from warpwave.attn.training import Training

    if "decode" in plan.tiles:
        return Call(problem, Decoder(problem, plan, device, q[1], Store(array_of(k), array_of(v))), form is not None)
    kind = Fused if options.inference and not options.variant.gradients else Training
    fused = kind(problem, plan, device, (q[1], k[1], v[1]), form)
    return Call(problem, fused, form is not None and fused.copies)
