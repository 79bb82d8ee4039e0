"""Running a function of rows a piece at a time, with the gradients of each piece taken before the next is begun."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def pieces(rows: int, most: int) -> list[slice]:
    """As few as can be, and nearly even: all but the last are multiples of 128 rows where `most` is.

    No rows make one empty piece, so that parameters get gradients of zero.
    """
    if most < 1:
        raise ValueError(f"a piece is to have at most {most} rows; it needs one or more")
    count, step = max(-(-rows // most), 1), 1 if most % 128 else 128
    size = max(-(-rows // (count * step)) * step, 1)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def rows_within(size: int, width: int, dtype: torch.dtype) -> int:
    """How many rows fit `size` bytes: at least one, and a multiple of 128 if that many do."""
    most = max(size // (width * dtype.itemsize), 1)
    return most // 128 * 128 or most


class Gradients:
    """Those of x, which is (rows, width), and of the parameters, whose pieces are summed in float32."""

    def __init__(self, x: Tensor, wanted: bool, parameters: Sequence[Tensor]) -> None:
        self._x, self._parameters = x.detach(), parameters
        self.dx = x.new_empty(x.shape) if wanted else None
        self.sums: list[Tensor | None] = [None] * len(parameters)

    def add(self, rows: slice, function: Callable[[Tensor], Tensor], seed: Callable[[slice, Tensor], Tensor]) -> None:
        """`seed` gives the gradient of the function's result, from the rows and that result."""
        piece = self._x[rows].detach().requires_grad_(self.dx is not None)
        # Hooks from outside would send this short-lived graph to the host, or count it into a checkpoint.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            result = function(piece)
            edge: Any = torch.autograd.graph.get_gradient_edge(result) if result.requires_grad else None
        grad = seed(rows, result.detach())
        del result  # The edge is all that the backward needs.
        if edge is None:  # Only idle parameters are trained, such as those of an adapter that is switched off.
            return
        inputs = [*self._parameters, piece] if self.dx is not None else self._parameters
        with _without_hooks(self._parameters):
            found = torch.autograd.grad([edge], inputs, [grad], allow_unused=True)
        if self.dx is not None:
            self.dx[rows] = found[-1]
        for index, (total, part) in enumerate(zip(self.sums, found, strict=False)):
            if part is not None:
                wide = torch.promote_types(part.dtype, torch.float32)
                # Autograd may give one tensor to several parameters.
                self.sums[index] = part.to(wide, copy=True) if total is None else total.add_(part)


@contextlib.contextmanager
def _without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """A parameter's hooks are for its whole gradient, which the outer backward brings them."""
    held = [(x._backward_hooks, dict(x._backward_hooks)) for x in parameters if x._backward_hooks]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, own in held:
            hooks.update(own)


class Replay:
    """Autocast and the random generators as they are now, to compute the same thing again in the backward."""

    def __init__(self, device: torch.device, trained: Sequence[Tensor]) -> None:
        self._device, self._trained = device, _identities(trained)
        self._autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        self._states = _states(device)

    @contextlib.contextmanager
    def __call__(self, trained: Sequence[Tensor]) -> Iterator[None]:
        if _identities(trained) != self._trained:
            raise RuntimeError(
                "the trained parameters of a layer changed between its forward and its backward, which computes it "
                "again; step the optimizer, and switch or freeze adapters, after the backward"
            )
        later, (enabled, dtype) = _states(self._device), self._autocast
        _restore(self._device, self._states)
        try:
            # A cached cast would tie one piece's graph to the next.
            with torch.autocast(self._device.type, dtype, enabled, cache_enabled=False):
                yield
        finally:
            _restore(self._device, later)


def _identities(trained: Sequence[Tensor]) -> list[object]:
    """A write in place makes a parameter another. Sharding may give the backward new views of the same ones."""
    return [(id(x), x._version) if x.is_leaf else x.shape for x in trained]


def _states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _restore(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)
