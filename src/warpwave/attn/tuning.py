"""Tile sizes, as data. Nothing is tuned at run time."""

from typing import NamedTuple

from warpwave.runtime.target import Target


class Tiles(NamedTuple):
    block_q: int
    block_kv: int
    warps: int  # On hopper, those of the consumers.
    stages: int
    waves_per_eu: int = 0  # AMD only; 0 leaves it to the compiler.
    apart: bool = False  # dk and dv are made by a launch each: a fifth product, but half the registers.
    registers: int = 0  # NVIDIA only: a thread's most, so that a mod does not cost a second program its place.
    chunk: int = 0  # If not 0, the tile's own rows are loaded again at every step, this many columns at a time.
    twice: bool = False  # The backward loads a block anew for its second product, which on AMD wants it transposed.
    mfma: int = 0  # CDNA only: the side of the matrix instruction; 0 is 32, or 16 for a tile with a side of 16.
    source: str = ""  # how these were chosen: measured, or only compiled

    def __str__(self) -> str:
        apart = ", dk and dv apart" if self.apart else ""
        return f"{self.block_q} queries x {self.block_kv} keys, {self.warps} warps, {self.stages} stages" + apart


class Table(NamedTuple):
    """Tiles for each pass, by the largest head dim they serve."""

    source: str
    passes: tuple[str, ...]
    by_dim: dict[int, tuple[Tiles, ...]]

    def tiles(self, dim: int) -> dict[str, Tiles]:
        row = self.by_dim[min(d for d in self.by_dim if d >= dim)]
        return {name: x._replace(source=x.source or self.source) for name, x in zip(self.passes, row, strict=True)}


_PORTABLE_PASSES = ("forward", "dq", "dkdv")

HOPPER = Table(
    "measured on an H100",
    ("forward", "backward"),
    {
        64: (Tiles(128, 128, 8, 3), Tiles(64, 128, 8, 3)),
        128: (Tiles(128, 128, 8, 2), Tiles(64, 128, 8, 3)),
    },
)
_SM90 = Table(
    "measured on an H100",
    _PORTABLE_PASSES,
    {
        64: (Tiles(128, 64, 8, 3, registers=128), Tiles(64, 64, 4, 3, registers=168), Tiles(64, 64, 4, 3)),
        128: (Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(32, 64, 4, 3)),
        256: (Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 3), Tiles(32, 128, 8, 3, apart=True)),
        512: (Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2, apart=True)),
    },
)
_NVIDIA = Table(
    "compiled for sm86, not measured",
    _PORTABLE_PASSES,
    {
        64: (Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(32, 64, 4, 3)),
        128: (Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)),
        256: (Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 1), Tiles(32, 32, 8, 1)),
        512: (Tiles(32, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1, apart=True)),
    },
)
_CDNA = Table(
    "compiled for gfx942, not measured",
    _PORTABLE_PASSES,
    {
        64: (Tiles(128, 64, 4, 1, 2), Tiles(128, 32, 4, 1, 2), Tiles(32, 128, 4, 1, 1)),
        128: (Tiles(128, 64, 4, 1, 2), Tiles(128, 32, 4, 1, 1), Tiles(16, 64, 4, 1, 2)),
        256: (Tiles(64, 16, 4, 1, 2), Tiles(64, 16, 4, 1, 1), Tiles(16, 64, 4, 1, 1)),
        512: (Tiles(32, 16, 4, 1, 1), Tiles(16, 16, 4, 1, 1), Tiles(16, 16, 4, 1, 1, apart=True)),
    },
)
_RDNA = Table(
    "compiled for gfx1100, not measured",
    _PORTABLE_PASSES,
    {
        64: (Tiles(128, 32, 8, 1), Tiles(128, 16, 8, 1), Tiles(16, 128, 8, 1)),
        128: (Tiles(128, 16, 8, 1), Tiles(128, 16, 8, 1), Tiles(16, 128, 8, 1, apart=True)),
        256: (Tiles(64, 16, 4, 1), Tiles(32, 16, 4, 1), Tiles(16, 32, 4, 1, apart=True)),
        512: (Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1, apart=True)),
    },
)
_FLOAT32 = Table(
    "small enough for every GPU, not measured",
    _PORTABLE_PASSES,
    {
        64: (Tiles(64, 32, 4, 1), Tiles(32, 32, 4, 1), Tiles(32, 32, 4, 1)),
        128: (Tiles(32, 32, 4, 1), Tiles(32, 16, 4, 1), Tiles(16, 32, 4, 1)),
        256: (Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
        512: (Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1, apart=True)),
    },
)
_INTERPRETER = Table(
    "for the interpreter",
    _PORTABLE_PASSES,
    {
        128: (Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 64, 4, 1)),
        512: (Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 64, 4, 1, apart=True)),
    },
)


def portable_table(target: Target, dtype: str) -> Table:
    if target.interpreted:
        return _INTERPRETER
    if dtype == "float32":
        return _FLOAT32
    if target.vendor == "amd":
        return _CDNA if target.arch.startswith("gfx9") else _RDNA
    return _SM90 if target.arch == "sm90" else _NVIDIA
