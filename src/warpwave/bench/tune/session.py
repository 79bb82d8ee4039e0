"""Tuning workloads one after another, saying what was found, and saving each result as it comes."""

import datetime
from collections.abc import Sequence

import torch

import warpwave
from warpwave.attn import tuned
from warpwave.attn.tuning import Tiles
from warpwave.bench.jobs import that_fit
from warpwave.bench.meter import Meter
from warpwave.bench.tune.progress import Progress
from warpwave.bench.tune.search import Outcome, Search
from warpwave.bench.tune.trials import Clock, Shape, Workload
from warpwave.bench.tune.workers import Workers
from warpwave.runtime.target import Target

GPU_BYTES_A_JOB = 2 << 30


def default_jobs(device: torch.device) -> int:
    return max(1, that_fit(device, GPU_BYTES_A_JOB))


def timed_shape(length: int, target: Target) -> Shape:
    """Enough tiles to fill the GPU several times over."""
    return Shape(max(1, (16384 if target.units >= 100 else 8192) // length), length, 16, 8)


def tune(
    workload: Workload, passes: Sequence[str], seconds: float, workers: Workers, meter: Meter, *, verbose: bool = False
) -> None:
    label, target, progress = f"{workload.dtype}, head dim {workload.dim}", workload.target, Progress()
    keys = {name: tuned.key_of(workload.dtype, workload.dim, name) for name in passes}
    cached = tuned.CACHE.read(target).entries
    search = Search(workload, workers, Clock(meter, workload), lambda text: progress.show(f"  {text}"))
    print(label, flush=True)
    try:
        for name, outcome in search.run(seconds, {name: cached.get(key) for name, key in keys.items()}):
            kept = tuned.CACHE.store(target, {keys[name]: _entry(workload, outcome)})
            progress.clear()
            if kept:
                print(f"  The cache could not be used as it was. A copy is in {kept}")
            print(f"  {name:<8} {_spoken(name, outcome, search.shipped[name])}", flush=True)
    finally:
        progress.clear()
    counts = "".join(f", {count} {status}" for status, count in search.counts.most_common())
    print(f"  {search.counts.total()} candidates{counts}", flush=True)
    notable = [(trial, verdict) for trial, verdict in search.rejected if verbose or verdict.status == "wrong"]
    for trial, verdict in (*notable, *search.rejected_leaders):
        print(f"  skipped  {trial.name}, {trial.form}, {_fields(trial.tiles)}: {verdict.reason}", flush=True)


def _entry(workload: Workload, outcome: Outcome) -> dict[str, object] | None:
    if outcome.tiles is None:
        return None
    return {
        "tiles": tuned.fields_of(outcome.tiles),
        "speedup": round(outcome.speedup, 3),
        "length": workload.timed.length,
        "warpwave": warpwave.__version__,
        "date": datetime.date.today().isoformat(),
    }


def _spoken(name: str, outcome: Outcome, shipped: Tiles) -> str:
    if outcome.tiles is None:
        return f"the shipped tiles stay: {shipped}"
    timed = "forward" if name == "forward" else "backward"
    return f"{outcome.tiles}: the {timed} is {outcome.speedup:.2f}x as fast as with {shipped}"


def _fields(tiles: Tiles) -> str:
    return " ".join(f"{field}={value}" for field, value in tuned.fields_of(tiles).items() if value)
