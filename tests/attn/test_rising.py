"""Scores far above those that a row met first, which hopper weighs against the old maximum for as long as it can."""

import math
import random

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, eager, random_qkv

KEYS = 520
DTYPES = [torch.float16, torch.bfloat16]


@pytest.fixture(params=[False, True], ids=["full", "causal"])
def causal(request):
    """Hopper meets the keys first to last, and under a causal mask last to first."""
    return request.param


def late_key(causal):
    """One that every query sees, and not in its first block."""
    return 0 if causal else KEYS - 1


def with_levels(device, levels, dtype, dim=64, rows=slice(None), q_len=70):
    """Key j scores `levels[j]` more, in log2 units, for these queries."""
    q, k, v = random_qkv(device, q_len=q_len, kv_len=len(levels), heads=(1, 1), dims=(dim, dim), dtype=dtype)
    q[..., 0] = 0
    q[:, rows, :, 0] = 8
    k[0, :, 0, 0] = levels.to(device) * math.log(2) * dim**0.5 / 8
    return q, k, v


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("step", [-40, 2, 6, 13, 90, 140])
def test_every_block_of_keys_scores_more_than_those_met_before(backend, device, dtype, step, causal):
    levels = (-step if causal else step) * (torch.arange(KEYS) // 128 - 2)
    assert_right(*with_levels(device, levels, dtype), causal=causal, backend=backend, through_lse=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("level", [7, 10, 14, 25])
def test_a_late_key_takes_nearly_all_of_every_row(backend, device, dtype, level, causal):
    """Unless its weight is exactly 1, the output is not exactly its value, and dq and dk no longer cancel."""
    qkv = with_levels(device, level * (torch.arange(KEYS) == late_key(causal)), dtype)
    assert_right(*qkv, causal=causal, backend=backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("level", [40, 90, 120, 200])
def test_a_key_that_takes_all_of_a_row_gives_exactly_its_value(backend, device, dtype, level, causal):
    q, k, v = with_levels(device, level * (torch.arange(KEYS) == late_key(causal)), dtype)
    v = v.where(v.abs() > 0.01, 1)
    assert torch.equal(ww.attention(q, k, v, causal=causal, backend=backend), v[:, late_key(causal), None].expand_as(q))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("level", [17, 200])
def test_one_score_of_one_row_stands_out(backend, device, dtype, level):
    """Wherever it lies, so whichever thread holds it."""
    rng = random.Random(level)
    for row in (0, 8, 31, 42, 63, 69):
        levels = level * (torch.arange(KEYS) == rng.randrange(128, KEYS))
        q, k, v = with_levels(device, levels, dtype, rows=row)
        out, lse = ww.attention(q, k, v, return_lse=True, backend=backend)
        wanted = eager(q.double(), k.double(), v.double())
        torch.testing.assert_close(out.double(), wanted[0], rtol=0, atol=4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(lse.double(), wanted[1], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dim", [pytest.param(x, marks=[pytest.mark.slow] * (x > 64)) for x in (64, 96, 128, 192, 256)])
def test_rows_that_see_nothing_in_the_first_block_and_then_very_low_scores(backend, device, dim):
    q, k, v = with_levels(device, torch.full([300], -200), torch.bfloat16, dim, q_len=100)
    assert_right(q, k, v, causal=True, backend=backend)


def test_rows_whose_first_block_is_padding_and_then_very_low_scores(backend, device):
    q, k, v = with_levels(device, torch.full([300], -200), torch.bfloat16)
    ends, valid = torch.full([1, 70], 300, device=device), torch.arange(300, device=device)[None] >= 130
    assert_right(q, k, v, mask=ww.KeySpans(ends * 0, ends, valid), backend=backend)


@pytest.mark.parametrize(("own", "level"), [(0, 20), (12, 200)])
def test_a_later_query_changes_no_bit_of_an_earlier_row(kernel_backend, device, own, level):
    q, k, v = with_levels(device, level * (torch.arange(KEYS) == 0), torch.float16, rows=5)
    q[:, 5, :, 0] = 8 * own / level
    before = ww.attention(q, k, v, causal=True, return_lse=True, backend=kernel_backend)
    q[:, 63, :, 0] = 8
    out, lse = ww.attention(q, k, v, causal=True, return_lse=True, backend=kernel_backend)
    assert torch.equal(out[:, :63], before[0][:, :63])
    assert torch.equal(lse[..., :63], before[1][..., :63])
    assert not torch.equal(out[:, 63], before[0][:, 63])


@pytest.mark.parametrize("level", [-200, -3, 3, 200])
def test_a_last_block_of_one_key(backend, device, level, causal):
    levels = level * (torch.arange(385) < 384).float()
    levels[:4] = max(level, 0)  # so that no key takes a whole row
    assert_right(*with_levels(device, levels, torch.float16), causal=causal, backend=backend, through_lse=True)


@pytest.mark.parametrize(("level", "value"), [(2, 1e30), (23, 1e24), (90, 1e30)])
def test_large_values_under_large_weights_do_not_overflow(backend, device, level, value, causal):
    late = torch.arange(KEYS) < 384 if causal else torch.arange(KEYS) >= 128
    q, k, v = with_levels(device, level * late, torch.bfloat16)
    out = ww.attention(q, k, torch.full_like(v, value), causal=causal, backend=backend)
    torch.testing.assert_close(out, torch.full_like(out, value))
