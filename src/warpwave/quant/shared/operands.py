"""What a kernel is told: a `Spec`, which changes its code, and `Sizes`, which do not."""

import dataclasses
from typing import NamedTuple

from warpwave.quant.plan import Plan
from warpwave.quant.problem import Problem, cdiv


@dataclasses.dataclass(frozen=True)
class Spec:
    bits: int
    group_size: int
    unit: int  # 8 if that divides the inputs, the outputs and x's stride, so that loads can be wide; else 1
    rows: int  # These four are the plan's `Tiles`.
    outputs: int
    stages: int
    depth: int
    ptx: bool
    early: bool  # whether a launch may start while the one before it ends, and wait for that by itself
    width: int = 0  # of the shared memory that holds a whole row of x
    registers: int = 0  # of a thread that multiplies, where warps have roles


class Sizes(NamedTuple):
    rows: int
    inputs: int  # These three count in `Spec.unit`.
    outputs: int
    stride: int
    strips: int
    blocks: int
    groups: int
    splits: int
    share: int  # blocks in one split
    row_tiles: int
    output_tiles: int

    @property
    def tiles(self) -> int:
        return self.splits * self.row_tiles * self.output_tiles


def describe(problem: Problem, plan: Plan, stride: int) -> tuple[Spec, Sizes]:
    """`stride` is between the rows of x."""
    packing, tiles, target = problem.packing, plan.tiles, plan.target
    unit = 1 if (packing.inputs | packing.outputs | stride) % 8 else 8
    shape = (tiles.rows, tiles.outputs, tiles.stages, tiles.depth)
    spec = Spec(packing.bits, packing.group_size, unit, *shape, target.takes_ptx, target.starts_early)
    return spec, Sizes(
        problem.rows,
        packing.inputs // unit,
        packing.outputs // unit,
        stride // unit,
        packing.strips,
        packing.blocks,
        packing.groups,
        plan.splits,
        cdiv(packing.blocks, plan.splits * tiles.depth) * tiles.depth,
        cdiv(problem.rows, tiles.rows),
        cdiv(packing.outputs, tiles.outputs),
    )
