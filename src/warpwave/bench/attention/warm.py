"""Compiling our kernels ahead. No length compiles, so a short batch stands for every case of its kind."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from warpwave.bench.attention.sections import AttentionBench
from warpwave.bench.cases import Case
from warpwave.bench.runners import backend_runner
from warpwave.bench.warm import run_ahead

SHORT_BATCH = (256, 256)


class Task(NamedTuple):
    backend: str
    case: Case
    device: torch.device


def tasks_of(bench: AttentionBench, sections: Sequence[str]) -> list[Task]:
    """The widest heads first, since they take longest."""
    grid, tasks = bench.grid, {}
    for section in sections:
        cases = [case for trial in grid.trials(section) for case in trial if case]
        if section == "packed":
            cases = [grid.case(SHORT_BATCH, *kind, packed=True) for kind in product(grid.dims, (False, True))]
        for backend, case in product(bench.backends_of(section), cases):
            short = replace(case, lengths=SHORT_BATCH)
            tasks[backend, replace(short, heads=1)] = Task(backend, short, bench.meter.device)
    return sorted(tasks.values(), key=lambda task: -task.case.dim)


def warm(bench: AttentionBench, sections: Sequence[str]) -> None:
    run_ahead(_run, tasks_of(bench, sections), bench.jobs)


def _run(task: Task) -> None:
    with contextlib.suppress(Exception):
        backend_runner(task.backend).bind(task.case, task.case.inputs(task.device)).forward_backward()[-1].cpu()
