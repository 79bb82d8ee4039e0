"""Which kernel serves how many rows, and with what tiles. Nothing here is measured at run time."""

from warpwave.quant import amd
from warpwave.quant.problem import BLOCK, LANES, Packing, Problem
from warpwave.quant.tiles import DENSE, Table, Tiles
from warpwave.runtime.target import Target, nvidia_family

_NVIDIA: Table = {
    16: Tiles("matrix", 16, 64, 4, 4, resident=4),
    192: Tiles("matrix", 64, 128, 4, 3, resident=2),
}
_FLOAT32: Table = {32: Tiles("vector", 4, 16, 4, depth=4, resident=4)}
_INTERPRETER: Table = {
    2: Tiles("vector", 1, 64, depth=4, resident=8),
    16: Tiles("matrix", 16, 128, resident=8),
    128: Tiles("matrix", 64, 128, resident=8),
}

HOPPER: Table = {
    1: Tiles("vector", 1, 16, 8, 3, 16),
    16: Tiles("matrix", 16, 128, 8, 4, resident=2),
    32: Tiles("matrix", 32, 128, 8, 4, resident=2),
    64: Tiles("matrix", 64, 128, 8, 4, resident=2),
    128: Tiles("matrix", 128, 128, 8, 5),
    2**31: Tiles("matrix", 256, 128, 8, 3),
}
_MOST_VECTOR_INPUTS = 2**15  # Hopper's vector kernel holds x in shared memory.


def portable_table(target: Target, dtype: str) -> Table:
    if target.interpreted:
        return _INTERPRETER
    if target.vendor == "amd":
        return amd.table(target.arch, dtype)
    return _FLOAT32 if dtype == "float32" else _NVIDIA


def candidates(problem: Problem, target: Target, backend: str) -> list[Tiles]:
    """The plan takes the cheapest."""
    if problem.transposed or backend == "reference":
        return [DENSE]
    table = HOPPER if backend == "hopper" else portable_table(target, problem.dtype)
    serving = [tiles for most, tiles in table.items() if problem.rows <= most]
    if backend == "hopper" and problem.rows == 1 and problem.packing.inputs > _MOST_VECTOR_INPUTS:
        return serving[1:2]
    if backend == "hopper" and problem.rows > 256:  # Smaller tiles may fill the last turn better.
        return [*serving, HOPPER[128]]
    if backend == "portable" and serving and target.vendor == "nvidia":
        return [_unspilled(serving[0], problem.packing, nvidia_family(target.arch))]
    return serving[:1] or [DENSE]


def _unspilled(tiles: Tiles, packing: Packing, family: str) -> Tiles:
    """Less work for a thread, where the scales of small groups would make it spill. Compiled, not measured."""
    by_plane = packing.group_size and packing.group_size % LANES == 0
    if packing.bits != 4 or (by_plane and packing.group_size % BLOCK == 0):
        return tiles
    if by_plane and tiles == _NVIDIA[192] and family in ("sm90", "sm120"):
        return tiles._replace(warps=8, resident=1)
    if not by_plane and tiles == _FLOAT32[32] and family == "sm86":
        return tiles._replace(depth=2)
    return tiles
