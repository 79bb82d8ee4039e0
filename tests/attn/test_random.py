"""Seeded combinations of layouts, lengths, heads and masks."""

import random

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison, random_qkv


def draw_sequences(rng, ints, count, longest, packed):
    """Sequences with gaps, and the rows they need."""
    lengths = [rng.choice([0, 1, rng.randint(2, longest), rng.randint(2, longest)]) for _ in range(count)]
    gaps = [rng.choice([0, rng.randint(1, 70)]) for _ in range(count)]
    starts = [sum(lengths[:i]) + sum(gaps[: i + 1]) for i in range(count)] if packed else gaps
    rows = max(map(sum, zip(starts, lengths, strict=True))) + rng.randint(1, 9)
    return ww.Sequences(lengths=ints(lengths), starts=ints(starts)), rows


@pytest.mark.parametrize("seed", range(24))
def test_a_random_call_matches_float64(backend, device, ints, seed):
    rng = random.Random(seed)
    longest = 900 if device == "cuda" else 150
    layout, count = rng.choice(["bshd", "bhsd", "sbhd", "thd"]), rng.randint(1, 3)
    options = {"layout": layout, "align": rng.choice(["bottom_right", "top_left"])}
    options |= rng.choice([{}, {"causal": True}, {"window": (rng.randint(0, longest), rng.randint(0, 70))}])
    q_len, kv_len = rng.randint(2, longest), rng.randint(2, longest)
    if layout == "thd" or rng.random() < 0.4:
        options["seqs"], q_len = draw_sequences(rng, ints, count, longest, layout == "thd")
        options["kv_seqs"], kv_len = draw_sequences(rng, ints, count, longest, layout == "thd")
    if rng.random() < 0.3:
        first = torch.randint(-longest, longest // 2, (count, q_len), dtype=torch.int32).sort().values.to(device)
        valid = torch.arange(kv_len, device=device)[None] >= rng.randint(0, 40)
        options["mask"] = ww.KeySpans(first, first + 2 * longest // rng.randint(1, 3), valid)
    heads = rng.choice([(1, 1), (2, 1), (3, 1), (2, 2)])
    inputs = random_qkv(device, batch=count, q_len=q_len, kv_len=kv_len, heads=heads, layout=layout)
    inputs = poison(*inputs, options.get("seqs"), options.get("kv_seqs"), layout)
    assert_right(*inputs, through_lse=rng.random() < 0.5, backend=backend, **options)
