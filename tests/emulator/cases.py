"""The matrix of emulated cases. An op joins it with a function that checks one case, and its cases in `SUITES`."""

import contextlib
import itertools
import math
import os
import random
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison, random_qkv
from tests.emulator import decoding, quantised
from tests.emulator.emulation import emulating
from tests.layers import rowwise
from tests.layers.rotary_oracle import tables
from warpwave.runtime import queues

TARGETS = ("gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950")
FEATURES = ("causal", "packed", "ragged", "grouped", "dropout", "rotary", "alibi", "mod")
HALVES = ("float16", "bfloat16")
ADDRESSING = ("buffer", "global")  # Triton takes the second for tensors of 2 GiB and more.
DECODES = (  # features, and the head dim
    ("260requests", 64),
    ("35requests pages window padding", 128),
    ("pages append 16queries", 128),
    ("odd_pages append mod 8queries", 256),
    ("e4m3fn deterministic", 256),
    ("e4m3fnuz sinks splits", 80),
    ("e5m2 pages", 512),
    ("chunk pages append e5m2fnuz", 64),
)
LAYERS = (  # features, and the size of a group
    ("shuffled bias", 128),
    ("shuffled", 16),
    ("shuffled bias", 32),
    ("shuffled bias", 48),
    ("shuffled odd", 64),
    ("bias", -1),
    ("uneven", 128),
    ("2bits", 16),
    ("3bits shuffled bias", 128),
    ("8bits odd", 32),
)
SEED = 0


class Case(NamedTuple):
    check: Callable  # of the case; raises if the op is wrong
    arch: str
    features: tuple[str, ...]
    dtype: str
    dim: int
    addressing: str = "buffer"

    def __str__(self):
        words = (self.check.__name__, self.arch, "+".join(self.features), self.dtype, self.dim, self.addressing)
        return "-".join(map(str, words))


@contextlib.contextmanager
def on_target(arch, addressing="buffer", **options):
    """`emulating`, with NaN in fresh tensors so that a missing store shows. Skips a target that this Triton lacks."""
    allocator = queues.allocator

    def poisoning(device, shape, dtype, *strides):
        new = allocator(device, shape, dtype, *strides)
        return lambda: new().fill_(math.nan if dtype.is_floating_point else 123456789)

    with (
        mock.patch.dict(os.environ, AMDGCN_USE_BUFFER_OPS=str(int(addressing == "buffer"))),
        mock.patch.object(queues, "allocator", poisoning),
        emulating(arch, **options) as emulator,
    ):
        if reason := emulator.target.without_triton():
            pytest.skip(reason)
        yield emulator


def run(case):
    with on_target(case.arch, case.addressing) as emulator:
        case.check(case)
    assert emulator.kernels, "no kernel ran"
    if case.addressing == "global":
        assert not any("buffer_load" in kernel.asm["ttgir"] for kernel in emulator.kernels)


def _ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def _sequences(features):
    """The shape for `random_qkv`, and the options that go with it.

    The longest sequence has 150 queries and 290 keys: for tiles up to 128, whole blocks and masked ones in every pass.
    """
    if "packed" in features:
        seqs = ww.Sequences(lengths=_ints(150, 0, 1, 20), starts=_ints(30, 0, 185, 3))
        kv_seqs = ww.Sequences(lengths=_ints(290, 5, 33, 9), starts=_ints(2, 300, 310, 345))
        return {"q_len": 190, "kv_len": 360, "layout": "thd"}, {"layout": "thd", "seqs": seqs, "kv_seqs": kv_seqs}
    if "ragged" in features:
        seqs, kv_seqs = ww.Sequences(lengths=_ints(17, 150)), ww.Sequences(lengths=_ints(70, 290))
        return {"batch": 2, "q_len": 155, "kv_len": 290}, {"layout": "bshd", "seqs": seqs, "kv_seqs": kv_seqs}
    return {"q_len": 150, "kv_len": 290}, {}


def _mod(heads):
    gains = torch.rand(heads, 7) + 0.5
    return {
        "score_mod": lambda s, b, h, i, j: 4 * torch.tanh(s / 4) * gains[h, (i + j) % 7],
        "mask": lambda b, h, i, j: (j < 256) | ((i + j) % 3 != 0),
    }


def attention(case):
    """Forward and backward against float64, with NaN in all padding."""
    heads = (4, 2) if "grouped" in case.features else (2, 2) if case.dim <= 128 else (1, 1)
    shape, options = _sequences(case.features)
    qkv = random_qkv("cpu", heads=heads, dims=(case.dim, case.dim), dtype=getattr(torch, case.dtype), **shape)
    if options:
        qkv = poison(*qkv, **options)
    further = {
        "causal": {"causal": True},
        "dropout": {"dropout": 0.2},
        "rotary": {"rotary": ww.Rotary(*tables(290, case.dim // 2, "cpu"))},
        "alibi": {"alibi": 2.0 ** -torch.arange(3, 3 + heads[0])},
        "mod": _mod(heads[0]),
    }
    for name in case.features:
        options |= further.get(name, {})
    assert_right(*qkv, backend="portable", **options)


def shared_memory(case):
    """Wide heads and a bias, whose tiles also lie in the LDS. The emulator refuses a kernel that the card would."""
    qkv = random_qkv("cpu", q_len=256, heads=(1, 1), dims=(case.dim, case.dim), dtype=getattr(torch, case.dtype))
    bias = torch.randn(256, 256)
    assert_right(*qkv, backend="portable", score_mod=lambda s, b, h, i, j: s + bias[i, j])


def _all_features_in_two_calls(arch, draw):
    """Between them the calls also have both dtypes, both head dims and both kinds of addressing."""
    rest = draw.sample([name for name in FEATURES if name not in ("packed", "ragged")], 6)
    features = (("packed", *sorted(rest[:3])), ("ragged", *sorted(rest[3:])))
    axes = (draw.sample(axis, 2) for axis in (HALVES, (64, 128), ADDRESSING))
    return [Case(attention, arch, *row) for row in zip(features, *axes, strict=True)]


def attention_cases(draw):
    sample = [case for arch in TARGETS for case in _all_features_in_two_calls(arch, draw)]
    alone = [  # On each target a feature meets both dtypes, dims and kinds of addressing; the pairings rotate.
        Case(attention, arch, (feature,), dtype, (64, 128)[(t + f + d) % 2], ADDRESSING[(t // 2 + f // 2 + d) % 2])
        for (t, arch), (f, feature), (d, dtype) in itertools.product(*map(enumerate, (TARGETS, FEATURES, HALVES)))
    ]
    sizes = (("float16", 80), ("bfloat16", 256), ("float16", 512), ("float32", 64))
    unusual = [[Case(attention, arch, ("causal",), *size) for arch in TARGETS] for size in sizes]
    return sample + [draw.choice(cases) for cases in unusual], [*alone, *itertools.chain(*unusual)]


def shared_memory_cases(draw):
    sizes = list(itertools.product(("float16", "float32"), (128, 192, 256)))
    cases = [Case(shared_memory, arch, ("bias",), *size) for arch in TARGETS for size in sizes]
    return [draw.choice([case for case in cases if case.dim == dim]) for dim in (128, 192, 256)], cases


def decoding_cases(draw):
    """In the sample each target has a plain call of many requests, and one with pages, an append and float8."""
    sample, rest = [], []
    for t, arch in enumerate(TARGETS):
        dtypes, dims, kinds = (draw.sample(axis, 2) for axis in (HALVES, (64, 128), ADDRESSING))
        plain = (decoding.cache, decoding.one_query)[t % 2]
        busy = ("pages", "append", "3queries", ("e4m3fn", "e4m3fnuz")[t % 2], ("window", "mod", "padding")[t % 3])
        sample.append(Case(plain, arch, ("35requests",), dtypes[0], dims[0], kinds[0]))
        sample.append(Case(decoding.cache, arch, busy, dtypes[1], dims[1], kinds[1]))
        calls = [(decoding.cache, *row) for row in DECODES]
        calls += [(decoding.one_query, "35requests", 128), (decoding.one_query, "packed 35requests", 64)]
        for n, (check, features, dim) in enumerate(calls):
            kind = ADDRESSING[(t // 2 + n // 2) % 2]
            rest.append(Case(check, arch, tuple(features.split()), HALVES[(t + n) % 2], dim, kind))
        rest.append(Case(decoding.cache, arch, ("pages", "append"), "float32", 64))
    return [*sample, draw.choice([case for case in rest if "chunk" in case.features])], rest


def quantised_cases(draw):
    """In the sample each target has a 4-bit layer with act-order, which takes every kernel."""

    def case(t, n, dtype):
        features, size = LAYERS[n]
        return Case(quantised.product, TARGETS[t], tuple(features.split()), dtype, size, ADDRESSING[(t // 2 + n) % 2])

    targets, layers = range(len(TARGETS)), range(len(LAYERS))
    sample = [case(t, t % 4, HALVES[(t + 1) % 2]) for t in targets]
    rest = [case(t, n, dtype) for n in layers for t in targets for dtype in HALVES]
    return sample, rest + [case(t, 0, "float32") for t in targets]


def rowwise_cases(draw):
    axes = list(itertools.product((*HALVES, "float32"), (1002, 4096), ADDRESSING))
    each = [[Case(rowwise.emulated, arch, ("norm", "swiglu", "loss"), *row) for row in axes] for arch in TARGETS]
    return [draw.choice(cases) for cases in each], list(itertools.chain(*each))


SUITES = (attention_cases, shared_memory_cases, decoding_cases, quantised_cases, rowwise_cases)
"""Each takes a `random.Random` and gives two lists: its part of the sample, and the rest of its cases."""


def matrix(whole):
    lists = (suite(random.Random(SEED))[: 1 + whole] for suite in SUITES)
    return list(dict.fromkeys(case for pair in lists for cases in pair for case in cases))
