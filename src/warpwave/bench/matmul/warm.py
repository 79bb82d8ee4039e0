"""Filling Triton's disk cache from many processes: GemLite compiles some twenty kernels for each case that it tunes."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from warpwave.bench.matmul.cases import Matrix, Shape
from warpwave.bench.matmul.runners import Runner
from warpwave.bench.matmul.sections import MatmulBench
from warpwave.bench.warm import default_jobs, run_ahead


class Task(NamedTuple):
    runner: Runner
    shape: Shape
    rows: Sequence[int]
    device: torch.device


def tasks_of(bench: MatmulBench) -> list[Task]:
    """The longest first: a peer's, one for each case. Then ours, one for each shape."""
    device, shapes = bench.meter.device, sorted(bench.shapes, key=lambda shape: -shape.bytes)
    runners = [runner for runner in bench.runners.values() if runner.compiles]
    theirs = [Task(r, s, [n], device) for r in runners if not r.ours for n in reversed(bench.rows) for s in shapes]
    return [*theirs, *(Task(r, s, bench.rows, device) for s in shapes for r in runners if r.ours)]


def warm(bench: MatmulBench, jobs: int | None) -> None:
    run_ahead(_run, tasks_of(bench), default_jobs(bench.meter.device) if jobs is None else jobs)


def _run(task: Task) -> None:
    with contextlib.suppress(Exception), torch.no_grad():
        matrix = Matrix(task.shape, task.device)
        product = task.runner.load(matrix)
        for rows in task.rows:
            product(matrix.normal(rows, task.shape.inputs))[0, 0].item()
