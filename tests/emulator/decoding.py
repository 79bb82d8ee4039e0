"""Emulated cases of the decode kernels, the append and the gather, against float64 with NaN in every unused slot."""

import dataclasses
import random

import torch

import warpwave as ww
from tests.attn.cache.oracle import assert_cached_right, cached_call
from tests.attn.oracle import assert_within_contract, eager, poison, random_qkv
from tests.attn.variants import rotary_tables, wavy
from warpwave.runtime import queues

_LONGEST, _CHUNK = 400, 40
_QUERIES = {"3queries": 3, "8queries": 8, "16queries": 16, "chunk": _CHUNK}  # A group is 4, so 12, 32 and 64 rows.


def _few_units():
    """The emulator, as a GPU so small that a share has many blocks and runs from one request into the next."""
    emulator = queues.queue_of(torch.device("cpu"))
    emulator.target = dataclasses.replace(emulator.target, units=4)
    return emulator


def _counts(features, least):
    """Unequal. The lengths of 35 requests are read in two turns, and those of 260 in two of the wider kind."""
    requests = 260 if "260requests" in features else 35 if "35requests" in features else 3
    draw = random.Random(requests)
    return [least, *(draw.randint(least, least + 20) for _ in range(requests - 3)), _LONGEST, 150]


def _assert_launched(emulator, *names):
    assert [kernel.name for kernel in emulator.kernels if kernel.name in names] == list(names)


def cache(case):
    emulator, features = _few_units(), set(case.features)
    queries = next((count for name, count in _QUERIES.items() if name in features), 1)
    counts = _counts(features, queries if features & {"append", "chunk"} else 0)
    heads = (8, 2) if case.dim <= 128 and len(counts) == 3 else (4, 1)
    further = {
        "pages": {"page": 16},
        "odd_pages": {"page": 3},
        "padding": {"starts": [n * 7 % 40 for n in range(len(counts))]},
        "append": {"added": queries, "rotary": rotary_tables("cpu", _LONGEST, case.dim // 2)},
        "window": {"window": (300, 0)},
        "mod": {"score_mod": wavy(0.5), "mask": lambda b, h, i, j: (i - j + b) % 3 != 1},
        "sinks": {"sinks": torch.randn(heads[0]), "alibi": torch.rand(heads[0]) / 8},
        "deterministic": {"deterministic": True},
        "splits": {"splits": 40},
    }
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"):
        further[name] = {"stored": getattr(torch, f"float8_{name}"), "k_scale": 0.7, "v_scale": torch.tensor(0.02)}
    options = {name: x for feature in case.features for name, x in further.get(feature, {}).items()}
    if "deterministic" in features:
        counts[-1] = 1100  # Shorter ones are not cut.
    shape = {"queries": queries, "heads": heads, "dims": (case.dim, case.dim), "dtype": getattr(torch, case.dtype)}
    assert_cached_right(cached_call("cpu", counts, **shape, **options), "portable")
    kernels = ("gather_pages", "portable_forward") if "chunk" in features else ("portable_decode", "merge_pieces")
    _assert_launched(emulator, *(["append_tokens"] if "append" in features else []), *kernels)


def one_query(case):
    """`ww.attention` takes the decode kernels by itself."""
    emulator, counts = _few_units(), torch.tensor(_counts(case.features, 0), dtype=torch.int32)
    options = {"layout": "bshd", "kv_seqs": ww.Sequences(lengths=counts)}
    options["seqs"] = ww.Sequences(lengths=(counts != 150).int())  # The last request has no query.
    shape = {"batch": len(counts), "q_len": 1, "kv_len": _LONGEST}
    if "packed" in case.features:
        queries = torch.ones_like(counts)
        queries[1:11], queries[-1] = 0, 9  # The host sees no more queries than requests, and plans for one each.
        options |= {"layout": "thd", "seqs": ww.Sequences(lengths=queries)}
        shape = {"layout": "thd", "q_len": len(counts), "kv_len": 70 * len(counts)}  # Shorter ones are not cut.
    qkv = random_qkv("cpu", heads=(4, 1), dims=(case.dim, case.dim), dtype=getattr(torch, case.dtype), **shape)
    with torch.no_grad():
        qkv = poison(*qkv, **options)
        results = ww.attention(*qkv, causal=True, return_lse=True, backend="portable", **options)
        exact, in_dtype = (
            eager(*(x.to(t) for x in qkv), causal=True, **options) for t in (torch.float64, qkv[0].dtype)
        )
    for compared in zip(("out", "lse"), results, exact, in_dtype, strict=True):
        assert_within_contract(*compared, qkv[0].dtype)
    _assert_launched(emulator, "portable_decode", "merge_pieces")
