"""Tile sizes, as data. Nothing is tuned at run time."""

import functools
import json
from importlib import resources
from typing import NamedTuple

from warpwave.runtime.target import Target, nvidia_family


class Tiles(NamedTuple):
    block_q: int
    block_kv: int
    warps: int  # On hopper, those of the consumers.
    stages: int
    waves_per_eu: int = 0  # AMD only; 0 leaves it to the compiler.
    apart: bool = False  # dk and dv are made by a launch each: a fifth product, but half the registers.
    registers: int = 0  # NVIDIA only: a thread's most, so that more programs fit a multiprocessor.
    chunk: int = 0  # If not 0, the tile's own rows are loaded again at every step, this many columns at a time.
    twice: bool = False  # The backward loads a block anew for its second product, which on AMD wants it transposed.
    mfma: int = 0  # CDNA only: the side of the matrix instruction; 0 is 32, or 16 for a tile with a side of 16.
    resident: int = 0  # Decode only: the programs for each multiprocessor that the keys are shared out among.
    source: str = ""  # how these were chosen: measured, or only compiled

    def __str__(self) -> str:
        more = {
            "dk and dv apart": self.apart,
            f"waves_per_eu {self.waves_per_eu}": self.waves_per_eu,
            f"at most {self.registers} registers": self.registers,
            f"chunks of {self.chunk}": self.chunk,
            "loads twice": self.twice,
            f"MFMA {self.mfma}": self.mfma,
        }
        shape = f"{self.block_q} queries x {self.block_kv} keys, {self.warps} warps, {self.stages} stages"
        return ", ".join([shape, *(text for text, given in more.items() if given)])


class Table(NamedTuple):
    """Tiles for each pass, by the largest head dim they serve."""

    source: str
    passes: tuple[str, ...]
    by_dim: dict[int, tuple[Tiles, ...]]

    def tiles(self, dim: int) -> dict[str, Tiles]:
        row = self.by_dim[min(d for d in self.by_dim if d >= dim)]
        return {name: x._replace(source=x.source or self.source) for name, x in zip(self.passes, row, strict=True)}


_PORTABLE_PASSES = ("forward", "dq", "dkdv")

_SM90 = Table(
    "measured on an H100",
    _PORTABLE_PASSES,
    {
        64: (Tiles(64, 64, 4, 3, registers=128), Tiles(64, 64, 4, 3, registers=168), Tiles(64, 64, 4, 3)),
        128: (Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(32, 64, 4, 3)),
        256: (Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 3), Tiles(32, 128, 8, 3, apart=True)),
        512: (Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2, apart=True)),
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


AMD_TARGETS = ("gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950")
"""Each has a table under tables/, which scripts/search_tiles.py and scripts/search_decode_tiles.py write."""

NVIDIA_TARGETS = ("sm80", "sm86", "sm89", "sm100", "sm120")
"""Those compiled and never run. Each one's family has a table there too, from scripts/search_nvidia_tiles.py."""


def amd_family(arch: str) -> str:
    """The target whose tiles `arch` takes: the one that differs from it in the last digit at most."""
    return next(name for name in AMD_TARGETS if name[:-1] == arch[:-1])


@functools.cache
def _searched(family: str, passes: tuple[str, ...] = _PORTABLE_PASSES) -> Table:
    entries = json.loads((resources.files("warpwave.attn") / "tables" / f"{family}.json").read_bytes())
    by_dim: dict[int, dict[str, Tiles]] = {}
    for entry in entries:
        by_dim.setdefault(entry["dim"], {})[entry["pass"]] = Tiles(**entry["tiles"], source=entry["source"])
    return Table("", passes, {dim: tuple(row[x] for x in passes) for dim, row in by_dim.items()})


def portable_table(target: Target, dtype: str) -> Table:
    if target.interpreted:
        return _INTERPRETER
    if dtype == "float32":
        return _FLOAT32
    if target.vendor == "amd":
        return _searched(amd_family(target.arch))
    return _SM90 if target.arch == "sm90" else _searched(nvidia_family(target.arch))


def _decoding(block_kv: int, warps: int, stages: int, resident: int) -> Tiles:
    return Tiles(16, block_kv, warps, stages, resident=resident)


# Memory is fastest with about 64 KiB a multiprocessor on its way. Slower turns need more programs to keep that up.
_DECODE = Table(
    "measured on an H100",
    ("plain", "busy", "float8"),
    {
        64: (_decoding(128, 4, 3, 1), _decoding(32, 2, 3, 4), _decoding(64, 2, 3, 4)),
        128: (_decoding(64, 4, 3, 1), _decoding(32, 4, 3, 2), _decoding(32, 2, 3, 4)),
        256: (_decoding(32, 4, 3, 1), _decoding(32, 4, 3, 1), _decoding(32, 4, 3, 2)),
        512: (_decoding(16, 4, 3, 1)._replace(source="not measured"),) * 3,
    },
)


_OTHER_NVIDIA_DECODE = {
    (16, 128, True): Tiles(16, 32, 4, 3, resident=2),
    (16, 512, True): Tiles(16, 16, 8, 3, resident=1),
    (32, 64, False): Tiles(32, 64, 4, 3, resident=2),
    (32, 64, True): Tiles(32, 64, 4, 3, resident=2),
    (32, 128, False): Tiles(32, 32, 4, 3, resident=2),
    (32, 128, True): Tiles(32, 32, 4, 3, resident=2),
    (32, 256, False): Tiles(32, 32, 4, 3, resident=1),
    (32, 256, True): Tiles(32, 32, 8, 3, resident=1),
    (64, 64, False): Tiles(64, 32, 4, 3, resident=2),
    (64, 64, True): Tiles(64, 32, 4, 3, resident=2),
    (64, 128, False): Tiles(64, 64, 8, 3, resident=1),
    (64, 128, True): Tiles(64, 32, 8, 3, resident=1),
}
"""By rows, head dim and whether the cache is float8. Where there is none, the H100's fit 99 KiB and spill nothing."""

_AMPERE_DECODE = {(32, 64, False): Tiles(32, 64, 8, 3, resident=1), (64, 64, True): Tiles(32, 64, 4, 3, resident=2)}
_BLACKWELL_DECODE = {(16, 512, True): Tiles(16, 32, 8, 3, resident=1)}
_FAMILY_DECODE = {
    "sm100": _BLACKWELL_DECODE,
    "sm120": _BLACKWELL_DECODE,
    "sm86": _AMPERE_DECODE,
    "sm80": {
        **_AMPERE_DECODE,
        (16, 256, True): Tiles(16, 32, 8, 3, resident=1),
        (16, 512, False): Tiles(16, 16, 8, 3, resident=1),
        (32, 256, False): Tiles(32, 32, 8, 3, resident=1),
        (64, 128, False): Tiles(64, 32, 8, 3, resident=1),
    },
}
"""For a family on which those would spill."""


def _widened(tiles: Tiles, block_q: int) -> Tiles:
    """Every 16 rows get the waves that the first have, and a unit keeps its number of waves."""
    warps = min(tiles.warps * block_q // tiles.block_q, 8)
    return tiles._replace(block_q=block_q, warps=warps, resident=max(tiles.resident * tiles.warps // warps, 1))


def decode_tiles(target: Target, dtype: str, dim: int, rows: int, kind: str) -> Tiles:
    """For `rows` queries x group. `kind` is "plain", "float8", or "busy" for pages, masks and mods."""
    block_q = min(max(16, 1 << (rows - 1).bit_length()), 64 if dim <= 128 else 32 if dim <= 256 else 16)
    if target.interpreted:
        return Tiles(block_q, 64, 4, 1, resident=8, source=_INTERPRETER.source)
    if dtype == "float32":
        return Tiles(16, 32 if dim <= 128 else 16, 4, 1, resident=4, source=_FLOAT32.source)
    if target.vendor == "amd":
        return _widened(_searched(amd_family(target.arch), ("decode",)).tiles(dim)["decode"], block_q)
    tiles = _DECODE.tiles(dim)[kind]
    if target.arch != "sm90":
        family, width = nvidia_family(target.arch), min(d for d in _DECODE.by_dim if d >= dim)
        tiles = (_OTHER_NVIDIA_DECODE | _FAMILY_DECODE.get(family, {})).get((block_q, width, kind == "float8"), tiles)
        return tiles._replace(source=f"compiled for {family}, not measured")
    if block_q > 16:
        return Tiles(block_q, 64 if dim <= 128 else 32, 4, 3, resident=2, source="not measured")
    return tiles
