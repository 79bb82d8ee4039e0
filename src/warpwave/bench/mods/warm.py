"""Filling Inductor's and Triton's disk caches from many processes, since compiling takes longer than measuring."""

import contextlib
import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from warpwave.bench.cases import DRAWS
from warpwave.bench.mods.cases import Case
from warpwave.bench.mods.runners import FLEX, runners_of
from warpwave.bench.runners import Runner

PATIENCE_SECONDS = 60  # A process that died or hangs never answers.


class Task(NamedTuple):
    runner: Runner
    case: Case
    device: torch.device


def tasks_of(sections: Mapping[str, Sequence[Case]], backends: Sequence[str], device: torch.device) -> list[Task]:
    """FlexAttention's first, one for each case. Then ours, whose kernels serve every shape of one head dim."""
    theirs = []
    ours: dict[object, Task] = {}
    for section, cases in sections.items():
        for case in cases:
            if case.variant in DRAWS[1:]:  # Documents of other lengths compile nothing new.
                continue
            for runner in runners_of(section, backends):
                if runner is FLEX:
                    theirs.append(Task(runner, case, device))
                elif runner.ours:
                    ours.setdefault((section, runner.name, case.variant, case.dim), Task(runner, case, device))
    return [*theirs, *ours.values()]


def warm(tasks: Sequence[Task], jobs: int) -> None:
    """Only saves time: whatever fails here is done again, and reported, when it is measured."""
    if not jobs:
        return
    print(f"Compiling in {jobs} processes", file=sys.stderr, flush=True)
    with multiprocessing.get_context("spawn").Pool(min(jobs, len(tasks))) as pool:
        finished = pool.imap_unordered(_run, tasks)
        with contextlib.suppress(multiprocessing.TimeoutError):
            for _ in tasks:
                task = finished.next(PATIENCE_SECONDS)
                if not task.runner.ours:  # Dynamo still has to trace it here, which can overlap with the rest.
                    _run(task)


def _run(task: Task) -> Task:
    with contextlib.suppress(Exception):
        call = task.runner.bind(task.case, task.case.inputs(task.device))
        torch.cuda.empty_cache()  # Building a BlockMask can take gigabytes, and the processes share one GPU.
        with call.context():
            call.forward_backward()[-1].cpu()
        del call
        torch.cuda.empty_cache()
    return task
