"""The implementations that are compared: our backends and PyTorch's kernels, each bound to the inputs of a case."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warpwave as ww
from warpwave.bench.cases import Case, Inputs
from warpwave.bench.meter import Work, take_turns


@dataclass(frozen=True)
class Call:
    """One implementation, ready to run. `forward` is the bare call: transposes and switches stay outside it."""

    forward: Callable[[], Any]
    leaves: list[torch.Tensor]
    grad_out: torch.Tensor
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # `forward` must run inside it.
    heads_first: bool = False  # Its tensors are (batch, heads, length, dim).
    default: bool = False  # It is the backend that warpwave chooses by itself.
    unfit: Mapping[str, str] = field(default_factory=dict)  # Why a pass is not what the runner's name says.

    def forward_backward(self) -> tuple[torch.Tensor, ...]:
        """The output and the gradients of q, k and v."""
        out = self.forward()
        return out, *torch.autograd.grad(out, self.leaves, self.grad_out)

    def backward(self) -> Callable[[], object]:
        """Run the forward once, and return a function that repeats its whole backward."""
        with self.context():
            return partial(torch.autograd.grad, self.forward(), self.leaves, self.grad_out, retain_graph=True)


class Runner(NamedTuple):
    name: str
    ours: bool
    bind: Callable[[Any, Inputs], Call]  # of a case and its inputs


def race(
    calls: Mapping[str, Call], clock: Callable[[Work], list[float]], work_of: Callable[[Call], Work], rounds: int
) -> dict[str, float]:
    """Each call's seconds, taken in turns."""

    def turn(call: Call, work: Work) -> list[float]:
        with call.context():
            return clock(work)

    return take_turns({name: partial(turn, call, work_of(call)) for name, call in calls.items()}, rounds)


def backend_runner(backend: str, *, forced: bool = True) -> Runner:
    return Runner(backend, True, partial(_bind_backend, backend, forced))


def dense_peers() -> list[Runner]:
    if torch.version.hip:
        return [flash_peer(), Runner("efficient", False, partial(_bind_sdpa, SDPBackend.EFFICIENT_ATTENTION))]
    return [Runner("cudnn", False, partial(_bind_sdpa, SDPBackend.CUDNN_ATTENTION)), flash_peer()]


def flash_peer() -> Runner:
    return Runner("flash", False, partial(_bind_sdpa, SDPBackend.FLASH_ATTENTION))


def sdpa_peer() -> Runner:
    """SDPA left to choose its own kernel."""
    return Runner("sdpa", False, partial(_bind_sdpa, None))


def varlen_peer() -> Runner:
    return Runner("flash", False, _bind_varlen)


def backend_call(backend: str | None, inputs: Inputs, options: dict[str, Any], *, forced: bool = False) -> Call:
    """`ww.attention` on one backend, or with None on whichever it chooses.

    Unless `forced`, the default backend is called as users call it, so that its host time includes choosing it.
    """
    q, k, v = leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    default = backend in (None, ww.explain(q, k, v, **options).backend)
    if forced or not default:
        options = options | {"backend": backend}
    return Call(partial(ww.attention, q, k, v, **options), leaves, inputs.grad_out, default=default)


def _bind_backend(backend: str, forced: bool, case: Case, inputs: Inputs) -> Call:
    options: dict[str, Any] = {"causal": case.causal}
    if case.packed:
        options.update(layout="thd", seqs=ww.Sequences(_cu_seqlens(case, inputs), max_length=max(case.lengths)))
    return backend_call(backend, inputs, options, forced=forced)


def _bind_sdpa(kernel: SDPBackend | None, case: Case, inputs: Inputs) -> Call:
    q, k, v = leaves = [x.transpose(1, 2).detach().requires_grad_() for x in inputs[:3]]
    forward = partial(scaled_dot_product_attention, q, k, v, is_causal=case.causal)
    context: Any = nullcontext if kernel is None else partial(sdpa_kernel, kernel)
    return Call(forward, leaves, inputs.grad_out.transpose(1, 2), context, heads_first=True)


def _bind_varlen(case: Case, inputs: Inputs) -> Call:
    from torch.nn.attention.varlen import varlen_attn  # Young and moving: a failure here costs only this peer.

    q, k, v = leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    offsets, longest = _cu_seqlens(case, inputs), max(case.lengths)
    window = (-1, 0 if case.causal else -1)
    forward = partial(varlen_attn, q, k, v, offsets, offsets, longest, longest, window_size=window)
    return Call(forward, leaves, inputs.grad_out)


def _cu_seqlens(case: Case, inputs: Inputs) -> torch.Tensor:
    return torch.tensor(case.offsets, dtype=torch.int32, device=inputs.q.device)
