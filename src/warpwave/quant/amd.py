"""The tiles of the AMD targets: compiled, not measured. docs/compiling.md says how they were chosen.

A program has fewer pairs in a step than it has threads. With more, Triton loads them in a layout of their own and
spreads them through the LDS at every step.
"""

from warpwave.quant.tiles import Table, Tiles

_ONE_ROW = Tiles("vector", 1, 16, 4, depth=4, resident=6)
_FOUR_ROWS = Tiles("vector", 4, 16, 4, depth=4, resident=4)
_WMMA = Tiles("matrix", 16, 64, 4, stages=2, resident=6)

_FAMILIES: dict[str, Table] = {
    # With no matrix instruction, the matrix kernel still unpacks a weight once for 16 rows.
    "gfx10": {2: _ONE_ROW, 4: _FOUR_ROWS, 128: Tiles("matrix", 16, 32, 2, resident=8)},
    # A second stage would spill at 64 rows, with groups of 32.
    "gfx11": {1: _ONE_ROW, 32: _WMMA, 128: Tiles("matrix", 64, 128, 8, resident=2)},
    "gfx12": {1: _ONE_ROW, 32: _WMMA, 128: Tiles("matrix", 64, 128, 8, stages=2, resident=2)},
    "gfx9": {
        16: Tiles("matrix", 16, 128, 4, stages=2, resident=4),
        32: Tiles("matrix", 32, 128, 4, stages=2, resident=3),
        192: Tiles("matrix", 64, 128, 4, stages=2, resident=2),
    },
}
_FLOAT32: Table = {32: Tiles("vector", 4, 16, 8, depth=4, resident=3)}


def table(arch: str, dtype: str) -> Table:
    return _FLOAT32 if dtype == "float32" else _FAMILIES[arch[:-2]]
