"""Which kernel serves how many rows, and with what tiles. Nothing here is measured at run time."""

from typing import NamedTuple

from warpwave.quant.problem import Problem
from warpwave.runtime.target import Target


class Tiles(NamedTuple):
    kernel: str  # "vector", "matrix", or "dense", which unpacks the weights for the vendor's BLAS
    rows: int = 1  # of x, in one program
    outputs: int = 16
    warps: int = 4
    stages: int = 1
    depth: int = 1  # blocks of 128 inputs in one step of the vector kernel
    resident: int = 1  # programs that fill one unit of the GPU; with fewer, the inputs are split among more
    lead: int = 0


DENSE = Tiles("dense", outputs=64)
Table = dict[int, Tiles]
"""By the most rows that each serves, in ascending order. More rows than the last go to `DENSE`."""

_NVIDIA: Table = {
    16: Tiles("matrix", 16, 64, 4, 4, resident=4),
    128: Tiles("matrix", 64, 128, 4, 3, resident=2),
}
_RDNA2: Table = {
    1: Tiles("vector", 1, 32, 4, depth=4, resident=4),
    32: Tiles("vector", 4, 16, 4, depth=4, resident=4),
}
_RDNA: Table = {
    2: Tiles("vector", 1, 32, 4, depth=4, resident=4),
    16: Tiles("matrix", 16, 64, 4, 1, resident=4),
    128: Tiles("matrix", 64, 64, 4, 1, resident=2),
}
_CDNA: Table = {
    16: Tiles("matrix", 16, 64, 4, 2, resident=4),
    128: Tiles("matrix", 64, 64, 4, 2, resident=2),
}
_FLOAT32: Table = {32: Tiles("vector", 4, 16, 4, depth=4, resident=4)}
_INTERPRETER: Table = {
    2: Tiles("vector", 1, 64, depth=4, resident=8),
    16: Tiles("matrix", 16, 128, resident=8),
    128: Tiles("matrix", 64, 128, resident=8),
}

HOPPER: Table = {
    1: Tiles("vector", 1, 16, 16, 4, 16),
    16: Tiles("matrix", 16, 128, 8, 8),
    128: Tiles("matrix", 64, 128, 8, 4),
    2**31: Tiles("matrix", 128, 256, 8, 4),
}


def portable_table(target: Target, dtype: str) -> Table:
    if target.interpreted:
        return _INTERPRETER
    if dtype == "float32":
        return _FLOAT32
    if target.vendor == "nvidia":
        return _NVIDIA
    return _RDNA2 if target.arch.startswith("gfx10") else _CDNA if target.arch.startswith("gfx9") else _RDNA


def tiles_for(problem: Problem, target: Target, backend: str) -> Tiles:
    if problem.transposed:
        return DENSE
    table = HOPPER if backend == "hopper" else portable_table(target, problem.dtype)
    return next((tiles for most, tiles in table.items() if problem.rows <= most), DENSE)
