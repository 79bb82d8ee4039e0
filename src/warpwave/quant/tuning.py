"""Which kernel serves how many rows, and with what tiles. Nothing here is measured at run time."""

from warpwave.quant import amd
from warpwave.quant.problem import Problem
from warpwave.quant.tiles import DENSE, Table, Tiles
from warpwave.runtime.target import Target

_NVIDIA: Table = {
    16: Tiles("matrix", 16, 64, 4, 4, resident=4),
    128: Tiles("matrix", 64, 128, 4, 3, resident=2),
}
_FLOAT32: Table = {32: Tiles("vector", 4, 16, 4, depth=4, resident=4)}
_INTERPRETER: Table = {
    2: Tiles("vector", 1, 64, depth=4, resident=8),
    16: Tiles("matrix", 16, 128, resident=8),
    128: Tiles("matrix", 64, 128, resident=8),
}

HOPPER: Table = {
    1: Tiles("vector", 1, 16, 8, 4, 16),
    16: Tiles("matrix", 16, 128, 8, 4, resident=2, lead=1),
    32: Tiles("matrix", 32, 128, 8, 4, resident=2, lead=1),
    64: Tiles("matrix", 64, 128, 8, 4, resident=2, lead=1),
    128: Tiles("matrix", 128, 128, 8, 5),
    2**31: Tiles("matrix", 256, 128, 8, 3),
}


def portable_table(target: Target, dtype: str) -> Table:
    if target.interpreted:
        return _INTERPRETER
    if target.vendor == "amd":
        return amd.table(target.arch, dtype)
    return _FLOAT32 if dtype == "float32" else _NVIDIA


def tiles_for(problem: Problem, target: Target, backend: str) -> Tiles:
    if problem.transposed:
        return DENSE
    table = HOPPER if backend == "hopper" else portable_table(target, problem.dtype)
    return next((tiles for most, tiles in table.items() if problem.rows <= most), DENSE)
