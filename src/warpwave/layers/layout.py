"""The axes of q, k and v, whatever their layout. Holds no torch types."""

from collections.abc import Sequence
from typing import NamedTuple


class Axes(NamedTuple):
    """A shape or its strides, in one order for every layout. "thd" is a batch of one."""

    batch: int
    row: int
    head: int
    dim: int


def axes(layout: str, values: Sequence[int], no_batch: int = 1) -> Axes:
    if layout == "thd":
        return Axes(no_batch, *values)
    return Axes(*(values[layout.index(axis)] for axis in "bshd"))
