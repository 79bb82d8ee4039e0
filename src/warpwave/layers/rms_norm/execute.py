"""From tensors to results: checking and choosing a backend once for each signature, then running it."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.layers import operands
from warpwave.layers.rms_norm import reference
from warpwave.runtime import backends, queues

Norm = Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
_slot: Callable[..., list[Norm]] = queues.slots()


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual` over the last axis, and that sum. For gradients, see `ops`."""
    known = _slot(eps, backend, backends.setting(), *map(operands.signature, (x, residual, weight)))
    if not known:
        known.append(_prepare(x, residual, weight, eps, backend))
    return known[0](x, residual, weight, eps)


def check(x: Tensor, weight: Tensor) -> None:
    operands.check_floats("x", x)
    if weight.shape != x.shape[-1:] or weight.device != x.device:
        raise ValueError(f"the weight is {operands.described(weight)}, but x is {operands.described(x)}")


def _prepare(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, backend: str | None) -> Norm:
    check(x, weight)
    if residual is not None and operands.described(residual) != operands.described(x):
        raise ValueError(f"the residual is {operands.described(residual)}, but x is {operands.described(x)}")
    queue = queues.queue_of(x.device)
    if not backends.runs_kernels(backend, queue.target) or not x.numel():
        return reference.rms_norm
    from warpwave.layers.rms_norm import portable  # This needs Triton.

    width, device = x.shape[-1], x.device
    # The heads of q or k lie together, as a slice of each token's fused projection.
    heads = x.shape[-2] if x.dim() > 2 and not x.is_contiguous() else 1
    stride = operands.row_stride(x, heads * width)
    copies = stride is None or not (operands.is_tidy(residual) and operands.is_tidy(weight))
    stride = heads * width if copies or stride is None else stride
    norm = queue.bind(portable.launch(x.numel() // (heads * width), heads, width, stride, eps, queue.target))
    new = queues.allocator(device, tuple(x.shape), x.dtype)

    def run(x: Tensor, residual: Tensor | None, weight: Tensor, _: float) -> tuple[Tensor, Tensor]:
        stream = queue.stream()
        if stream is None:
            with torch.cuda.device(device):
                return run(x, residual, weight, eps)
        if copies:
            x, weight = operands.copied(x), operands.copied(weight)
            residual = None if residual is None else operands.copied(residual)
        out, total = new(), None if residual is None else new()
        norm(stream, x, residual, weight, out, total)
        return out, x if total is None else total

    return run
