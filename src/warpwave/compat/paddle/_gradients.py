"""A torch function as a node of Paddle's autograd.

Torch records the call, but its record holds no tensor: whatever it saves is handed to Paddle. So Paddle's
recomputation and offloading free that memory, as they do for its own ops.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from warpwave.compat.paddle._sharing import on_paddles_stream, to_paddle, to_torch


class _Shared(torch.autograd.Function):
    """Paddle's tensors, as results. The record would keep the memory of leaves alive."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        shared = tuple([to_torch(x) for x in inputs])
        ctx.mark_non_differentiable(*[ours for ours, x in zip(shared, inputs, strict=True) if not _learns(x)])
        return shared


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
_FLOATS = frozenset((paddle.float32, paddle.bfloat16, paddle.float16, paddle.float64))


def _learns(x: Any) -> bool:
    return not x.stop_gradient and x.dtype in _FLOATS


def _flat(x: Any, shared: torch.Tensor) -> Any:
    """Memory from first element to last. Paddle's non-reentrant recomputation would forget the strides of a view."""
    if shared.is_contiguous():
        return x
    return x.detach().as_strided([shared.untyped_storage().nbytes() // shared.itemsize], [1], x._offset())


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


class _Recorded(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., torch.Tensor], *inputs: Any) -> Any:
        ctx.function = function
        saved: list[torch.Tensor] = []

        def pack(x: torch.Tensor) -> int:
            saved.append(x)
            return len(saved) - 1

        with torch.enable_grad(), saved_tensors_hooks(pack, saved.__getitem__):
            shared = _Shared.apply(_ANCHOR, inputs)
            out = function(*shared)
            ctx.edges = [get_gradient_edge(x) if x.requires_grad else None for x in shared]
            ctx.result = get_gradient_edge(out)
        result = to_paddle(out)
        kept = [*map(_flat, inputs, shared), result.detach()]  # The result itself would make a cycle with its node.
        ctx.versions = [x.inplace_version for x in kept]
        # A saved tensor is noted as a view of what is kept: Paddle leaks an address that it is handed twice.
        homes = {_memory(x): (slot, x.storage_offset()) for slot, x in enumerate((*shared, out))}
        ctx.views, ctx.saved = [], saved
        for x in saved:
            if (memory := _memory(x)) not in homes:
                homes[memory] = len(kept), 0
                kept.append(to_paddle(x.new_empty(0).set_(x.untyped_storage())))
            slot, start = homes[memory]
            ctx.views.append((slot, (x.shape, x.stride(), x.storage_offset() - start)))
        ctx.save_for_backward(*kept)
        saved.clear()
        return result

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Any, ...]:
        if paddle.is_grad_enabled():
            raise NotImplementedError("attention has no second derivative, so create_graph must be False")
        kept = ctx.saved_tensor()
        if any(x.inplace_version > version for x, version in zip(kept, ctx.versions, strict=False)):
            raise RuntimeError("an input or the output of attention was changed in place before its backward")
        ctx.saved[:] = [to_torch(kept[slot]).as_strided(*view) for slot, view in ctx.views]
        try:
            with on_paddles_stream(dout.place):
                wanted = [edge for edge in ctx.edges if edge is not None]
                grads = iter(torch.autograd.grad([ctx.result], wanted, [to_torch(dout)], retain_graph=True))
                return tuple([None if edge is None else to_paddle(next(grads).contiguous()) for edge in ctx.edges])
        finally:
            ctx.saved.clear()


def needs_gradient(inputs: Sequence[Any]) -> bool:
    return paddle.is_grad_enabled() and any(map(_learns, inputs))


def recorded(function: Callable[..., torch.Tensor], inputs: Sequence[Any]) -> Any:
    """`function` takes the inputs as torch tensors, and returns one. The caller keeps no reference to it."""
    out, alive = _Recorded.apply(function, *inputs), weakref.ref(function)

    # Paddle 3.3 drops a PyLayer's context in `backward()`, whatever `retain_graph` says, and crashes if it comes again.
    def guard(grad: Any) -> None:
        if alive() is None:
            raise RuntimeError(
                "backward() has already passed through this attention, and Paddle cannot retain a PyLayer. "
                "Add the losses first, or use paddle.grad(..., retain_graph=True) for all passes but the last"
            )

    out.register_hook(guard)
    # A view, since a PyLayer drops what the hooks on its own result return.
    return out.transpose(list(range(out.ndim)))
