"""Choose the AMD tiles by compiling candidates, and write them to src/warpwave/attn/tables/. Needs no GPU.

Starts from the tiles that others tuned on hardware and from those shipped now, and moves one field at a time while the
cost falls: loop instructions for a useful FLOP. The cheapest that keeps its budgets in every plain call wins.
"""

import argparse
import json
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from warpwave.attn import tuning
from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import Tiles
from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Call
from warpwave.bench.compiled.passes import compile_call, served
from warpwave.runtime import versions
from warpwave.runtime.files import write_atomically

TABLES = Path(tuning.__file__).with_name("tables")
DIMS, PASSES = (64, 128, 256, 512), ("forward", "dq", "dkdv")
FORMS = [(dtype, options) for dtype in ("bfloat16", "float16") for options in (("causal", "packed"), ("causal",))]
"""Tiles are ranked on the first, and must keep their budgets in all."""

# Queries, keys and warps that AOTriton and aiter chose on hardware, for head dim 128.
_RDNA3 = {"forward": [(64, 32, 4), (128, 64, 8)], "dq": [(32, 16, 4)], "dkdv": [(64, 16, 4), (32, 32, 4)]}
OTHERS = {
    "gfx1030": {"forward": [], "dq": [], "dkdv": []},
    "gfx1100": _RDNA3,
    "gfx1151": _RDNA3,
    "gfx1201": {"forward": [(64, 32, 4), (128, 32, 8)], "dq": [(64, 16, 4)], "dkdv": [(64, 16, 4), (32, 32, 4)]},
    "gfx90a": {"forward": [(128, 64, 4)], "dq": [(64, 16, 4)], "dkdv": [(64, 32, 2), (32, 128, 4)]},
    "gfx942": {"forward": [(128, 64, 4)], "dq": [(64, 64, 2)], "dkdv": [(64, 32, 2), (32, 128, 4)]},
    "gfx950": {"forward": [(128, 128, 4), (128, 64, 4)], "dq": [(64, 64, 2)], "dkdv": [(64, 128, 4), (32, 128, 4)]},
}
# A count of instructions sees no latency. These two allowances for it are judgements, not measurements.
LONE_WAVE = 1.25  # on the cost of a tile that leaves a SIMD one wave, and so nothing to run while it waits
TUNED_BY_OTHERS = 0.95

T = TypeVar("T")


class Entry(NamedTuple):
    arch: str
    dim: int
    name: str  # of the pass

    @property
    def cdna(self) -> bool:
        return self.arch.startswith("gfx9")


class Found(NamedTuple):
    cost: float
    spilled_bytes: int
    lone_wave: bool


def measure(entry: Entry, tiles: Tiles, call: Call) -> Found | None:
    """None if the tiles break a budget other than that of spills, or lose a stage for want of LDS."""
    target = served(entry.arch)
    with pinned({entry.name: tiles}):
        (made,) = compile_call(entry.arch, call, only=[f"portable_{entry.name}"])
    if any("spill" not in text for text in budgets.broken(target, call, [made])):
        return None
    if any(x.stages != tiles.stages for x in made.reports):
        return None
    lone = any(x.registers > 256 or target.shared_bytes // max(x.shared_bytes, 1) * x.warps < 8 for x in made.reports)
    assert made.cost is not None
    return Found(made.cost, made.spilled_bytes, entry.cdna and lone)


class Worker:
    """Compiles in another process, which a failure inside LLVM may kill."""

    def __init__(self) -> None:
        self._pool = self._start()

    def __del__(self) -> None:
        self._pool.shutdown()  # A pool that is merely dropped races with Python's exit, which then prints a traceback.

    def run(self, job: Callable[[Entry, Tiles, Call], T], entry: Entry, tiles: Tiles, call: Call) -> T | None:
        try:
            return self._pool.submit(job, entry, tiles, call).result()
        except BrokenProcessPool:
            self._pool = self._start()
        except RuntimeError as error:  # A pass of Triton's failed.
            print(f"  {tiles}: {error}", file=sys.stderr)
        return None

    @staticmethod
    def _start() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def worth_compiling(entry: Entry, x: Tiles) -> bool:
    """Whether the waves can share the work out, and what the loop must hold could fit their registers."""
    own, other = (x.block_kv, x.block_q) if entry.name == "dkdv" else (x.block_q, x.block_kv)
    if not (16 <= own <= 128 and 16 <= other <= 128 and 4 <= x.warps <= 8 and x.chunk <= entry.dim):
        return False
    if (x.chunk and x.twice) or (x.mfma and 16 in (own, other)) or (x.warps == 8 and x.waves_per_eu == 1):
        return False
    side = 32 if entry.cdna and 16 not in (own, other, x.mfma) else 16
    if entry.arch != "gfx1030" and entry.dim < 512 and own < side * x.warps:
        return False
    sums, scores = 2 if entry.name == "dkdv" and not x.apart else 1, 1 if entry.name == "forward" else 2
    held = 0 if x.chunk else scores * (1 if entry.arch.startswith("gfx11") else 0.5)  # RDNA3 holds an operand twice.
    registers = own * ((sums + held) * entry.dim + scores * other) / (x.warps * (64 if entry.cdna else 32))
    return registers <= (448 if x.waves_per_eu == 1 else 216)


def neighbours(entry: Entry, x: Tiles) -> Iterator[Tiles]:
    """The likeliest to help come first."""
    own, other = ("block_kv", "block_q") if entry.name == "dkdv" else ("block_q", "block_kv")

    def scaled(factor: float, *fields: str) -> Tiles:
        return x._replace(**{name: int(getattr(x, name) * factor) for name in fields})

    yield scaled(2, other)
    if entry.name != "forward" and entry.arch not in ("gfx1030", "gfx950"):  # Neither transposes in threads.
        yield x._replace(twice=not x.twice, chunk=0)
    yield from (scaled(0.5, other), scaled(2, own), scaled(0.5, own, "warps"), scaled(2, own, "warps"))
    if entry.cdna:
        yield x._replace(waves_per_eu=3 - x.waves_per_eu)
    if x.chunk or not entry.cdna or entry.dim > 128:
        yield from (x._replace(chunk=n, twice=False) for n in ((2 * x.chunk, x.chunk // 32 * 16) if x.chunk else (64,)))
    if entry.name == "dkdv" and entry.dim > 64:
        yield x._replace(apart=not x.apart)
    if entry.cdna:
        yield x._replace(mfma=16 - x.mfma)
    if entry.name == "forward":
        yield x._replace(stages=3 - x.stages)
    yield from (scaled(0.5, own), scaled(2, "warps"), scaled(0.5, "warps"))


def search(entry: Entry, shipped: Tiles, steps: int, worker: Worker) -> tuple[Tiles, Found]:
    calls = [Call(entry.dim, *form) for form in FORMS[: 1 if entry.dim == 512 else None]]
    budget = budgets.SPILLS[entry.arch].get(entry.dim, 512)
    pipelined = entry.cdna and entry.name == "forward"
    others = [Tiles(*shape, 1 + pipelined, 2 * entry.cdna) for shape in OTHERS[entry.arch][entry.name]]
    others += [x._replace(waves_per_eu=1) for x in others if entry.cdna and not pipelined]
    seen: dict[Tiles, list[Found | None]] = {}

    def worst(x: Tiles) -> Found:
        """The first call's cost, with the most that any call tried so far spills."""
        found = [each for each in seen[x] if each]
        if len(found) < len(seen[x]):
            return Found(math.inf, 1 << 20, True)
        return found[0]._replace(spilled_bytes=max(each.spilled_bytes for each in found))

    def weight(x: Tiles) -> float:
        found = worst(x)
        cost = found.cost * (LONE_WAVE if found.lone_wave else 1) * (TUNED_BY_OTHERS if x in others else 1)
        return cost * (1 + max(found.spilled_bytes - budget, 0) / 256) * (2 if pipelined and x.stages == 1 else 1)

    def fits(x: Tiles) -> bool:
        return worst(x).spilled_bytes <= budget

    def attempt(x: Tiles) -> None:
        seen.setdefault(x, [])
        call = calls[len(seen[x])]
        seen[x].append(found := worker.run(measure, entry, x, call))
        verdict = f"cost {found.cost:.0f}, spills {found.spilled_bytes}" if found else "refused"
        print(f"  {x}; {call}: {verdict}", file=sys.stderr)

    def winner() -> Tiles | None:
        while fitting := [x for x in seen if fits(x)]:
            if len(seen[best := min(fitting, key=weight)]) == len(calls):
                return best
            attempt(best)
        return None

    for x in dict.fromkeys([shipped, *(x for x in others if worth_compiling(entry, x))]):
        attempt(x)
    for step in range(1, 4 * steps + 1):
        near = (y for x in sorted(seen, key=weight)[: 1 + step // 4] for y in neighbours(entry, x))
        if untried := next((y for y in near if y not in seen and worth_compiling(entry, y)), None):
            attempt(untried)
        if step % steps == 0 and (best := winner()):
            return best, worst(best)
    sys.exit(f"{entry}: nothing kept the budget of {budget} bytes, so its tiles stay as they are")


def _rows(entry: Entry) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows = json.loads((TABLES / f"{entry.arch}.json").read_bytes())
    (row,) = (x for x in rows if (x["dim"], x["pass"]) == (entry.dim, entry.name))
    return rows, row


def shipped_tiles(entry: Entry) -> Tiles | None:
    """None if they were measured, which outranks any count."""
    _, row = _rows(entry)
    return None if row["source"].startswith("measured") else Tiles(**row["tiles"])


def ship(entry: Entry, tiles: Tiles) -> None:
    rows, row = _rows(entry)
    row["tiles"] = {name: value for name, value in tiles._asdict().items() if value}
    row["source"] = f"compiled for {entry.arch}, not measured"
    text = "[\n" + ",\n".join(json.dumps(x) for x in rows) + "\n]\n"
    write_atomically(TABLES / f"{entry.arch}.json", text.encode())


def require_searched_triton() -> None:
    if versions.installed() != budgets.SEARCHED_TRITON:
        sys.exit(f"the budgets are those of Triton {versions.dotted(budgets.SEARCHED_TRITON)}; install that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", choices=tuning.AMD_TARGETS, default=tuning.AMD_TARGETS)
    parser.add_argument("--dim", nargs="+", type=int, choices=DIMS, default=DIMS)
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--steps", type=int, default=10, help="candidates for each entry, and more while none fits")
    args = parser.parse_args()
    require_searched_triton()
    worker = Worker()
    for entry in (Entry(arch, dim, name) for dim in args.dim for arch in args.target for name in args.passes):
        if (shipped := shipped_tiles(entry)) is None:
            continue
        tiles, found = search(entry, shipped, args.steps, worker)
        print(f"{entry.arch} {entry.dim} {entry.name}: {tiles}; cost {found.cost:.0f}, spills {found.spilled_bytes}")
        ship(entry, tiles)


if __name__ == "__main__":
    main()
