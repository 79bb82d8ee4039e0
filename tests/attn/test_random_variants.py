"""Seeded combinations of every option with every layout.

A seed fixes what is compiled. Lengths, heads and values cost no compile, so they are drawn several times for each.
"""

import random
from types import SimpleNamespace

import pytest
import torch

import warpwave as ww
from tests.attn import variants
from tests.attn.oracle import Blocks, assert_right, poison, random_qkv
from tests.attn.variants import thinned

SEEDS = 18
CHOICES = {
    "layout": ["bshd", "bhsd", "sbhd", "thd", "thd"],
    "sequences": [None, None, "totals", "lengths", "gaps", "gaps"],
    "cross": [False, True, True],
    "align": ["bottom_right", "top_left"],
    "band": [None, "causal", "window"],
    "dtype": [torch.float16, torch.bfloat16],
    "dims": [(64, 64), (64, 64), (128, 128), (128, 128), (32, 64), (80, 40)],
    "rotary": [None, None, None, None, "halves", "interleaved"],
    "softcap": [False, False, True],
    "alibi": [None, None, None, None, "heads", "batch"],
    "bias": [None, None, None, None, "full", "broadcast", "broadcast", "constant"],
    "score_mod": [None, None, "wavy", "gated"],
    "mask": [None, "tensor", "function", "blocks", "blocks", "spans"],
    "sinks": [False, False, True],
    "dropout": [False, False, True],
    "through_lse": [False, True],
    "deterministic": [False, False, True],
}


def draw_kind(seed):
    """Each run of `SEEDS` seeds deals out every choice in turn, shuffled, so that none is left out by luck."""
    kind = SimpleNamespace()
    for name, choices in CHOICES.items():
        dealt = (choices * SEEDS)[:SEEDS]
        random.Random(f"{name} {seed // SEEDS}").shuffle(dealt)
        setattr(kind, name, dealt[seed % SEEDS])
    if kind.layout == "thd":
        kind.sequences = kind.sequences or "totals"
    kind.deterministic &= kind.bias != "broadcast" and kind.score_mod != "gated"
    return kind


def draw_lengths(rng, count, longest):
    """One is long, so that there is a gradient to compare."""
    edges = [n for edge in (64, 128, 256, 512) for n in (edge - 1, edge, edge + 1) if n <= longest]
    others = (rng.choice([0, 1, rng.choice(edges), rng.randint(2, longest)]) for _ in range(count - 1))
    return [rng.choice([rng.choice(edges), rng.randint(40, longest)]), *others]


def placed(rng, ints, kind, lengths):
    """The `Sequences`, the rows they need, and the extent of a bias or mask."""
    if kind.sequences is None:
        return None, max(lengths), max(lengths)
    packed = kind.layout == "thd"
    gaps = [rng.choice([0, rng.randint(1, 70)]) * (kind.sequences == "gaps") for _ in lengths]
    starts = [sum(lengths[:i]) + sum(gaps[: i + 1]) for i in range(len(lengths))] if packed else gaps
    rows = max(map(sum, zip(starts, lengths, strict=True))) + rng.randint(0, 9)
    if kind.sequences == "totals":
        seqs = ww.Sequences(ints([sum(lengths[:i]) for i in range(len(lengths) + 1)]))
    else:
        seqs = ww.Sequences(lengths=ints(lengths), starts=ints(starts) if kind.sequences == "gaps" else None)
    return seqs, rows, max(lengths) if packed else rows


def draw_mask(rng, device, kind, shape):
    count, heads, q_len, kv_len = shape
    if kind.mask == "tensor":
        return (torch.rand(rng.choice([1, count]), rng.choice([1, heads]), q_len, kv_len) < 0.7).to(device)
    if kind.mask == "spans":
        first = torch.randint(-kv_len, kv_len // 2, (count, q_len), dtype=torch.int32).sort().values.to(device)
        return ww.KeySpans(first, first + kv_len, (torch.rand(count, kv_len) < 0.9).to(device))
    block = rng.choice([3, 24, 64, 128] if min(q_len, kv_len) > 128 else [3, 24])
    table = torch.rand(count, heads, q_len // block + 1, kv_len // block + 1) < 0.6
    function = variants.looked_up(table.to(device), block)
    return function if kind.mask == "function" else Blocks(function, *shape)


def draw_bias(rng, device, kind, shape):
    if kind.bias == "broadcast":
        pattern = random.Random(str(kind)).choice(["1HQK", "B1QK", "11QK", "B11K", "1H1K"])
        shape = [1 if axis == "1" else size for axis, size in zip(pattern, shape, strict=True)]
    bias = torch.randn(shape).to(device, kind.dtype if kind.softcap else torch.float32)
    hidden = (torch.rand(shape) < rng.choice([0, 0.2])).to(device)
    return bias.masked_fill(hidden, torch.finfo(bias.dtype).min).requires_grad_(kind.bias != "constant")


def draw_call(rng, device, ints, kind):
    longest = 700 if device == "cuda" else 132
    count = rng.randint(1, 3 if device == "cuda" else 2)
    heads = rng.choice([(4, 4), (4, 2), (6, 1), (6, 2)] if device == "cuda" else [(2, 1), (2, 2)])
    q_lengths = draw_lengths(rng, count, longest)
    kv_lengths = draw_lengths(rng, count, longest) if kind.cross else q_lengths
    if kind.dropout and kind.cross:  # Many queries on a lone key miss the bound: see test_dropout.py.
        kv_lengths = [2 if length == 1 else length for length in kv_lengths]
    order = rng.sample(range(count), count)
    queries = placed(rng, ints, kind, [q_lengths[i] for i in order])
    keys = placed(rng, ints, kind, [kv_lengths[i] for i in order]) if kind.cross else queries
    shape = (count, heads[0], queries[2], keys[2])

    options = {name: getattr(kind, name) for name in ("layout", "align", "through_lse", "deterministic")}
    options |= {"seqs": queries[0], "causal": kind.band == "causal", "scale": rng.choice([None, 0.2])}
    if kind.cross:
        options["kv_seqs"] = keys[0]
    if kind.band == "window":
        options["window"] = (rng.randint(8, longest), rng.randint(0, 70))
    if kind.rotary:
        dim = kind.dims[0] if kind.cross else 16
        options["rotary"] = variants.rotary_tables(device, max(shape[2:]), dim, kind.rotary == "interleaved")
    if kind.softcap:
        options["softcap"] = rng.choice([1.0, 2.5, 30])
    if kind.alibi:
        options["alibi"] = (torch.rand(shape[kind.alibi == "heads" : 2]) * 0.05).to(device)
    if kind.bias:
        options["bias"] = draw_bias(rng, device, kind, shape)
    if kind.score_mod:
        wavy = kind.score_mod == "wavy"
        options["score_mod"] = (
            variants.wavy(rng.uniform(0.1, 0.9)) if wavy else variants.learned_gated(device, heads[0])
        )
    if kind.mask:
        options["mask"] = draw_mask(rng, device, kind, shape)
    if kind.sinks:
        options["sinks"] = (torch.randn(heads[0]) + 2).to(device).requires_grad_()
    if kind.dropout:
        options["dropout"] = rng.uniform(0.05, 0.6)

    sizes = {"batch": count, "q_len": queries[1], "kv_len": keys[1], "heads": heads, "dims": kind.dims}
    inputs = random_qkv(device, dtype=kind.dtype, layout=kind.layout, **sizes)
    return poison(*inputs, queries[0], keys[0], kind.layout), options


def assert_kind_right(backend, device, ints, kind, seed):
    print(kind)
    for draw in range(3 if device == "cuda" else 1):
        torch.manual_seed(1000 * seed + draw)
        inputs, options = draw_call(random.Random(1000 * seed + draw), device, ints, kind)
        assert_right(*inputs, backend=backend, **options)


@thinned("seed", range(2 * SEEDS), gpu=range(SEEDS), interpreter=range(4))
def test_a_random_combination_matches_float64(backend, device, ints, seed):
    assert_kind_right(backend, device, ints, draw_kind(seed), seed)


@thinned("seed", range(2 * SEEDS, 2 * SEEDS + 9), gpu=[2 * SEEDS], interpreter=[])
def test_a_random_combination_in_float32(backend, device, ints, seed):
    if backend == "hopper":
        pytest.skip("hopper takes no float32")
    kind = draw_kind(seed)
    kind.dtype = torch.float32
    assert_kind_right(backend, device, ints, kind, seed)


# Each mix of widths in which hopper's shared memory is laid out differently, and each way to cut a product short.
WIDTHS = [(256, 256), (192, 192), (192, 128), (160, 160), (96, 96), (200, 136), (64, 256), (256, 40), (136, 232)]
WIDTHS += [(72, 104), (128, 176), (184, 8), (224, 128), (48, 16), (8, 192), (104, 240), (152, 88), (112, 112)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_a_random_combination_at_other_widths(backend, device, ints, seed):
    kind = draw_kind(seed)
    kind.dims = WIDTHS[seed % len(WIDTHS)]
    assert_kind_right(backend, device, ints, kind, seed)
