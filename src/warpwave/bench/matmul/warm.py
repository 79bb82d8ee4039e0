"""Filling Triton's disk cache from many processes: GemLite compiles some twenty kernels for each case that it tunes."""

import contextlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from warpwave.bench.matmul.cases import Matrix, Shape
from warpwave.bench.matmul.runners import Runner
from warpwave.bench.matmul.sections import MatmulBench
from warpwave.bench.mods.warm import default_jobs
from warpwave.bench.tune.workers import Workers

PATIENCE_SECONDS = 120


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
    """Only saves time: whatever fails here is done again, and reported, when it is measured."""
    tasks = tasks_of(bench)
    jobs = min(default_jobs(bench.meter.device) if jobs is None else jobs, len(tasks))
    if not jobs:
        return
    print(f"Compiling in {jobs} processes", file=sys.stderr, flush=True)
    with contextlib.closing(Workers(_run, jobs, PATIENCE_SECONDS)) as workers:
        while tasks or workers.busy:
            while tasks and workers.free:
                workers.submit(tasks.pop(0))
            workers.collect(1)


def _run(task: Task) -> None:
    with contextlib.suppress(Exception), torch.no_grad():
        matrix = Matrix(task.shape, task.device)
        product = task.runner.load(matrix)
        for rows in task.rows:
            product(matrix.normal(rows, task.shape.inputs))[0, 0].item()
