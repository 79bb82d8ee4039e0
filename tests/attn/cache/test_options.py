"""Windows, mods and masks on a cache, for few queries and for long chunks."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import assert_cached_right, cached_call, without_hopper
from tests.attn.oracle import Blocks
from tests.attn.variants import close_to, rotary_tables, thinned, wavy


def strided(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx + b) % 3 != h % 2


@without_hopper
@pytest.mark.parametrize(("page", "left"), [(None, 70), (16, 0), (16, 63), (5, 200)])
def test_slots_behind_the_window_may_be_freed(backend, device, page, left):
    call = cached_call(device, [500, 40, 0], queries=3, heads=(2, 1), page=page, window=(left, 0), splits=2)
    assert page is None or call["page_table"][0, 0] == -1
    assert_cached_right(call, backend)


@without_hopper
def test_a_window_to_the_right(backend, device):
    call = cached_call(device, [6], queries=2, ramp=True, causal=False, window=(2, 1))
    assert ww.cached_attention(**call, backend=backend)[0, :, 0, 0].tolist() == close_to([3.5, 4])


@without_hopper
def test_alibi_counts_from_the_last_token(backend, device):
    call = cached_call(device, [2], heads=(1, 1), page=16, ramp=True, alibi=torch.tensor([math.log(2)], device=device))
    assert ww.cached_attention(**call, backend=backend)[0, 0, 0, 0].item() == close_to(2 / 3)


@without_hopper
@pytest.mark.parametrize("scale", [0.3, -0.3, 0])
def test_any_scale(backend, device, scale):
    assert_cached_right(cached_call(device, [70], heads=(2, 1), scale=scale), backend)


@without_hopper
@pytest.mark.parametrize("splits", [1, 3])
def test_sinks_join_the_softmax_once(backend, device, splits):
    sinks = torch.tensor([5.0, -1.0, -math.inf, 30.0], device=device)
    _, lse = assert_cached_right(cached_call(device, [150, 0], sinks=sinks, splits=splits), backend)
    assert lse[1, :, 0].tolist() == pytest.approx(sinks.tolist())


def everything(device, batch, heads):
    slopes, sinks = torch.rand(batch, heads, device=device) / 8, torch.randn(heads, device=device)
    return {"alibi": slopes, "sinks": sinks, "softcap": 1.5, "score_mod": wavy(0.5), "mask": strided}


@without_hopper
@pytest.mark.parametrize("splits", [1, 3])
def test_every_option_at_once(backend, device, splits):
    options = everything(device, 2, 4) | {"rotary": rotary_tables(device, 200, 48), "window": (100, 0)}
    call = cached_call(device, [200, 5], queries=3, added=2, starts=[7, 30], page=16, splits=splits, **options)
    assert_cached_right(call, backend)


@without_hopper
def test_a_mod_looks_up_tables_by_position(backend, device):
    table = torch.randn(2, 150, device=device)
    call = cached_call(device, [150, 9], queries=3, heads=(2, 1), starts=[3, 100])
    assert_cached_right(call | {"score_mod": lambda s, b, h, i, j: s + table[h, i] * table[b, j]}, backend)


@without_hopper
@pytest.mark.parametrize("form", ["function", "block mask"])
def test_a_band_lies_beside_the_position(backend, device, form):
    def recent(b, h, q_idx, kv_idx):
        return q_idx - kv_idx < 10

    mask = recent if form == "function" else Blocks(recent, None, None, 150, 150)
    out, _ = assert_cached_right(cached_call(device, [150, 4], queries=2, heads=(2, 1), ramp=True, mask=mask), backend)
    assert out[:, :, 0, 0].flatten().tolist() == close_to([143.5, 144.5, 1, 1.5])


def last_rows(x, counts, queries):
    """From a row for each position, on the axis after the heads or else after the batch, to one for each query."""
    axis = 1 if x.ndim == 4 else 0
    return torch.stack([x[b % len(x)].narrow(axis, n - queries, queries) for b, n in enumerate(counts)])


@without_hopper
@pytest.mark.parametrize("rows", ["queries", "positions", "one"])
def test_mask_tensors(backend, device, rows):
    counts, table = [100, 9], torch.rand(2, 2, 100, 100, device=device) < 0.6
    meant = table[:, :, :1] if rows == "one" else last_rows(table, counts, 3)
    call = cached_call(device, counts, queries=3, heads=(2, 1), mask=table if rows == "positions" else meant)
    assert_cached_right(call, backend, mask=meant)


@without_hopper
def test_a_tree_of_draft_tokens(backend, device):
    mask = torch.ones(1, 2, 3, 12, dtype=torch.bool, device=device).repeat(2, 1, 1, 1)
    mask[:, :, 2, 10] = False  # The last two tokens are siblings.
    call = cached_call(device, [12, 12], queries=3, added=3, heads=(2, 1), ramp=True, mask=mask)
    assert ww.cached_attention(**call, backend=backend)[0, :, 0, 0].tolist() == close_to([4.5, 5, 56 / 11])


@without_hopper
@pytest.mark.parametrize("rows", ["queries", "positions"])
def test_key_spans(backend, device, rows):
    counts, position = [300, 9], torch.arange(300, device=device)[None]
    spans, valid = (position // 149 * 149 - 70, position - 1), torch.rand(2, 300, device=device) < 0.7
    meant = ww.KeySpans(*(last_rows(x, counts, 3) for x in spans), valid)
    mask = meant if rows == "queries" else ww.KeySpans(*spans, valid)
    for deterministic in (False, True):
        call = cached_call(device, counts, queries=3, heads=(2, 1), mask=mask, deterministic=deterministic)
        assert_cached_right(call, backend, mask=meant)


def chunk_options(name, device):
    return {
        "contiguous": {},
        "pages": {"page": 3},
        "window": {"window": (40, 0), "page": 16},
        "window, contiguous": {"window": (40, 0)},
        "float8": {"stored": torch.float8_e4m3fn, "page": 16, "k_scale": 0.7, "v_scale": 0.2},
        "everything": everything(device, 2, 2)
        | {"rotary": rotary_tables(device, 500, 48), "window": (100, 0), "starts": [7, 30], "page": 16},
    }[name]


CHUNKS = ["contiguous", "pages", "window", "window, contiguous", "float8", "everything"]


@thinned("name", CHUNKS, interpreter=["contiguous", "window", "float8", "everything"])
def test_a_long_chunk_takes_the_forward_of_training(backend, device, launched, name):
    options = chunk_options(name, device)
    counts = [450 if "window" in options else 140, 50]
    call = cached_call(device, counts, queries=70, added=3, heads=(2, 1), deterministic=True, **options)
    assert_cached_right(call, backend)
    assert backend == "reference" or launched[-1] == f"{backend}_forward"


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("name", ["contiguous", pytest.param("everything", marks=pytest.mark.slow)])
def test_a_long_chunk_with_splits_takes_the_decode_kernel(backend, device, launched, name):
    call = cached_call(device, [100, 20], queries=35, added=3, heads=(2, 1), splits=2, **chunk_options(name, device))
    assert_cached_right(call, backend)
    assert "portable_decode" in launched


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
def test_a_chunk_that_would_leave_the_gpu_idle_decodes(backend, device, launched, set_multiprocessors):
    set_multiprocessors(3)
    assert_cached_right(cached_call(device, [50], queries=33, heads=(1, 1), capacity=300), backend)
    assert "portable_decode" in launched


@without_hopper
def test_a_mod_may_mask_whole_pieces_with_a_large_number(backend, device):
    call = cached_call(device, [200], heads=(2, 1), ramp=True, splits=4)
    call["score_mod"] = lambda s, b, h, q_idx, kv_idx: torch.where((kv_idx < 128) | (h == 1), -1e9, s)
    assert ww.cached_attention(**call, backend=backend)[0, 0, :, 0].tolist() == close_to([163.5, 99.5])


@pytest.mark.parametrize("causal", [True, False])
def test_queries_in_the_left_padding_give_zeros_whatever_they_hold(backend, device, ints, causal):
    q, k, v = torch.randn(3, 2, 4, 2, 64, device=device).half()
    for x in (q, k, v):
        x[1, :2] = torch.nan
    options = {"causal": causal, "sinks": torch.randn(2, device=device), "return_lse": True}
    seqs, caches = (
        ww.Sequences(lengths=ints([4, 2]), starts=ints([0, 2])),
        torch.full_like(torch.stack([k, v]), torch.nan),
    )
    got = ww.cached_attention(q, *caches, ints([0, 0]), k=k, v=v, starts=seqs.starts, backend=backend, **options)
    torch.testing.assert_close(got, ww.attention(q, k, v, seqs=seqs, backend="reference", **options), atol=2e-3, rtol=0)
    assert got[0][1, :2].eq(0).all()
    assert got[1][1, :, :2].isneginf().all()
