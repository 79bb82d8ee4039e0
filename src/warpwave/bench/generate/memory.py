"""The memory that loading, a prompt and decoding take: for the model, and for a large one over two budgets."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from warpwave.bench.generate import models
from warpwave.bench.generate.serving import cases_of, serve
from warpwave.bench.generate.sizes import Gauge, Held, held_by, scratch_of
from warpwave.bench.generate.subject import Subject, Work, release
from warpwave.bench.generate.targets import BUDGET_GIB, LARGE, LENGTH, OURS, SCRATCH
from warpwave.bench.results import Result, Row
from warpwave.llm.placement import GIB, amount, free_bytes

_TOKENS = 4  # Enough to capture a graph and replay it.
_NO_ACCOUNT = "PyTorch keeps no account of a CPU's memory"


def own_rows(work: Work) -> Iterator[Row]:
    stages, scratch = _measure(work)
    sizes = {"weights": sum(x.weights for x in stages), "cache": sum(x.cache for x in stages)}
    for measure, size in (sizes | {SCRATCH: max(scratch.values(), default=None)}).items():
        yield Row("memory", work.label, work.facts(), measure, "GiB", {OURS: _in_gib(size)})


def large_rows(work: Work) -> Iterator[Row]:
    """Each stage with all the scratch of its device, though on one card the two stages share that."""
    gpus, facts = _two_gpus(work), {"model": LARGE, "random": True, "context": LENGTH, "budget_gib": BUDGET_GIB}
    label = f"{LARGE}, 2 x {BUDGET_GIB} GiB{' on one card' * (len(set(gpus)) == 1)}"
    facts["devices"] = [str(gpu) for gpu in gpus]
    kept = {key: x for key, x in work.subject.keywords.items() if key in ("backend", "fused", "graphs", "chunk")}
    split = {"gpu_split": [(gpu, BUDGET_GIB) for gpu in gpus], "context": LENGTH}
    if reason := _no_room(gpus):
        yield Row("memory", label, facts, "stages", "GiB", {OURS: Result(True, "skipped", reason=reason)})
        return
    large = Work.of(Subject(LARGE, models.settings_of(LARGE), kept | split), LENGTH - _TOKENS, _TOKENS, 1)
    stages, scratch = _measure(large)
    for number, (device, weights, cache) in enumerate(stages):
        case: dict[str, Any] = facts | {"weight_bytes": weights, "cache_bytes": cache, "scratch_bytes": scratch[device]}
        results = {OURS: _in_gib(weights + cache + scratch[device])}
        yield Row("memory", label, case, f"stage {number + 1}, peak", "GiB", results)


def _two_gpus(work: Work) -> list[torch.device]:
    if work.devices[0].type != "cuda":
        return []
    return [torch.device("cuda", min(index, torch.cuda.device_count() - 1)) for index in range(2)]


def _no_room(gpus: Sequence[torch.device]) -> str | None:
    release()
    for gpu in gpus:
        if (free := free_bytes(gpu)) < gpus.count(gpu) * BUDGET_GIB * GIB:
            return f"it needs {gpus.count(gpu) * BUDGET_GIB} GiB on {gpu}, where {amount(free)} is free"
    return None if gpus else "it needs a GPU"


def _measure(work: Work) -> tuple[Sequence[Held], dict[torch.device, int]]:
    gauge = Gauge(work.devices)
    engine = work.engine()
    for case in cases_of(work):
        if case.sequences == 1:
            serve(engine, work.prompts(1), _TOKENS, case.sampling)
    stages = held_by(engine)
    return stages, scratch_of(gauge.peaks(), stages)


def _in_gib(size: int | None) -> Result:
    return Result(True, "skipped", reason=_NO_ACCOUNT) if size is None else Result(True, value=size / GIB)
