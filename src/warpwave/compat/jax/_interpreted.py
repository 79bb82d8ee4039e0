"""A launch in Triton's interpreter, behind a callback. It is for testing the kernels with no GPU."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct

from warpwave.runtime.interpreter import Interpreter
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target


def call(
    launch: Launch, target: Target, arrays: Sequence[Array], shapes: Sequence[ShapeDtypeStruct], updated: Sequence[int]
) -> Sequence[Array]:
    """As `_xla.call`."""

    def interpret(*values: Any) -> list[np.ndarray]:
        buffers = [np.array(x, order="C") for x in values]
        new = [np.empty(x.shape, x.dtype) for x in shapes[: len(shapes) - len(updated)]]
        for x in new:
            x.view(np.uint8).fill(0xFF)  # NaN, so that what no launch writes cannot pass for a result.
        Interpreter(target).bind(launch)(0, *map(_shared, (*buffers, *new)))
        return [*new, *(buffers[i] for i in updated)]

    return jax.pure_callback(interpret, list(shapes), *arrays)


def _shared(x: np.ndarray) -> torch.Tensor:
    """By its bytes, since NumPy has no bfloat16 of its own."""
    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
