"""The tiles of the AMD targets."""

from warpwave.quant.tiles import Table, Tiles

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


def table(arch: str, dtype: str) -> Table:
    if dtype == "float32":
        return _FLOAT32
    return _RDNA2 if arch.startswith("gfx10") else _CDNA if arch.startswith("gfx9") else _RDNA
