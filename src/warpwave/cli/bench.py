"""Measure warpwave beside PyTorch's kernels on this GPU."""

import argparse
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warpwave.cli import loading

ATTENTION: dict[str, tuple[Any, ...]] = {
    "only": ("dense", "packed", "host", "memory", "compiles"),
    "dims": (64, 128),
    "lengths": (1024, 4096, 16384),
}
TARGET_SECTIONS = ("blas", "dense", "odd-dims", "v-dim", "large", "grouped", "fp16", "edge", "first-call")
SECTIONS = tuple(dict.fromkeys((*ATTENTION["only"], *TARGET_SECTIONS)))
MODS_SECTIONS = ("flex", "documents", "general", "dropout", "alibi", "window", "deterministic", "stages")
DECODE_SECTIONS = ("peers", "copy", "pages", "uneven", "float8", "prefill")
MATMUL = {"only": ("copy", "speed", "memory"), "models": ("8b", "70b"), "peers": ("int4pack", "gemlite", "bf16")}
QUICK_MATMUL = {"only": ("copy", "speed"), "models": ("8b",), "peers": ("int4pack", "bf16")}
GENERATE = {"only": ("memory", "decode", "prompt", "first-token"), "peers": ("int4pack", "transformers")}
FINETUNE_SECTIONS = ("peers", "capped")
DROPINS_SECTIONS = ("host", "jax")
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK")

    def benchmark(name: str, about: str) -> Callable[..., None]:
        subparser = benchmarks.add_parser(name, help=about, description=about)

        def option(flag: str, default: Any, meaning: str, **how: Any) -> None:
            if isinstance(default, tuple):
                how.setdefault("nargs", "+")
            about = meaning if default is None else f"{meaning} ({_words(default)})"
            subparser.add_argument(flag, default=default, help=about, **how)

        option("--output", "bench-results", "the folder for the results", type=Path, metavar="DIR")
        return option

    option = benchmark("attention", "attention alone: speed, host time, memory and compiles")
    about = f"the sections to run, among {', '.join(SECTIONS)}"
    option("--only", ATTENTION["only"], about, choices=SECTIONS, metavar="SECTION")
    option("--dims", ATTENTION["dims"], "head dims", type=_at_least(1), metavar="N")
    option("--lengths", ATTENTION["lengths"], "the dense section's lengths", type=_at_least(64), metavar="N")
    option("--dtype", "bf16", "the type of q, k and v", choices=DTYPES)
    option("--backends", ("hopper", "portable"), "our backends to measure", metavar="NAME")
    about_jobs = "processes that compile ahead (as many as fit); 0 for none"
    option("--jobs", None, about_jobs, type=_at_least(0), metavar="N")
    about = "run the sections, dims and lengths that the targets for an H100 need, unless others are asked for"
    option("--targets", None, about, action="store_true")

    option = benchmark("mods", "masks, score mods, dropout and the like, beside FlexAttention and SDPA")
    about = f"the sections to run ({_words(MODS_SECTIONS)}; the last only on ROCm, unless it is named)"
    option("--only", None, about, nargs="+", choices=MODS_SECTIONS, metavar="SECTION")
    option("--backends", ("hopper", "portable"), "our backends to measure", metavar="NAME")
    option("--jobs", None, about_jobs, type=_at_least(0), metavar="N")

    option = benchmark("decode", "one query against a long cache, beside SDPA and the bandwidth of a copy")
    option("--only", DECODE_SECTIONS, "the sections to run", choices=DECODE_SECTIONS, metavar="SECTION")
    option("--dims", (64, 128, 256), "head dims", type=_at_least(1), metavar="N")

    option = benchmark("matmul", "the projections of Llama 3 at 4 bits, beside other 4-bit kernels and bf16")
    option("--only", MATMUL["only"], "the sections to run", choices=MATMUL["only"], metavar="SECTION")
    option("--rows", (1, 16, 64, 2048), "rows of the input", type=_at_least(1), metavar="N")
    option("--models", MATMUL["models"], "the sizes of Llama 3", choices=MATMUL["models"], metavar="SIZE")
    option("--backends", ("portable",), "our backends to measure beside the default", nargs="*", metavar="NAME")
    option("--peers", MATMUL["peers"], "the peers to measure", nargs="*", choices=MATMUL["peers"], metavar="NAME")
    option("--jobs", None, about_jobs, type=_at_least(0), metavar="N")
    about = "leave out 70b, gemlite, the memory section and compiling ahead, unless they are asked for"
    option("--quick", None, about, action="store_true")

    option = benchmark("generate", "a whole model: tokens a second, memory and the wait for the first token")
    source = benchmarks.choices["generate"].add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", metavar="MODEL", help="a folder or a Hub id")
    source.add_argument("--shape", choices=("8b", "65b"), help="of random 4-bit weights, in place of a model (8b)")
    option("--only", GENERATE["only"], "the sections after the check", choices=GENERATE["only"], metavar="SECTION")
    option("--length", None, "tokens of a prompt (2048; 128 on reference)", type=_at_least(1), metavar="N")
    option("--tokens", None, "tokens of a reply (128; 8 on reference)", type=_at_least(4), metavar="N")
    option("--batch", 16, "sequences in the batch", type=_at_least(1), metavar="N")
    option("--peers", GENERATE["peers"], "the peers to measure", nargs="*", choices=GENERATE["peers"], metavar="NAME")
    loading.add_arguments(benchmarks.choices["generate"])

    option = benchmark("step", "one LoRA training step of a model shaped like Llama-3-8B")
    option("--layers", 32, "decoder layers", type=_at_least(1), metavar="N")
    option("--tokens", 8192, "the length of the sequence", type=_at_least(64), metavar="N")

    option = benchmark("finetune", "LoRA on a patched Llama-3-8B shape: beside its peers, and with memory capped")
    option("--only", FINETUNE_SECTIONS, "the sections to run", choices=FINETUNE_SECTIONS, metavar="SECTION")
    option("--layers", 32, "decoder layers", type=_at_least(1), metavar="N")
    option("--tokens", 8192, "the length on a bf16 base; twice that at 4 bits", type=_at_least(64), metavar="N")

    option = benchmark("ring", "one rank of context-parallel attention, and a model of its scaling to several GPUs")
    option("--lengths", (16384, 65536), "tokens of the whole sequence", type=_at_least(64), metavar="N")
    option("--ranks", (2, 4, 8), "the sizes of the ring", type=_at_least(2), metavar="N")

    option = benchmark("dropins", "the host time that each drop-in adds, and attention in JAX beside cuDNN")
    about = (
        f"the sections to run ({_words(DROPINS_SECTIONS)}; the last only where JAX is installed, unless it is named)"
    )
    option("--only", None, about, nargs="+", choices=DROPINS_SECTIONS, metavar="SECTION")
    option("--lengths", (1024, 4096, 16384), "the lengths in JAX", type=_at_least(64), metavar="N")
    option("--backends", ("hopper", "portable"), "our backends to measure in JAX", metavar="NAME")

    about = "draw the charts of the reports in a folder; needs no GPU"
    charts = benchmarks.add_parser("charts", help=about, description=about)
    about = "the folder with the reports, which gets the pictures (bench-results)"
    charts.add_argument("folder", nargs="?", default="bench-results", type=Path, metavar="DIR", help=about)


def run(args: argparse.Namespace) -> int:
    benchmarks = {
        "attention": _attention,
        "mods": _mods,
        "decode": _decode,
        "matmul": _matmul,
        "generate": _generate,
        "step": _step,
        "finetune": _finetune,
        "ring": _ring,
        "dropins": _dropins,
        "charts": _charts,
    }
    return benchmarks[args.benchmark](args)


def _attention(args: argparse.Namespace) -> int:
    import torch

    from warpwave.bench.attention import sections, targets, warm
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    backends, meter = _backends(args), Meter()
    for name, full in {"only": TARGET_SECTIONS, "dims": targets.FULL.dims, "lengths": targets.FULL.lengths}.items():
        if args.targets and getattr(args, name) is ATTENTION[name]:
            setattr(args, name, full)
    dims, lengths = (tuple(sorted(set(chosen))) for chosen in (args.dims, args.lengths))
    grid = replace(targets.FULL, dims=dims, lengths=lengths, dtype=getattr(torch, DTYPES[args.dtype]))
    bench = sections.AttentionBench(meter, backends, grid, _jobs(args, meter.device))
    args.output.mkdir(parents=True, exist_ok=True)  # An unusable folder should not cost the wait for compiles.
    warm.warm(bench, args.only)
    rows = {name: partial(bench.section, name) for name in args.only}
    command = _command(args, "only", "dims", "lengths", "dtype", "backends")
    return record("attention", command, rows, meter.device, args.output)


def _mods(args: argparse.Namespace) -> int:
    import torch

    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    backends, meter = _backends(args), Meter()  # Before Dynamo takes seconds to import.
    from warpwave.bench.mods import cases, sections, warm

    args.output.mkdir(parents=True, exist_ok=True)  # An unusable folder should not cost the wait for compiles.
    with_stages = torch.version.hip is not None and "portable" in backends
    args.only = args.only or [name for name in MODS_SECTIONS if name != "stages" or with_stages]
    chosen = {name: cases.SECTIONS[name] for name in args.only}
    warm.warm(warm.tasks_of(chosen, backends, meter.device), _jobs(args, meter.device))
    rows = {name: partial(sections.rows, meter, name, chosen[name], backends) for name in chosen}
    return record("mods", _command(args, "only", "backends"), rows, meter.device, args.output)


def _decode(args: argparse.Namespace) -> int:
    from warpwave.bench.decode.sections import DecodeBench
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    meter = Meter()
    bench = DecodeBench(meter, sorted(set(args.dims)))
    sections = {name: getattr(bench, name) for name in args.only}
    return record("decode", _command(args, "only", "dims"), sections, meter.device, args.output)


def _matmul(args: argparse.Namespace) -> int:
    from warpwave.bench.matmul import cases, sections, warm
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    backends, meter = _backends(args), Meter()
    for name, default in MATMUL.items():
        chosen = getattr(args, name)
        setattr(args, name, list(dict.fromkeys(QUICK_MATMUL[name] if args.quick and chosen is default else chosen)))
    args.output.mkdir(parents=True, exist_ok=True)  # An unusable folder should not cost the wait for compiles.
    shapes = list(cases.shapes_of(args.models))
    bench = sections.MatmulBench(meter, shapes, sorted(set(args.rows)), backends, args.peers)
    if "speed" in args.only:
        warm.warm(bench, 0 if args.quick and args.jobs is None else args.jobs)
    command = _command(args, "only", "rows", "models", "backends", "peers")
    return record("matmul", command, {name: getattr(bench, name) for name in args.only}, meter.device, args.output)


def _generate(args: argparse.Namespace) -> int:
    import torch

    from warpwave.bench.generate import models
    from warpwave.bench.generate.sections import GenerateBench
    from warpwave.bench.generate.subject import Subject, Work
    from warpwave.bench.record import record

    keywords, shape = loading.options(args), (args.shape or "8b") if args.model is None else None
    subject = Subject(shape or args.model, models.settings_of(shape) if shape else None, keywords)
    work = Work.of(subject, args.length, args.tokens, args.batch)
    if work.devices[0].type == "cuda":
        torch.cuda.set_device(work.devices[0])
    args.length, args.tokens = work.length, work.tokens
    source = ["--shape", shape] if shape else [args.model]
    words = [shlex.join([*source, *_loading_flags(keywords)])]
    command = _command(args, "only", "length", "tokens", "batch", "peers", first=words)
    return record(
        "generate", command, GenerateBench(work, args.peers).sections(args.only), work.devices[0], args.output
    )


def _loading_flags(keywords: Mapping[str, Any]) -> Iterator[str]:
    switches = {"fused": "--no-fusions", "graphs": "--no-graphs"}
    for name, value in keywords.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        yield from [switches[name]] if name in switches else [f"--{name.replace('_', '-')}", text]


def _step(args: argparse.Namespace) -> int:
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    meter = Meter()  # Before Transformers takes seconds to import.
    from warpwave.bench.step import step_rows

    sections = {"step": partial(step_rows, meter, args.layers, args.tokens)}
    return record("step", _command(args, "layers", "tokens"), sections, meter.device, args.output)


def _finetune(args: argparse.Namespace) -> int:
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    meter = Meter()  # Before Transformers takes seconds to import.
    from warpwave.bench.finetune.sections import FinetuneBench

    bench = FinetuneBench(meter, args.layers, args.tokens)
    sections = {name: getattr(bench, name) for name in args.only}
    return record("finetune", _command(args, "only", "layers", "tokens"), sections, meter.device, args.output)


def _ring(args: argparse.Namespace) -> int:
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record
    from warpwave.bench.ring import RingBench

    meter = Meter()
    bench = RingBench(meter, sorted(set(args.lengths)), sorted(set(args.ranks)))
    sections = {"measured": bench.measured, "model": bench.model}
    return record("ring", _command(args, "lengths", "ranks"), sections, meter.device, args.output)


def _dropins(args: argparse.Namespace) -> int:
    from warpwave.bench.dropins import host, in_jax
    from warpwave.bench.meter import Meter
    from warpwave.bench.record import record

    backends, meter = _backends(args), Meter()
    args.only = args.only or [name for name in DROPINS_SECTIONS if name != "jax" or find_spec("jax")]
    known = {
        "host": partial(host.rows, meter),
        "jax": partial(in_jax.rows, meter.device, sorted(set(args.lengths)), backends),
    }
    sections = {name: known[name] for name in args.only}
    return record("dropins", _command(args, "only", "lengths", "backends"), sections, meter.device, args.output)


def _charts(args: argparse.Namespace) -> int:
    from warpwave.bench.gallery import draw_folder

    for path in draw_folder(args.folder):
        print(f"Wrote {path}")
    return 0


def _backends(args: argparse.Namespace) -> list[str]:
    """Fastest first."""
    from warpwave.runtime.backends import BACKENDS

    for name in args.backends:
        if name not in BACKENDS:
            raise ValueError(f"--backends got {name!r}; the backends are {', '.join(BACKENDS)}")
    return [name for name in BACKENDS if name in args.backends]


def _jobs(args: argparse.Namespace, device: Any) -> int:
    from warpwave.bench.warm import default_jobs

    return default_jobs(device) if args.jobs is None else args.jobs


def _command(args: argparse.Namespace, *options: str, first: Sequence[str] = ()) -> str:
    """The command that repeats this run, defaults spelled out. The output folder is left out: reports get shared."""
    words = (f"--{option} {_words(getattr(args, option))}".rstrip() for option in options)
    return " ".join([f"warpwave bench {args.benchmark}", *first, *words])


def _words(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer
