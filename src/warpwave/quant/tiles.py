"""The shape of one program's work."""

from typing import NamedTuple


class Tiles(NamedTuple):
    kernel: str  # "vector", "matrix", or "dense", which unpacks the weights for the vendor's BLAS
    rows: int = 1  # of x, in one program
    outputs: int = 16
    warps: int = 4
    stages: int = 1
    depth: int = 1  # blocks of 128 inputs in one step of the vector kernel
    resident: int = 1  # programs that fill one unit of the GPU; with fewer, the inputs are split among more


DENSE = Tiles("dense", outputs=64)
Table = dict[int, Tiles]
"""By the most rows that each serves, in ascending order. More rows than the last go to `DENSE`."""
