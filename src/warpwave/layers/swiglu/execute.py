"""From tensors to results: checking and choosing a backend once for each signature, then running it."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.layers import operands
from warpwave.layers.swiglu import reference
from warpwave.runtime import backends, queues

Activation = Callable[[Tensor], Tensor]
_slot: Callable[..., list[Activation]] = queues.slots()


def swiglu(x: Tensor, backend: str | None = None) -> Tensor:
    """`silu(gate) * up`, where those are the halves of the last axis. For gradients, see `ops`."""
    known = _slot(backend, backends.setting(), operands.signature(x))
    if not known:
        known.append(_prepare(x, backend))
    return known[0](x)


def check(x: Tensor) -> None:
    operands.check_floats("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x is {operands.described(x)}; its last axis holds gate and up, so it must be even")


def _prepare(x: Tensor, backend: str | None) -> Activation:
    check(x)
    queue = queues.queue_of(x.device)
    if not backends.runs_kernels(backend, queue.target) or not x.numel():
        return reference.swiglu
    from warpwave.layers.swiglu import portable  # This needs Triton.

    width, device, copies = x.shape[-1] // 2, x.device, not operands.is_tidy(x)
    activate = queue.bind(portable.launch(x.numel() // x.shape[-1], width, False, queue.target))
    new = queues.allocator(device, (*x.shape[:-1], width), x.dtype)

    def run(x: Tensor) -> Tensor:
        stream = queue.stream()
        if stream is None:
            with torch.cuda.device(device):
                return run(x)
        activate(stream, operands.copied(x) if copies else x, None, out := new())
        return out

    return run
