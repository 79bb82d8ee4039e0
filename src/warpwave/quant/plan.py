"""Choosing a backend, its tiles and the split of the inputs: a pure function of the problem and the target."""

import dataclasses
import functools

from warpwave.quant import tuning
from warpwave.quant.problem import BLOCK, Problem, cdiv
from warpwave.quant.tiles import Tiles
from warpwave.runtime import backends
from warpwave.runtime.target import Target

MOST_SPLITS = 16
_MOST_ROWS = 2**31 - 2**10
_MOST_INPUTS = 2**23  # Offsets within a program's strips are 32 bits.


@dataclasses.dataclass(frozen=True)
class Plan:
    backend: str
    target: Target
    tiles: Tiles
    splits: int  # programs that share one tile's inputs; their float32 sums are added by a second launch
    declined: dict[str, str]  # the faster backends, each with its reason


def make_plan(problem: Problem, target: Target, requested: str | None, best_allowed: str | None) -> Plan:
    """The requested backend, or else the fastest that serves, from `best_allowed` down."""
    backend, declined = backends.choose(requested, best_allowed, target, functools.partial(_cannot_serve, problem))
    plans = []
    for tiles in tuning.candidates(problem, target, backend):
        whole = tiles.kernel == "dense" or (backend, tiles.kernel) == ("hopper", "vector")
        plans.append(Plan(backend, target, tiles, 1 if whole else _splits(problem, tiles, target), declined))
    return plans[0] if len(plans) == 1 else min(plans, key=lambda plan: _cost(problem, plan.tiles, target, plan.splits))


def _splits(problem: Problem, tiles: Tiles, target: Target) -> int:
    packing = problem.packing
    # The sums must take less room than the weights would in 16 bits.
    most = min(MOST_SPLITS, packing.blocks // tiles.depth, packing.inputs // max(4 * problem.rows, 1))
    return min(range(1, max(most, 1) + 1), key=functools.partial(_cost, problem, tiles, target))


def _cost(problem: Problem, tiles: Tiles, target: Target, splits: int) -> float:
    """Roughly, microseconds on an H100. On other GPUs only its proportions are used."""
    packing = problem.packing
    programs = cdiv(packing.outputs, tiles.outputs) * cdiv(problem.rows, tiles.rows) * splits
    in_turn = max(cdiv(programs, target.units), 0.65 * tiles.resident)  # Too few leave a unit waiting for memory.
    blocks = cdiv(packing.blocks, splits * tiles.depth) * tiles.depth
    arithmetic = in_turn * (blocks + 1) * (0.22 + tiles.rows / 232) * tiles.outputs / 128
    memory = packing.inputs * packing.outputs * packing.bits / (172_000 * target.units)
    product = (arithmetic**4 + memory**4) ** 0.25  # The two overlap, though not perfectly.
    return product + (splits > 1) * (2 + splits * problem.rows * packing.outputs / (4000 * target.units))


def _cannot_serve(problem: Problem, backend: str) -> str | None:
    packing = problem.packing
    if problem.rows > _MOST_ROWS or max(packing.inputs, packing.outputs) > _MOST_INPUTS:
        return f"it takes at most {_MOST_ROWS} rows, and {_MOST_INPUTS} inputs and outputs"
    if backend != "hopper":
        return None
    if problem.dtype == "float32":
        return "it takes float16 and bfloat16, not float32"
    if packing.bits != 4:
        return f"it takes 4 bits, not {packing.bits}"
    if not packing.group_size:
        return "it takes groups of one size"
    if packing.group_size not in (32, 64) and packing.group_size % BLOCK:
        return f"it takes groups of 32, 64 or a multiple of 128 inputs, not {packing.group_size}"
    if packing.inputs % 8 or packing.outputs % 8:
        return f"it takes multiples of 8 inputs and outputs, not {packing.inputs} and {packing.outputs}"
    return None
