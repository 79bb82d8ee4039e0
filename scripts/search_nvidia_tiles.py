"""Choose the tiles of the NVIDIA cards that were never measured, and write them to attn/tables/. Needs no GPU.

Compiles a short list for each entry, and ranks it by loop instructions for a useful FLOP. The cheapest wins that spills
nothing in any plain call, and that fits with every option at once.
"""

import argparse
import math
import sys
from collections.abc import Iterator

from search_tiles import PASSES, Entry, Worker, require_searched_triton, ship, shipped_tiles

from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import NVIDIA_TARGETS, Tiles
from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Call
from warpwave.bench.compiled.passes import compile_call, programs_that_fit, served
from warpwave.runtime.target import nvidia_family

DIMS = (32, 64, 128, 256, 512)
"""32 tries the tiles of 64. It is apart so that a spill there does not cost 64 its best."""

# Queries, keys, warps and stages, up to the most work for a thread that its 255 registers were seen to hold.
CANDIDATES = {
    (64, "forward"): [(128, 64, 4, 3), (128, 64, 8, 3)],
    (64, "dq"): [(128, 64, 8, 3), (64, 64, 4, 3), (64, 32, 4, 3)],
    (64, "dkdv"): [(64, 128, 8, 3), (32, 64, 4, 3), (32, 64, 4, 2), (64, 64, 8, 3), (64, 64, 8, 2), (32, 32, 4, 3)],
    (128, "forward"): [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 3)],
    (128, "dq"): [(128, 32, 8, 3), (64, 32, 4, 3)],
    (128, "dkdv"): [(64, 64, 8, 2), (64, 64, 8, 1), (64, 32, 8, 3), (32, 64, 4, 1), (32, 64, 8, 3)],
    (256, "forward"): [(64, 64, 8, 2), (64, 64, 8, 1), (32, 32, 4, 2), (64, 32, 8, 2)],
    (256, "dq"): [(32, 64, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2)],
    (256, "dkdv"): [(64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 1)],
    (512, "forward"): [(32, 32, 8, 2), (16, 32, 4, 2), (32, 32, 8, 1), (16, 32, 8, 2)],
    (512, "dq"): [(32, 32, 8, 2), (16, 16, 4, 2), (16, 16, 8, 2)],
    (512, "dkdv"): [(32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)],
}
WITH_TENSOR_MEMORY = {
    (64, "dq"): [(128, 64, 4, 3)],
    (64, "dkdv"): [(64, 64, 8, 2)],
    (128, "dq"): [(128, 64, 8, 3)],
    (128, "dkdv"): [(64, 32, 4, 1), (128, 32, 8, 2)],
    (256, "forward"): [(128, 32, 8, 3)],
    (256, "dq"): [(128, 32, 8, 2), (64, 32, 8, 2)],
    (512, "forward"): [(64, 32, 8, 2)],
}
"""More for sm100, whose own matrix instructions need 64 rows and keep their sums out of the registers."""
INSTEAD = {
    Entry("sm86", 32, "dq"): [(64, 64, 4, 2)],
    Entry("sm100", 32, "dq"): [(128, 64, 4, 2)],
    Entry("sm100", 64, "dq"): [(128, 64, 4, 2)],
    Entry("sm100", 128, "dq"): [(128, 64, 4, 3)],
    Entry("sm100", 256, "dkdv"): [(64, 32, 8, 3)],
    Entry("sm120", 32, "dq"): [(64, 32, 4, 3)],
    Entry("sm120", 64, "dq"): [(128, 64, 8, 3)],
}
"""Where the cheapest of those spills under a later Triton than the one that is searched."""

PLAIN = [("causal",), ("packed",), (), ("causal", "packed")]
"""Tiles are ranked on the first."""
CROWDED = ("packed", "window", "dropout", "alibi", "softcap", "sinks", "bias", "score-mod", "mask-mod")

# A count of instructions sees no latency and no rate. These allowances are judgements, not measurements.
FEW_WARPS = 1.25  # on the cost of a tile that leaves a scheduler one warp, and so nothing to run while it waits
STAGES = {1: 1.5, 2: 1.1, 3: 1.0}
OLD_INSTRUCTIONS = 2.0  # on sm100, for a tile too small for its own


def weight(entry: Entry, tiles: Tiles, call: Call) -> float:
    """Infinite if the tiles break a budget, or in a plain call if they spill or lose a stage."""
    target = served(entry.arch)
    with pinned({entry.name: tiles}):  # The kernel that lists packed tiles is compiled for their size too.
        passes = compile_call(entry.arch, call, only=[f"portable_{entry.name}", "list_tiles"])
    (made,) = (x for x in passes if x.tiles)
    (report,) = made.reports
    faults = list(budgets.broken(target, call, passes))
    if call.options in PLAIN and (report.spilled_bytes or report.stages != tiles.stages):
        faults.append(f"spills {report.spilled_bytes} bytes, in {report.stages} stages")
    assert made.cost is not None
    cost = made.cost * STAGES[tiles.stages] * (FEW_WARPS if programs_that_fit(target, report) * tiles.warps < 8 else 1)
    cost *= OLD_INSTRUCTIONS if target.tensor_columns and not report.tensor_columns else 1
    print(f"  {entry.arch}: {tiles}; {call}: {'; '.join(faults) or round(cost)}", file=sys.stderr)
    return math.inf if faults else cost


def trials(dim: int) -> Iterator[Call]:
    """What a winner must pass. No call stands for another: ptxas may spill a smaller kernel to fit more programs."""
    dims = [dim, *(narrower for narrower in budgets.NVIDIA_DIMS if narrower < dim == DIMS[0])]
    yield from (Call(x, dtype, options=options) for dtype in ("bfloat16", "float16") for x in dims for options in PLAIN)
    yield Call(dim, options=CROWDED)


def search(entry: Entry, worker: Worker) -> Tiles | None:
    def weighed(tiles: Tiles, call: Call) -> float:
        return worker.run(weight, entry, tiles, call) or math.inf

    key, (first, *others) = (max(entry.dim, 64), entry.name), trials(entry.dim)
    shapes = CANDIDATES[key] + (WITH_TENSOR_MEMORY.get(key, []) if served(entry.arch).tensor_columns else [])
    weights = {x: weighed(x, first) for x in (Tiles(*shape) for shape in INSTEAD.get(entry, shapes))}
    ranked = sorted((x for x in weights if math.isfinite(weights[x])), key=weights.__getitem__)
    return next((x for x in ranked if all(math.isfinite(weighed(x, call)) for call in others)), None)


def main() -> None:
    families = list(dict.fromkeys(map(nvidia_family, NVIDIA_TARGETS)))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", choices=families, default=families)
    parser.add_argument("--dim", nargs="+", type=int, choices=DIMS, default=DIMS)
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    args = parser.parse_args()
    require_searched_triton()
    worker, failed = Worker(), []
    for entry in (Entry(arch, dim, name) for dim in args.dim for arch in args.target for name in args.passes):
        if shipped_tiles(entry) is None:
            continue
        label = f"{entry.arch} {entry.dim} {entry.name}"
        if tiles := search(entry, worker):
            print(f"{label}: {tiles}", flush=True)
            ship(entry, tiles)
        else:
            failed.append(label)
    if failed:
        sys.exit(f"no candidate kept the budgets, so these tiles stay as they are: {', '.join(failed)}")


if __name__ == "__main__":
    main()
