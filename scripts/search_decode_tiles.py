"""Choose the AMD tiles of the decode kernel by compiling candidates, and write them beside the others. Needs no GPU.

Starts from a sibling target's tiles and those shipped now, and moves one field at a time. Of the tiles that spill
least in any plain call of 16 rows, those with the fewest loop instructions for a key win.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from search_tiles import DIMS, Entry, Worker, require_searched_triton, ship, shipped_tiles

from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import Tiles
from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Call
from warpwave.bench.compiled.passes import compile_call, served

SIBLINGS = {
    "gfx942": None,
    "gfx90a": "gfx942",
    "gfx950": "gfx942",
    "gfx1100": None,
    "gfx1151": "gfx1100",
    "gfx1201": "gfx1100",
    "gfx1030": None,
}
"""In the order of the search: whose tiles each target tries first."""

FORMS = [(dtype, ("causal", *paged)) for dtype in ("bfloat16", "float16") for paged in (["paged"], [])]
"""Tiles are ranked on the first. Any of them may be the one that spills."""

WHILE_SPILLING = 3  # further candidates
SIMDS = 4  # of a unit
IN_FLIGHT = 64 * 1024  # Bytes of loads for each unit. This keeps an H100's memory busy; for AMD it is a judgement.


class Found(NamedTuple):
    """Less is better."""

    spilled_bytes: float
    cost: float  # instructions for a key, counting those that an idle SIMD could have issued
    resident: int


def resident(entry: Entry, tiles: Tiles, registers: int, shared_bytes: int) -> int:
    """The programs that keep `IN_FLIGHT` bytes on their way and a wave on each SIMD, as far as a unit holds them."""
    loading = 2 * tiles.block_kv * entry.dim * tiles.stages  # One stage waits for keys or values, and two for both.
    file, most_waves = (512, 8) if entry.cdna else (1024, 16)  # of a SIMD, in the smallest parts of a family
    waves = SIMDS * min(file // (16 * math.ceil(registers / 16)), most_waves)
    lds = served(entry.arch).shared_bytes * (1 if entry.cdna else 2)
    wanted = max(IN_FLIGHT // loading, SIMDS // tiles.warps)
    return max(min(wanted, waves // tiles.warps, lds // max(shared_bytes, 1)), 1)


def measure(entry: Entry, tiles: Tiles, call: Call) -> Found | None:
    """None if the tiles break a budget other than that of spills, or lose a stage for want of LDS."""
    with pinned({"decode": tiles._replace(resident=1)}):
        (made,) = compile_call(entry.arch, call, only=["portable_decode"])
    (report,) = made.reports
    if report.stages != tiles.stages or any("spill" not in x for x in budgets.broken(served(entry.arch), call, [made])):
        return None
    assert made.cost_of_a_key is not None
    programs = resident(entry, tiles, report.registers, report.shared_bytes)
    return Found(made.spilled_bytes, made.cost_of_a_key * max(SIMDS / (programs * tiles.warps), 1), programs)


def neighbours(entry: Entry, x: Tiles, spills: bool) -> Iterator[Tiles]:
    """The likeliest to help come first."""
    if spills:
        near = [x._replace(stages=1), x._replace(waves_per_eu=0), x._replace(block_kv=x.block_kv // 2)]
        near += [x._replace(warps=2 * x.warps)]
    else:
        near = [x._replace(warps=x.warps // 2), x._replace(block_kv=2 * x.block_kv)]
        near += [x._replace(waves_per_eu=2)] if entry.cdna else []  # It keeps the sums out of the other registers.
        near += [x._replace(warps=x.warps // 2, block_kv=x.block_kv // 2), x._replace(block_kv=x.block_kv // 2)]
    near.append(x._replace(stages=3 - x.stages))
    return (y for y in near if 16 <= y.block_kv <= 64 and 1 <= y.warps <= 8)


def search(entry: Entry, seeds: list[Tiles], steps: int, worker: Worker) -> tuple[Tiles, Found]:
    calls = [Call(entry.dim, *form, queries=1) for form in FORMS[: 1 if entry.dim == 512 else None]]
    seen: dict[Tiles, list[Found]] = {}

    def attempt(x: Tiles) -> None:
        call = calls[len(seen.setdefault(x, []))]
        seen[x].append(found := worker.run(measure, entry, x, call) or Found(math.inf, math.inf, 0))
        print(f"  {x}; {call}: cost {found.cost:.1f}, spills {found.spilled_bytes}", file=sys.stderr)

    def worst(x: Tiles) -> Found:
        """The first call's figures, with the most that any call tried so far spills."""
        return seen[x][0]._replace(spilled_bytes=max(each.spilled_bytes for each in seen[x]))

    def winner() -> Tiles:
        while len(seen[best := min(seen, key=worst)]) < len(calls):
            attempt(best)
        return best

    for x in dict.fromkeys(x._replace(resident=0) for x in seeds):
        attempt(x)
    for step in range(steps + WHILE_SPILLING):
        best = min(seen, key=worst) if step < steps else winner()
        spills = worst(best).spilled_bytes > 0
        untried = next((x for x in neighbours(entry, best, spills) if x not in seen), None)
        if untried and (spills or step < steps):
            attempt(untried)
    best = winner()
    if math.isinf(worst(best).spilled_bytes):
        sys.exit(f"no candidate for {entry.arch} at head dim {entry.dim} keeps the budgets")
    return best._replace(resident=worst(best).resident), worst(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", choices=SIBLINGS, default=list(SIBLINGS))
    parser.add_argument("--dim", nargs="+", type=int, choices=DIMS, default=DIMS)
    parser.add_argument("--steps", type=int, default=4, help="candidates for each entry, besides those it starts from")
    args = parser.parse_args()
    require_searched_triton()
    worker = Worker()
    for entry in (Entry(arch, dim, "decode") for arch in args.target for dim in args.dim):
        if (shipped := shipped_tiles(entry)) is None:
            continue
        sibling = shipped_tiles(entry._replace(arch=SIBLINGS[entry.arch] or entry.arch))
        tiles, found = search(entry, [sibling or shipped, shipped], args.steps, worker)
        figures = f"{tiles.resident} resident; cost {found.cost:.1f}, spills {found.spilled_bytes}"
        print(f"{entry.arch} {entry.dim}: {tiles}; {figures}", flush=True)
        ship(entry, tiles)


if __name__ == "__main__":
    main()
