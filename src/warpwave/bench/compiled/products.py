"""Compiling the products of a quantised layer: one for each class of row counts, and the input's gradient."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

import torch

from warpwave.bench.compiled.calls import Layer
from warpwave.bench.compiled.passes import compiling
from warpwave.quant import execute
from warpwave.quant.linear import QuantLinear
from warpwave.quant.problem import BLOCK
from warpwave.quant.tiles import Tiles
from warpwave.runtime.offline import Report
from warpwave.runtime.target import Target

_SURVEYED = 4096  # rows. The last class begins below this.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One that several products launch is listed with the first."""

    label: str  # its name, numbered if others have that too
    rows: str
    tiles: Tiles | None  # None unless it multiplies
    report: Report

    def cost(self, target: Target) -> float:
        """Instructions that threads run in the loop for each weight, which meets all the rows of a tile."""
        assert self.tiles is not None
        threads = self.report.warps * target.wave_size
        return len(self.report.loop) * threads / (self.tiles.outputs * self.tiles.depth * BLOCK)


def tiles_of(layer: QuantLinear, dtype: torch.dtype, rows: int) -> Tiles:
    problem = execute.problem_of(torch.empty(0, dtype=dtype), layer.packed)._replace(rows=rows)
    return execute.plan_of(problem, layer.weight.device, layer.backend).tiles


def row_classes(layer: QuantLinear, dtype: torch.dtype) -> list[range]:
    """The counts of rows that share tiles, on the layer's device."""
    runs = itertools.groupby(range(1, _SURVEYED + 1), lambda rows: tiles_of(layer, dtype, rows))
    firsts = [next(run) for _, run in runs]
    return [range(*ends) for ends in itertools.pairwise([*firsts, _SURVEYED + 1])]


def compile_layer(arch: str, layer: Layer, rows: Sequence[int] = ()) -> list[Kernel]:
    """The kernels that `layer` launches on `arch` for these counts of rows, or else for all and for the gradient."""
    built, dtype = layer.build(), getattr(torch, layer.dtype)
    launched_by: dict[int, Tiles] = {}
    served_by: dict[Tiles, list[str]] = {}
    with compiling(arch, layer.large) as compiler:
        for counts in [range(n, n + 1) for n in rows] or row_classes(built, dtype):
            built(torch.zeros(counts[0], layer.inputs, dtype=dtype))
            product = tiles_of(built, dtype, counts[0])
            served_by.setdefault(product, []).append(_spoken(counts))
            for kernel in compiler.kernels:
                launched_by.setdefault(id(kernel), product)
        if not rows:
            out = built(torch.zeros(1, layer.inputs, dtype=dtype, requires_grad=True))
            out.backward(torch.zeros_like(out))
    reports, kernels = compiler.reports(), []
    named, seen = Counter(x.name for x in reports), Counter[str]()
    for x, tiles in itertools.zip_longest(reports, launched_by.values()):
        served = served_by[tiles] if tiles else ["any, in the gradient"]
        spoken = ", ".join(served[:3]) + (" and others" if len(served) > 3 else "")
        seen[x.name] += 1
        label = f"{x.name}.{seen[x.name]}" if named[x.name] > 1 else x.name
        kernels.append(Kernel(label, spoken, tiles if tiles and x.name.endswith(tiles.kernel) else None, x))
    return kernels


def _spoken(counts: range) -> str:
    if len(counts) == 1:
        return str(counts[0])
    return f"{counts[0]} and more" if counts[-1] == _SURVEYED else f"{counts[0]} to {counts[-1]}"
