"""Find the fastest tiles for the portable backend on this GPU, and keep them for later calls."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from warpwave.cli.bench import DTYPES, _at_least

if TYPE_CHECKING:
    from warpwave.bench.meter import Meter

PASSES = ("forward", "dq", "dkdv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, _at_least(1)
    add("--dims", default=(64, 128), nargs="+", type=positive, metavar="N", help="head dims (64 128)")
    add("--dtypes", default=tuple(DTYPES), nargs="+", choices=DTYPES, help="the types of q, k and v (both)")
    add("--passes", default=PASSES, nargs="+", choices=PASSES, help="the kernels to tune (all)")
    add("--length", default=4096, type=_at_least(256), metavar="N", help="the length of the timed sequences (4096)")
    add("--seconds", default=120, type=positive, metavar="N", help="the most to explore each dim and dtype for (120)")
    add("--jobs", type=positive, metavar="N", help="processes that compile and check (as many as fit)")
    add("--verbose", action="store_true", help="say why each candidate was skipped")


def run(args: argparse.Namespace) -> int:
    import torch

    from warpwave.bench.tune import session
    from warpwave.bench.tune.trials import Workload, judge_in_worker
    from warpwave.bench.tune.workers import Workers
    from warpwave.runtime import tuning
    from warpwave.runtime.target import target_of

    meter = _meter()
    target = target_of(meter.device)
    shape = session.timed_shape(args.length, target)
    dtypes, passes = dict.fromkeys(args.dtypes), [name for name in PASSES if name in args.passes]
    workloads = [Workload(meter.device, DTYPES[x], dim, shape) for dim in dict.fromkeys(args.dims) for x in dtypes]
    for workload in workloads:  # What cannot be run or saved should fail now, and not minutes in.
        workload.shipped()
    with tuning.locked() as path:
        jobs = args.jobs or session.default_jobs(meter.device)
    print(f"Tuning {tuning.gpu_key(target)} under Triton {tuning.triton_key()}, in {jobs} processes", flush=True)
    try:
        with contextlib.closing(Workers(judge_in_worker, jobs)) as workers:
            for workload in workloads:
                session.tune(workload, passes, args.seconds, workers, meter, verbose=args.verbose)
    except KeyboardInterrupt:
        print(f"Stopped. Any result shown above is saved in {path}", file=sys.stderr)
        raise
    except torch.OutOfMemoryError as error:
        raise MemoryError("the GPU ran out of memory; stop its other work, or lower --jobs or --length") from error
    print(f"Saved in {path}")
    return 0


def _meter() -> "Meter":
    import torch

    from warpwave.bench.meter import Meter
    from warpwave.runtime import versions

    if not torch.cuda.is_available():
        raise NotImplementedError(f"tuning needs a GPU, and torch {torch.__version__} sees none; try `warpwave doctor`")
    if versions.interpreting():
        raise ValueError("TRITON_INTERPRET is set, so no kernel would run on the GPU; unset it")
    return Meter()
