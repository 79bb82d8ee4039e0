"""For the backward of an op that has no second derivative."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph=True` at once.

    The error that `once_differentiable` leaves for later is not joined to the graph, so `torch.autograd.grad` never
    meets it, and silently leaves out the second derivative's terms.
    """

    @functools.wraps(backward)
    def refusing(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("warpwave's training ops have no second derivative, which create_graph asks for")
        return backward(ctx, *grads)

    return refusing
