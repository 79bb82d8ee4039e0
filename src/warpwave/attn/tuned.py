"""Attention's entries in the tuning cache: which tiles they may hold, and which calls they serve."""

import re
from typing import Any, NamedTuple

from warpwave.attn import operands
from warpwave.attn.problem import Problem
from warpwave.attn.tuning import Tiles
from warpwave.runtime.target import Target
from warpwave.runtime.tuning import Entry, Section

PASSES = ("forward", "dq", "dkdv")
SOURCE = "measured on this card by warpwave tune"
MOST_SUMS_A_THREAD = 256  # More float32 values than this spill on every GPU, and take minutes to compile.

_REGISTERS = 2**16  # of an NVIDIA multiprocessor
_BLOCKS = (16, 32, 64, 128, 256)
VALUES: dict[str, tuple[Any, ...]] = {
    "block_q": _BLOCKS,
    "block_kv": _BLOCKS,
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3),
    "waves_per_eu": (0, 1, 2, 3, 4, 6),
    "apart": (False, True),
    "registers": (0, 128, 168),
    "chunk": (0, 16, 32, 64, 128),
    "twice": (False, True),
    "mfma": (0, 16, 32),
}
"""The fields of `Tiles` that are tuned. The others do nothing to plain attention."""


class Form(NamedTuple):
    """Besides dtype and head dim, what makes plain attention compile to another kernel."""

    packed: bool  # whether there are `Sequences`
    left: bool  # whether the window has this bound
    right: bool

    def __str__(self) -> str:
        return ("packed " if self.packed else "") + ("window" if self.left else "causal" if self.right else "full")


FORMS = tuple(
    Form(packed, *sides) for packed in (False, True) for sides in ((False, True), (False, False), (True, True))
)
"""Tiles enter the cache only if they fit and are right in each of these."""


def key_of(dtype: str, dim: int, name: str) -> str:
    return f"portable {dtype} {dim} {name}"


def fields_of(tiles: Tiles) -> dict[str, Any]:
    return {field: value for field, value in tiles._asdict().items() if field in VALUES}


def choices(field: str, name: str, dim: int, target: Target) -> tuple[Any, ...]:
    """The values that a field may have in one pass."""
    if field == "chunk":
        return tuple(value for value in VALUES[field] if value <= operands.tile_width(dim))
    amd, cdna = target.vendor == "amd", target.arch.startswith("gfx9")
    applies = {"waves_per_eu": amd, "registers": not amd, "mfma": cdna}
    applies |= {"apart": name == "dkdv", "twice": name != "forward"}
    return VALUES[field] if applies.get(field, True) else VALUES[field][:1]


def absurd(tiles: Tiles, name: str, dim: int, target: Target) -> str | None:
    """Why these tiles are not worth compiling, or None."""
    for field, value in fields_of(tiles).items():
        allowed = choices(field, name, dim, target)
        if type(value) is not type(allowed[0]) or value not in allowed:
            return f"{field} is {value!r}, and must be one of {', '.join(map(str, allowed))}"
    width = operands.tile_width(dim)
    own, streamed = (tiles.block_kv, tiles.block_q) if name == "dkdv" else (tiles.block_q, tiles.block_kv)
    sums = own * (width * (2 if name == "dkdv" and not tiles.apart else 1) + streamed)
    threads = tiles.warps * target.wave_size
    crowded = sums > MOST_SUMS_A_THREAD * threads or tiles.registers * threads > _REGISTERS
    if crowded or 2 * streamed * width > target.shared_bytes:
        return f"{tiles} is too large for this GPU"
    return None


def _parse(key: str, entry: Entry, target: Target) -> Tiles | None:
    known = re.fullmatch(rf"portable b?float16 (\d+) ({'|'.join(PASSES)})", key)
    if not known:
        return None  # A later release's.
    fields, needed = entry.get("tiles"), {*Tiles._fields} - {*Tiles._field_defaults}
    if not isinstance(fields, dict) or not needed <= fields.keys() <= VALUES.keys() & Tiles._fields:
        raise ValueError(f"tiles is {fields!r}, which does not describe tiles")
    tiles = Tiles(**fields)._replace(source=SOURCE)
    if reason := absurd(tiles, known[2], int(known[1]), target):
        raise ValueError(reason)
    return tiles


CACHE = Section("attention", _parse)


def tuned_tiles(problem: Problem, target: Target) -> dict[str, Tiles]:
    """By pass. Any call unlike those measured gets none: its kernel might not fit in shared memory."""
    if target.without_triton():
        return {}
    entries, options = CACHE.load(target), problem.options
    form = Form(operands.has_table(problem), options.left is not None, options.right is not None)
    plain = not operands.has_extras(problem) and problem.indices.first is problem.indices.valid is None
    if not plain or form not in FORMS or problem.q.dim != problem.v.dim:
        return {}
    found = {name: entries.get(key_of(problem.dtype, problem.q.dim, name)) for name in PASSES}
    return {name: tiles for name, tiles in found.items() if tiles is not None}
