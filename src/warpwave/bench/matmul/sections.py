"""The sections of `warpwave bench matmul`. Each yields its rows as they are measured."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpwave.bench.check import refusal
from warpwave.bench.matmul import memory, runners
from warpwave.bench.matmul.cases import Matrix, Shape, run_error
from warpwave.bench.matmul.runners import DENSE, OURS, Runner
from warpwave.bench.meter import Meter
from warpwave.bench.race import Entrant, Rotation, copy_rates, race, rotation_length
from warpwave.bench.results import Result, Row
from warpwave.quant import execute

MANY_ROWS = 512  # From here a product is bound by arithmetic, and takes far longer than starting a graph.
Results = dict[str, Result]


@dataclass(frozen=True)
class MatmulBench:
    meter: Meter
    shapes: Sequence[Shape]
    rows: Sequence[int]
    backends: Sequence[str]  # beside the default one
    peers: Sequence[str]
    copy_bytes: int = 1 << 30

    @property
    def runners(self) -> dict[str, Runner]:
        return runners.ours(self.backends) | {name: runners.PEERS[name] for name in self.peers}

    def copy(self) -> Iterator[Row]:
        results = copy_rates(self.meter, self.copy_bytes)
        yield Row("copy", f"{self.copy_bytes >> 20} MiB", {"bytes": self.copy_bytes}, "bytes moved", "GB/s", results)

    def speed(self) -> Iterator[Row]:
        for shape in self.shapes:
            yield from self._speeds(Matrix(shape, self.meter.device))

    def memory(self) -> Iterator[Row]:
        for shape in self.shapes:
            results = self._sizes(Matrix(shape, self.meter.device))
            for measure, limit in memory.limits(shape).items():
                case = shape.facts() | {"rows": list(self.rows), "limit_bytes": limit}
                cells = {name: sizes[measure] for name, sizes in results.items()}
                yield Row("memory", shape.label, case, measure, "x limit", cells)

    def _speeds(self, matrix: Matrix) -> Iterator[Row]:
        shape, loaded, absent = matrix.shape, {}, {}
        for name, runner in self.runners.items():
            count = rotation_length(shape.dense_bytes if name == DENSE else shape.bytes)
            try:
                loaded[name] = runners.copies(runner.load(matrix), count)
            except Exception as error:
                absent[name] = refusal(runner, error)
        for rows in self.rows:
            x = matrix.normal(rows, shape.inputs)
            timed = absent | self._race(matrix, loaded, x)
            results = {name: _in_microseconds(timed[name]) for name in self.runners}
            case = shape.facts() | {"rows": rows, "backend": _backend(loaded[OURS][0], x) if OURS in loaded else None}
            yield Row("speed", shape.label, case, f"{rows} row{'s' * (rows > 1)}", "us", results)

    def _race(self, matrix: Matrix, loaded: Mapping[str, Sequence[Any]], x: Tensor) -> Results:
        entrants, want, long = {}, matrix.product(x), len(x) >= MANY_ROWS
        for name, weights in loaded.items():
            runner = self.runners[name]
            weights = weights[:1] if long and runner.slow_with_many_rows else weights
            rotation = Rotation(weights, [want] * len(weights), run_error)
            call = partial(_apply, runner.ordered(matrix, x))
            entrants[name] = Entrant(runner.ours, call, rotation, long, runner.tolerance)
        return race(self.meter, entrants)

    def _sizes(self, matrix: Matrix) -> dict[str, Results]:
        results, trials = {}, [memory.trial(matrix, rows) for rows in self.rows]
        for name, runner in runners.ours([*self.backends, "reference"]).items():
            try:
                results[name] = memory.measure(self.meter, matrix, runner, trials)
            except Exception as error:
                results[name] = dict.fromkeys(memory.limits(matrix.shape), refusal(runner, error))
        return results


def _apply(x: Tensor, product: Any) -> Tensor:
    with torch.no_grad():
        return product(x)


def _backend(layer: Any, x: Tensor) -> str:
    return execute.plan_of(execute.problem_of(x, layer.packed), x.device, None).backend


def _in_microseconds(timed: Result) -> Result:
    return timed if timed.value is None else replace(timed, value=timed.value * 1e6)
