"""Compile attention or a quantised layer for any GPU, with no GPU, and print what its kernels cost.

The kernels are those of a call with grouped heads, forward and backward; with --queries those of a call of
`cached_attention`; and with --matmul those of a `QuantLinear`. Exits with 1 if one breaks a budget.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from warpwave.bench.compiled.calls import LAYER_OPTIONS, OPTIONS, Call, Layer
from warpwave.quant.problem import BITS

if TYPE_CHECKING:
    from warpwave.runtime.target import Target

_DTYPES = ("bfloat16", "float16", "float32")
_MOST = {"queries": 4096, "rows": 4096, "inputs": 2**17, "group_size": 2**17}
_OF_ATTENTION, _OF_A_LAYER = ("dim", "queries"), ("bits", "group_size", "inputs", "rows")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", nargs="+", required=True, help="such as gfx1100 or sm90; 'amd' and 'nvidia' each name several")
    add("--dim", nargs="+", type=int, help="head dims (default: 64 128)")
    add("--dtype", nargs="+", choices=_DTYPES, default=["bfloat16"], help="(default: bfloat16)")
    add(
        "--with",
        dest="options",
        nargs="*",
        choices=list(dict.fromkeys(OPTIONS + LAYER_OPTIONS)),
        metavar="OPTION",
        help=f"the call's options, of: {', '.join(OPTIONS)} (default: causal)",
    )
    add("--queries", type=int, metavar="N", help="decode N queries on a cache, which may be --with paged append float8")
    add("--large", action="store_true", help="for tensors of 2 GiB or more, which AMD addresses in another way")
    add("--backend", choices=("hopper", "portable"), help="(default: the one that a call would take)")
    add("--asm", type=Path, metavar="DIR", help="also write each kernel's assembly there")
    add = parser.add_argument_group("quantised layers").add_argument
    add("--matmul", action="store_true", help=f"compile a QuantLinear, which may be --with {' '.join(LAYER_OPTIONS)}")
    add("--bits", nargs="+", type=int, choices=BITS, help="(default: 4)")
    add("--group-size", nargs="+", type=int, metavar="N", help="-1 is one group for each output (default: 128)")
    add("--inputs", nargs="+", type=int, metavar="N", help="(default: 4096)")
    add("--rows", nargs="+", type=int, metavar="N", help="(default: one count for each kernel, and the gradient)")


def run(args: argparse.Namespace) -> int:
    _check(args)
    if "triton" not in sys.modules:  # These choose where calls run, and nothing runs here.
        for name in ("TRITON_INTERPRET", "WARPWAVE_BACKEND"):
            os.environ.pop(name, None)
    from warpwave.attn.tuning import AMD_TARGETS, NVIDIA_TARGETS
    from warpwave.bench.compiled.passes import served

    groups = {"amd": AMD_TARGETS, "nvidia": NVIDIA_TARGETS}
    named = (x for given in args.target for x in groups.get(given, [given]))
    targets = [served(arch) for arch in dict.fromkeys(named)]
    faults = [text for target in targets for text in (_layers if args.matmul else _attention)(target, args)]
    print("\n".join(f"over budget: {text}" for text in faults) or "Every budget is kept.")
    return int(bool(faults))


def _check(args: argparse.Namespace) -> None:
    flags, options = (_OF_ATTENTION, LAYER_OPTIONS) if args.matmul else (_OF_A_LAYER, OPTIONS)
    misplaced = [_flag(name) for name in flags if getattr(args, name) is not None]
    misplaced += [f"--with {name}" for name in args.options or () if name not in options]
    if misplaced:
        raise ValueError(f"{misplaced[0]} {'is for attention, not' if args.matmul else 'needs'} --matmul")
    if args.dim and min(args.dim) < 1:
        raise ValueError(f"--dim is {min(args.dim)}; a head dim is at least 1")
    for name, most in _MOST.items():
        given, whole = getattr(args, name), name == "group_size"
        for value in [given] if isinstance(given, int) else given or ():
            if not (1 <= value <= most or (whole and value == -1)):
                raise ValueError(f"{_flag(name)} is {value}; it must be {'-1 or ' if whole else ''}from 1 to {most}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _attention(target: "Target", args: argparse.Namespace) -> Iterator[str]:
    """Prints each call's table, and yields the faults."""
    from warpwave.bench.compiled import budgets, printing
    from warpwave.bench.compiled.passes import compile_call
    from warpwave.runtime.files import write_atomically

    options = ("causal",) if args.options is None else tuple(name for name in OPTIONS if name in args.options)
    shared = (options, args.large, args.backend, args.queries or 0)
    by_call = {}
    for call in [Call(dim, dtype, *shared) for dtype, dim in product(args.dtype, args.dim or (64, 128))]:
        passes = by_call[call] = compile_call(target.arch, call)
        print(printing.render(target, call, passes), end="\n\n", flush=True)
        yield from (f"{target.arch}, {call}: {text}" for text in budgets.broken(target, call, passes))
        for name, report in printing.launches(passes) if args.asm else ():
            write_atomically(args.asm / f"{target.arch}-{call.dtype}-{call.dim}-{name}.s", report.assembly)
    yield from (f"{target.arch}: {text}" for text in budgets.cliffs(target, by_call))


def _layers(target: "Target", args: argparse.Namespace) -> Iterator[str]:
    """Prints each layer's table, and yields the faults."""
    from warpwave.bench.compiled import budgets, printing
    from warpwave.bench.compiled.products import compile_layer
    from warpwave.runtime.files import write_atomically

    shared = (tuple(name for name in LAYER_OPTIONS if name in (args.options or ())), args.large, args.backend)
    axes = (args.bits or [Layer.bits], args.group_size or [Layer.group_size], args.inputs or [Layer.inputs])
    for dtype, bits, size, inputs in product(args.dtype, *axes):
        layer = Layer(dtype, bits, size, inputs, *shared)
        kernels = compile_layer(target.arch, layer, args.rows or ())
        print(printing.render_layer(target, layer, kernels), end="\n\n", flush=True)
        yield from (f"{target.arch}, {layer}: {text}" for text in budgets.broken_by_layer(target, layer, kernels))
        for each in kernels if args.asm else ():
            name = f"{target.arch}-{dtype}-{bits}bits-{'whole' if size == -1 else size}-{inputs}-{each.label}.s"
            write_atomically(args.asm / name, each.report.assembly)
