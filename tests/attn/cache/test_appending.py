"""Writing new tokens, and generating with them."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import (
    CACHES,
    assert_cached_right,
    bits,
    cached_call,
    copied,
    places,
    same_bits,
    sampled,
    without_hopper,
)
from tests.attn.oracle import assert_within_contract, eager, random_qkv
from tests.attn.variants import rotary_tables
from warpwave.attn.cache import execute


@sampled("positions", ["none", "alibi", "halves", "interleaved"], ["alibi", "interleaved"])
def test_prefill_then_token_by_token_equals_one_causal_call(backend, device, positions):
    options = {} if positions == "none" else {"alibi": torch.tensor([0.5, 0.1], device=device)}
    if positions in ("halves", "interleaved"):
        options = {"rotary": rotary_tables(device, 40, 48, positions == "interleaved")}
    q, k, v = random_qkv(device, q_len=40, heads=(2, 1), dims=(64, 64))
    call = cached_call(device, [40], added=40, heads=(2, 1), page=16, capacity=48, **options)
    steps = []
    for rows in (slice(0, 33), *(slice(i, i + 1) for i in range(33, 40))):
        new = {"q": q[:, rows], "k": k[:, rows], "v": v[:, rows]}
        steps.append(ww.cached_attention(**call | new, backend=backend))
        call["lengths"] += rows.stop - rows.start
    exact, in_dtype = (
        eager(*(x.to(t) for x in (q, k, v)), causal=True, **options)[0] for t in (torch.float64, q.dtype)
    )
    assert_within_contract("out", torch.cat(steps, 1), exact, in_dtype)


@pytest.mark.parametrize("page", [None, 1, 3])
@pytest.mark.parametrize(("queries", "added"), [(1, 1), (1, 5), (4, 2)])
def test_new_tokens_fill_their_slots_to_the_very_last(backend, device, page, queries, added):
    call = cached_call(device, [added, 66], queries=queries, added=added, heads=(2, 1), page=page, capacity=66)
    assert_cached_right(call, backend)


@without_hopper
@pytest.mark.parametrize(("queries", "added"), [(2, 0), (1, 3), (4, 2)])
def test_rotary_counts_from_the_end_of_the_left_padding(backend, device, queries, added):
    rotary = rotary_tables(device, 70, 48)
    shape = {"queries": queries, "added": added, "heads": (10, 1), "starts": [30, 2], "page": 16}
    assert_cached_right(cached_call(device, [70, 3], **shape, rotary=rotary), backend)


@without_hopper
def test_a_left_padded_prompt_may_hold_nan(backend, device):
    shape = {"queries": 6, "added": 6, "heads": (2, 1), "starts": [0, 4, 6], "page": 16}
    call = cached_call(device, [6, 2, 0], **shape, rotary=rotary_tables(device, 6, 48))
    for name in "qkv":
        call[name][1, :4] = call[name][2] = math.nan
    out, lse = assert_cached_right(call, backend)
    assert not out[1, :4].any()
    assert lse[2].isneginf().all()


@without_hopper
def test_bfloat16_keys_keep_far_positions_apart(backend, device):
    rotary, shape = rotary_tables(device, 4104, 48), {"added": 8, "heads": (1, 1), "dtype": torch.bfloat16}
    call = cached_call(device, [4104], **shape, page=16, rotary=rotary, window=(20, 0))
    call["k"][:] = call["k"][:, :1].clone()
    assert_cached_right(call, backend)
    assert len(call["k_cache"][places(call, 0, 4096, 4104)].float().unique(dim=0)) == 8


@without_hopper
def test_the_first_call_equals_the_second(backend, device):
    call = cached_call(device, [70, 3], added=1, page=16, rotary=rotary_tables(device, 70, 48))
    again = copied(call)
    assert same_bits(ww.cached_attention(**call, backend=backend), ww.cached_attention(**again, backend=backend))
    assert all(same_bits(call[name], again[name]) for name in CACHES)


def with_margins(call):
    """Puts each cache in the middle of a larger tensor, which is returned."""
    wholes = [torch.full((len(call[name]) + 8, *call[name].shape[1:]), math.nan).to(call[name]) for name in CACHES]
    for name, whole in zip(CACHES, wholes, strict=True):
        call[name] = whole[4:-4].copy_(call[name])
    return wholes


def assert_only_the_first_request_writes(call, backend, monkeypatch, message):
    wholes = with_margins(call)
    wanted = [x.clone() for x in wholes]
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        ww.cached_attention(**call, backend=backend)
    assert all(map(same_bits, wholes, wanted))

    monkeypatch.setattr(execute, "may_read_values", lambda device: False)  # as on a GPU
    first = {name: call[name][:1] for name in ("q", "k", "v", "lengths", "page_table") if name in call}
    first |= {name: call[name][: None if "page_table" in call else 1].clone() for name in CACHES}
    right, _ = assert_cached_right(first, backend)
    out = ww.cached_attention(**call, backend=backend)
    for name, whole, x in zip(CACHES, wholes, wanted, strict=True):
        x[4 : 4 + len(first[name])] = first[name]
        assert torch.equal(bits(whole), bits(x))
    torch.testing.assert_close(out[:1], right)


@without_hopper
@pytest.mark.parametrize("page", [None, 4])
@pytest.mark.parametrize("length", [15, 16, 2**31 - 1, -1, -(2**31)])
def test_an_append_outside_the_capacity_writes_nothing(backend, device, monkeypatch, page, length):
    call = cached_call(device, [9, 16], added=2, heads=(2, 1), page=page, capacity=16)
    call["lengths"][1] = length
    assert_only_the_first_request_writes(call, backend, monkeypatch, rf"lengths\[1\] is {length}")


@without_hopper
@pytest.mark.parametrize("page_id", [-1, -3, 8, 2**31 - 1])
def test_an_append_through_a_bad_page_id_writes_nothing(backend, device, monkeypatch, page_id):
    call = cached_call(device, [9, 11], added=2, heads=(2, 1), page=4)
    assert len(call["k_cache"]) == 8
    call["page_table"][1, 2] = page_id
    assert_only_the_first_request_writes(call, backend, monkeypatch, rf"page_table\[1, 2\] is {page_id}")


@without_hopper
@pytest.mark.parametrize("name", ["lengths", "page_table"])
def test_int64_values_do_not_wrap_into_range(backend, device, monkeypatch, name):
    call = cached_call(device, [9, 11], added=2, heads=(2, 1), page=4, starts=[0, 0])
    call |= {index: call[index].long() for index in ("lengths", "starts", "page_table")}
    call[name][1] += 2**32
    monkeypatch.setattr(execute, "may_read_values", lambda device: False)
    ww.cached_attention(**call, backend=backend)
    assert sum(int(call[cache][..., 0].isfinite().sum()) for cache in CACHES) == 2 * (9 + 9)
