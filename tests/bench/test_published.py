"""The figures in the README and on the benchmarks' page are those that the committed reports give."""

import math
import re
from functools import cache
from importlib import import_module
from itertools import product
from statistics import geometric_mean

import pytest

from tests.manual import ROOT
from warpwave.bench.results import read_report

OURS, PASSES = "warpwave", ("forward", "backward")
BACKENDS, BOTH = ("hopper", "portable"), "forward+backward"
DIMS, COSTS = (64, 128, 256), "attention-costs"


@cache
def report(name):
    return read_report(ROOT / f"docs/results/{name}.json")


def rows(name, section, measure=None, label="", **facts):
    found = [row for row in report(name).rows if row.section == section and measure in (None, row.measure)]
    found = [row for row in found if re.search(label, row.label) and facts.items() <= row.case.items()]
    assert found, (name, section, measure, label, facts)
    return found


def value(runner, *where, **facts):
    (row,) = rows(*where, **facts)
    return row.results[runner].value


def ratios(ours, peers, *where, **facts):
    """Worked out here, so that a fault in the report's own means would show."""
    found = []
    for row in rows(*where, **facts):
        mine, theirs = row.results[ours].value, [row.results[peer].value for peer in peers.split("|")]
        found.append(mine / max(theirs) if row.unit.endswith("/s") else min(theirs) / mine)
    return found


def mean(*what, **facts):
    return geometric_mean(ratios(*what, **facts))


def cell(*what, **facts):
    """The mean and the worst, with fewer decimals as they grow."""
    every = ratios(*what, **facts)
    digits = 2 if min(every) < 5 else 1 if min(every) < 20 else 0
    return f"{geometric_mean(every):.{digits}f} ({min(every):.{digits}f})"


def line(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def attention():
    for backend, dim in product(BACKENDS, DIMS):
        cells = [cell(backend, peer, "attention", "dense", x, dim=dim) for peer in ("cudnn", "flash") for x in PASSES]
        yield line(f"`{backend}`, {dim}", *cells)
    blas = max(row.results["torch.mm"].value for row in rows("attention", "blas"))
    peaks = (max(row.results["hopper"].value for row in rows("attention", "dense", x, dim=128)) for x in PASSES)
    yield "peaks at {:.0f} TFLOP/s forward and {:.0f} backward, where cuBLAS reaches {:.0f}".format(*peaks, blas)
    for dims in ("40", "72", "80", "96", "160", "192", "192/128"):
        section = "v-dim" if "/" in dims else "odd-dims"
        yield line(dims, *(cell("hopper", "power of 2", "attention", section, x, f"dim {dims},") for x in PASSES))
    for words, section in (("8 kv heads", "grouped"), ("fp16", "fp16"), ("4,097, 16,385 and 32,769", "edge")):
        yield f"{words} {line(*(cell('hopper', 'plain', 'attention', section, x) for x in PASSES))}"
    for dim in (96, 192):
        yield "{:.2f} and {:.2f}".format(
            *(mean("hopper", "cudnn", "attention", "odd-dims", x, dim=dim) for x in PASSES)
        )
    yield "{} on `hopper` and {} on `portable`".format(*(cell(x, "flash", COSTS, "packed") for x in BACKENDS))
    yield f"empty kernel cache {line(*(first_calls(x) for x in BACKENDS))}"
    for words, measure, digits in (("no gradients", "forward, no grad", 1), ("recorded", "forward", 1), ("", BOTH, 0)):
        hopper, portable, sdpa = (f"{value(x, COSTS, 'host', measure):.{digits}f} us" for x in (*BACKENDS, "sdpa"))
        yield f"{words} {line(hopper, portable, f'SDPA {sdpa}')}"
    hopper, portable, flash = (value(x, COSTS, "memory", length=65536) for x in (*BACKENDS, "flash"))
    yield line(f"{hopper:,.0f} MiB", f"{portable:,.0f} MiB", f"FA2 {flash:,.0f} MiB")
    sweeps = rows(COSTS, "compiles", "second sweep")
    yield f"batch sizes {line(*(max(row.results[x].value for row in sweeps) for x in BACKENDS))}"


def first_calls(backend):
    seconds = [row.results[backend].value for row in rows("attention", "first-call")]
    return f"{min(seconds):.0f} to {max(seconds):.0f} s"


def variants():
    for words, peer, section, label in (
        ("The 16 shapes of `flex` | Flex", "flex", "flex", ""),
        ("Documents, 32k tokens | Flex", "flex", "documents", ""),
        ("Causal through a captured tensor | Flex", "flex", "general", "captured"),
        ("Prefix-LM | Flex", "flex", "general", "prefix"),
        ("Softcap as a mod | Flex", "flex", "general", "softcap"),
        ("A full bias tensor | Flex", "flex", "general", "bias"),
        ("`dropout=0.1` | The fastest", "fastest", "dropout", ""),
        ("`alibi=` | The fastest", "fastest", "alibi", ""),
        ("`window=` | The fastest", "fastest", "window", ""),
    ):
        yield line(words, *(cell(backend, peer, "mods", section, x, label) for backend in BACKENDS for x in PASSES))
    yield "Our usual | | {} | | {} |".format(*(cell(x, "usual", "mods", "deterministic") for x in BACKENDS))
    yield f"documents {cell('hopper', 'flex', 'mods', 'documents', BOTH)}"
    for words in ("dropout", "ALiBi", "window"):
        yield f"{words} {cell('hopper', 'fastest', 'mods', words.lower(), BOTH)}"


def decoding():
    peers = {"peers": "fastest", "copy": "fastest", "pages": "contiguous", "float8": "bf16"}
    for dim in (64, 128, 256):
        *first, float8 = (cell(OURS, peer, "decode", section, dim=dim) for section, peer in peers.items())
        uneven = mean(OURS, "even", "decode", "uneven", dim=dim)
        prefill = mean(OURS, "attention", "decode", "prefill", "pages of 16", dim=dim)
        yield line(dim, *first, f"{uneven:.2f}", float8, f"{prefill:.2f}")
    longest = [
        row.results[x].value / 1e3 for row in rows("decode", "peers", label="64 x 8k") for x in (OURS, "fastest")
    ]
    yield f"read at {min(longest):.1f} to {max(longest):.1f} TB/s"


def products():
    for count in (1, 16, 64, 2048):
        peers = ("int4pack", "gemlite", "bf16")
        pairs = [*((OURS, x) for x in peers), ("act-order", OURS), *(("portable", x) for x in peers)]
        yield line(count, *(cell(*pair, "matmul", "speed", rows=count) for pair in pairs))
    copy = value("fastest", "matmul", "copy")
    shares = sorted((x.case["bytes"], x.results[OURS].value) for x in rows("matmul", "speed", "1 row"))
    shares = [(size, size / us / 1e3 / copy) for size, us in shares]
    yield f"over 50 MB are read at {geometric_mean(share for size, share in shares if size > 50e6):.0%} of a copy's"
    yield f"of {shares[0][0] / 1e6:.0f} MB, at {shares[0][1]:.0%}"


def generation():
    def speed(case):
        return f"{value(OURS, 'generate', 'decode', case):,.0f} | {mean(OURS, 'limit', 'generate', 'decode', case):.0%}"

    def of(section, measure):
        return value(OURS, "generate", section, measure)

    yield f"within {math.ceil(10 * max(row.results[OURS].value for row in rows('generate', 'check'))) / 10}%"
    yield f"greedy | {speed('1 x greedy')} | {mean(OURS, 'int4pack', 'generate', 'decode', 'greedy, in turns'):.2f} x"
    yield from (f"{sampler} | {speed(f'1 x {sampler}')}" for sampler in ("top-k", "top-p"))
    yield f"16 sequences | {speed('16 x greedy')} | {of('decode', '16 x greedy') / of('decode', '1 x greedy'):.1f} x"
    yield f"prompt | {of('prompt', 'speed'):,.0f} | | {mean(OURS, 'transformers', 'generate', 'prompt'):.2f} x"
    yield f"{of('memory', 'peak scratch'):.2f} GiB beyond its {of('memory', 'weights'):.2f} GiB"
    yield f"peaks at {of('memory', 'stage 1, peak'):.1f} and {of('memory', 'stage 2, peak'):.1f} GiB"
    yield f"{of('first-token', 'warm, token 1'):.1f} s after loading, or {of('first-token', 'cold, token 1'):.1f} s"
    yield f"third comes at {of('first-token', 'cold, token 3'):.1f} s"


def fine_tuning():
    for words, name, form in (("`patch`", OURS, ""), ("0.8.7", "liger", "+autocast"), ("SDPA", "sdpa", "+autocast")):
        speed, size = value(name, "finetune", "peers", "speed, in turns"), above_weights(name + form)
        yield f"{words} | {speed:,.0f} | {size:.2f} |"
    for cap in ("15 GiB", "19 GiB"):
        size, speed, less, slower = (
            value(OURS, "finetune", "capped", measure, f"{cap}{more}$")
            for more in ("", ", offload")
            for measure in ("peak reserved", "speed")
        )
        yield line(cap, f"{size:.1f}", f"{speed:,.0f}", f"{less:.1f} GiB, {slower:,.0f}")
    busy = (mean(OURS, x, "finetune-busy", "peers", "speed, in turns") for x in ("sdpa", "liger"))
    yield "{:.2f} x SDPA and {:.2f} x Liger".format(*busy)
    ours, sdpa = (value(x, "step", "step", "speed") for x in ("hopper", "sdpa"))
    (peak,) = {f"{value(x, 'step', 'step', 'peak memory'):.1f}" for x in ("hopper", "sdpa")}
    yield f"{ours:,.0f} tokens a second on `hopper` and {sdpa:,.0f} on SDPA, both peaking at {peak} GiB"


def above_weights(name):
    return value(name, "finetune", "peers", "above weights")


def drop_ins():
    def most(measure, label):
        return max(row.results["drop-in"].value for row in rows("dropins", "host", measure, label))

    forms = ("^flash.*func", "kvcache", "^(sdpa|varlen)", "switch", "flex", "TE")
    yield line(*(f"{most('time added', label):.1f}" for label in forms))
    yield f"{'Some' if most('memory added', '') else 'None'} added any memory"
    hopper, portable = (cell(x, "cudnn", "dropins", "jax").strip(")").split(" (") for x in BACKENDS)
    yield "{} x cuDNN on `hopper` ({} at worst), and at {} x on `portable` ({})".format(*hopper, *portable)


def missed_targets():
    """Every verdict short of "met" needs a row."""
    for name in ("attention", "decode", "matmul", "generate", "finetune"):
        verdicts = import_module(f"warpwave.bench.{name}.targets").verdicts(report(name).rows)
        yield from (line(target, measured) for *_, verdict, target, measured, _ in verdicts if verdict != "met")


def results_page():
    for part in (missed_targets, attention, variants, decoding, products, generation, fine_tuning, drop_ins):
        yield from part()


def readme():
    for dim in DIMS:
        dense = (f"{mean('hopper', 'cudnn', 'attention', 'dense', x, dim=dim):.2f} x cuDNN" for x in PASSES)
        yield line(dim, *dense)
    yield f"run at {mean('hopper', 'flash', COSTS, 'packed'):.2f} x FlashAttention-2"
    flex = (mean("hopper", "flex", "mods", "flex", x) for x in PASSES)
    yield "{:.2f} x compiled FlexAttention forward and {:.2f} x backward".format(*flex)
    yield f"gives {mean('hopper', 'flex', 'mods', 'documents', BOTH):.2f} x forward plus backward"
    yield f"Dropout gives {mean('hopper', 'fastest', 'mods', 'dropout', BOTH):.2f} x"
    yield f"runs at {mean('hopper', 'cudnn', 'dropins', 'jax'):.2f} x cuDNN"
    yield f"large caches at {min(ratios(OURS, 'fastest', 'decode', 'copy')):.0%} of a copy's"
    decodes = (mean(OURS, "fastest", "decode", "peers", dim=dim) for dim in (64, 128, 256))
    yield "runs at {:.2f}, {:.2f} and {:.2f} x the faster".format(*decodes)
    one, sixteen = (mean(OURS, "int4pack|gemlite", "matmul", "speed", rows=count) for count in (1, 16))
    yield f"{one:.2f} x the faster of PyTorch's int4 kernel and GemLite with one row, {sixteen:.1f} x with 16"
    level = abs(mean(OURS, "bf16", "matmul", "speed", rows=2048) - 1) < 0.02
    yield f"and {'level' if level else 'not level'} with bf16 cuBLAS at 2,048"
    yield f"generates {value(OURS, 'generate', 'decode', '1 x greedy'):.0f} tokens"
    yield f"{mean(OURS, 'int4pack', 'generate', 'decode', 'greedy, in turns'):.2f} x the same model"
    yield f"{value(OURS, 'generate', 'decode', '16 x greedy'):,.0f} with 16 sequences"
    steps = (mean(OURS, x, "finetune", "peers", "speed, in turns") for x in ("sdpa", "liger"))
    yield "{:.2f} x Transformers with SDPA and {:.2f} x Liger".format(*steps)
    sizes = map(above_weights, (OURS, "sdpa+autocast", "liger+autocast"))
    yield "{:.1f} GiB above the weights where they need {:.1f} and {:.1f}".format(*sizes)
    yield f"fit in {value(OURS, 'finetune', 'capped', 'peak reserved', '15 GiB$'):.1f} GiB"
    yield f"16 x 4k tokens by up to {1 - min(ratios(OURS, 'fastest', 'decode', 'peers', label='16 x 4k')):.0%}"
    yield f"bias tensor, at {mean('hopper', 'flex', 'mods', 'general', 'forward', 'bias'):.2f} x"
    yield f"512 tokens by up to {1 - min(ratios('hopper', 'cudnn', 'attention', 'dense', 'forward')):.0%}"
    odd = ratios("hopper", "power of 2", "attention", "odd-dims", "forward", dim=40)
    yield f"up to {1 / min(odd) - 1:.0%} longer"
    yield f"compiles for {first_calls('hopper')}"
    host = (mean("sdpa", "hopper", COSTS, "host", x) for x in ("forward", BOTH))
    yield "{:.2f} x the host time of PyTorch's SDPA, and with its backward {:.2f} x".format(*host)
    costs = (100 - 100 * mean("act-order", OURS, "matmul", "speed", rows=count) for count in (16, 64))
    yield "{:.0f} to {:.0f}% of its speed".format(*costs)
    yield f"kernel runs at {mean('portable', 'int4pack', 'matmul', 'speed', rows=1):.2f} x"


@pytest.mark.parametrize(
    ("page", "heading", "phrases", "in_no_report"),
    [
        ("README.md", "Speed", readme, []),
        ("docs/benchmarks.md", "Results", results_page, ["prompts of 2,048", "JAX 0.11.2"]),
    ],
)
def test_every_figure_is_what_the_reports_give(page, heading, phrases, in_no_report):
    text = " ".join((ROOT / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0].split())
    text = re.sub(r"torch [\d.]+ \(CUDA .*?\), Triton [\d.]+", "", text)
    wanted = [*phrases(), *in_no_report]
    assert [phrase for phrase in wanted if phrase not in text] == []
    for phrase in wanted:
        text = text.replace(phrase, " ", 1)
    assert re.findall(r".{0,30}\d(?:[.,]\d|%).{0,30}", text) == [], "add these figures to this file"


def test_the_page_names_the_machine_of_every_report():
    page = (ROOT / "docs/benchmarks.md").read_text()
    for path in (ROOT / "docs/results").glob("*.json"):
        machine = report(path.stem).machine
        torch, triton = (machine[name].rpartition(".")[0] for name in ("torch", "triton"))
        cuda = f"CUDA {machine['cuda']}, cuDNN {machine['cudnn'] // 10000}.{machine['cudnn'] // 100 % 100}"
        assert f"One {machine['gpu'].removeprefix('NVIDIA ')}, bf16, torch {torch} ({cuda}), Triton {triton}." in page
