"""Compile attention for any GPU, with no GPU, and print what its kernels cost.

The kernels are those of a call with grouped heads, forward and backward, or with --queries those of a call of
`cached_attention`. Exits with 1 if one breaks a budget.
"""

import argparse
import os
import sys
from itertools import product
from pathlib import Path

from warpwave.bench.compiled.calls import OPTIONS, Call

_DTYPES = ("bfloat16", "float16", "float32")
_MOST_QUERIES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", nargs="+", required=True, help="such as gfx1100 or sm90; 'amd' is one of each AMD family")
    add("--dim", nargs="+", type=int, default=[64, 128], help="head dims (default: 64 128)")
    add("--dtype", nargs="+", choices=_DTYPES, default=["bfloat16"], help="(default: bfloat16)")
    add(
        "--with",
        dest="options",
        nargs="*",
        choices=OPTIONS,
        default=["causal"],
        metavar="OPTION",
        help=f"the call's options, of: {', '.join(OPTIONS)} (default: causal)",
    )
    add("--queries", type=int, metavar="N", help="decode N queries on a cache, which may be --with paged append float8")
    add("--large", action="store_true", help="for tensors of 2 GiB or more, which AMD addresses in another way")
    add("--backend", choices=("hopper", "portable"), help="(default: the one that a call would take)")
    add("--asm", type=Path, metavar="DIR", help="also write each kernel's assembly there")


def run(args: argparse.Namespace) -> int:
    if min(args.dim) < 1:
        raise ValueError(f"--dim is {min(args.dim)}; a head dim is at least 1")
    if args.queries is not None and not 1 <= args.queries <= _MOST_QUERIES:
        raise ValueError(f"--queries is {args.queries}; it must be from 1 to {_MOST_QUERIES}")
    if "triton" not in sys.modules:  # These choose where calls run, and nothing runs here.
        for name in ("TRITON_INTERPRET", "WARPWAVE_BACKEND"):
            os.environ.pop(name, None)
    from warpwave.attn.tuning import AMD_TARGETS
    from warpwave.bench.compiled import budgets, printing
    from warpwave.bench.compiled.passes import compile_call, served
    from warpwave.runtime.files import write_atomically

    named = (x for given in args.target for x in (AMD_TARGETS if given == "amd" else [given]))
    targets = [served(arch) for arch in dict.fromkeys(named)]
    options = tuple(name for name in OPTIONS if name in args.options)
    shared = (options, args.large, args.backend, args.queries or 0)
    calls = [Call(dim, dtype, *shared) for dtype, dim in product(args.dtype, args.dim)]
    faults = []
    for target in targets:
        by_call = {}
        for call in calls:
            passes = by_call[call] = compile_call(target.arch, call)
            print(printing.render(target, call, passes), end="\n\n", flush=True)
            faults += [f"{target.arch}, {call}: {text}" for text in budgets.broken(target, call, passes)]
            for name, report in printing.launches(passes) if args.asm else ():
                write_atomically(args.asm / f"{target.arch}-{call.dtype}-{call.dim}-{name}.s", report.assembly)
        faults += [f"{target.arch}: {text}" for text in budgets.cliffs(target, by_call)]
    print("\n".join(f"over budget: {text}" for text in faults) or "Every budget is kept.")
    return int(bool(faults))
