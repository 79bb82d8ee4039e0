"""Reading a cache: its shapes, its pages, and how its keys are shared out."""

import math
import random

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import (
    CACHES,
    assert_cached_right,
    assert_counts_each_key_once,
    cached_call,
    copied,
    places,
    same_bits,
    sampled,
    without_hopper,
)
from tests.attn.variants import close_to


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("page", [None, 16])
def test_one_query_for_each_request(backend, device, launched, page):
    assert_cached_right(cached_call(device, [1, 0, 129, 300], page=page), backend)
    kernels = {"reference": set(), "portable": {"portable_decode"}, "hopper": {"hopper_forward"}}[backend]
    assert {name for name in launched if name.endswith(("decode", "forward"))} == kernels


def test_what_unused_slots_hold_changes_no_bit(backend, device):
    call = cached_call(device, [1, 17, 32], page=16)
    clean = call | {name: call[name].nan_to_num(0) for name in CACHES}
    assert same_bits(ww.cached_attention(**call, backend=backend), ww.cached_attention(**clean, backend=backend))


@without_hopper
@pytest.mark.parametrize("splits", [1, 2, 8, slow(40)])
def test_forced_splits_that_find_no_keys(backend, device, splits):
    call = cached_call(device, [0, 1, 300], heads=(2, 1), ramp=True, splits=splits)
    out, lse = ww.cached_attention(**call, return_lse=True, backend=backend)
    assert out[:, 0, 0, 0].tolist() == [0, 0, 149.5]
    assert lse[:, 0, 0].tolist() == pytest.approx([-math.inf, 0, math.log(300)])


@without_hopper
def test_pieces_with_far_apart_maxima_merge(backend, device):
    call = cached_call(device, [300, 200], heads=(2, 1), splits=4)
    call["k_cache"][0, 70:130] *= 30
    call["k_cache"][1, 190:] *= 100
    assert_cached_right(call, backend)


@pytest.mark.parametrize("page", [1, 3, 16, 48, 256])
def test_any_page_size(backend, device, page):
    call = cached_call(device, [300], heads=(2, 1), page=page, capacity=600, ramp=True)
    assert (call["page_table"] == -1).any()
    assert_counts_each_key_once(call, backend)


def test_requests_share_the_pages_of_a_prefix(backend, device):
    call = cached_call(device, [70, 49, 100], added=1, page=16)
    table = call["page_table"]
    for name in CACHES:
        call[name][table[1:, :3].long()] = math.nan
    table[1:, :3] = table[0, :3]
    assert_cached_right(call, backend)


@without_hopper
@pytest.mark.parametrize("page", [None, 7])
def test_left_padding(backend, device, page):
    call = cached_call(device, [200, 0, 1, 65], queries=2, starts=[77, 9, 130, 0], page=page, heads=(2, 1))
    assert_cached_right(call, backend)


@sampled("dims", [(5, 3), (80, 96), (192, 128), (256, 256), (512, 512)], [(5, 3), (256, 256)])
def test_any_head_dims(backend, device, dims):
    call = cached_call(device, [150, 3], queries=2, added=2, heads=(3, 1), dims=dims, page=5, splits=2)
    assert_cached_right(call, backend)


@without_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_dtypes(backend, device, dtype):
    assert_cached_right(cached_call(device, [150, 3], added=1, heads=(3, 1), dtype=dtype, splits=2), backend)


@pytest.mark.parametrize("heads", [(3, 3), (14, 2), slow((128, 1)), slow((9, 9))], ids=str)
def test_any_group(backend, device, heads):
    assert_cached_right(cached_call(device, [70, 3], added=1, heads=heads), backend)


@pytest.mark.parametrize("queries", [2, 5, 17, 32])
def test_a_few_queries_are_the_last_tokens(backend, device, queries):
    call = cached_call(device, [130, 4], queries=queries, heads=(3, 1), capacity=200)
    assert_cached_right(call, backend)


@without_hopper
def test_several_tiles_of_queries_are_split_and_merged(backend, device):
    assert_cached_right(cached_call(device, [70], queries=10, heads=(7, 1), splits=2), backend)


@without_hopper
def test_without_causal_every_query_sees_every_key(backend, device):
    call = cached_call(device, [100], queries=3, ramp=True, causal=False)
    assert ww.cached_attention(**call, backend=backend)[0, :, 0, 0].tolist() == close_to([49.5] * 3)


@without_hopper
@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 30))])
def test_every_key_counts_once_whatever_the_lengths_and_workers(backend, device, set_multiprocessors, seed):
    rng = random.Random(seed)
    set_multiprocessors(rng.choice([1, 1, 2, 3]))
    counts = [rng.choice([0, 1, 63, 64, 65, 128, rng.randrange(400)]) for _ in range(rng.randint(1, 9))]
    counts.insert(rng.randrange(len(counts)), rng.randrange(300, 1000))
    options = {"page": rng.choice([None, 1, 24]), "splits": rng.choice([None, None, None, 3])}
    if rng.random() < 0.3:
        options |= {"page": 24, "window": (rng.randrange(260, 500), 0)}
    assert_counts_each_key_once(cached_call(device, counts, heads=(1, 1), ramp=True, **options), backend)


@without_hopper
@pytest.mark.parametrize("requests", [20, slow(128), slow(131), slow(300)])
def test_more_requests_than_workers(backend, device, set_multiprocessors, requests):
    set_multiprocessors(1)
    counts = [i % 5 for i in range(requests)]
    counts[3], counts[-2] = 400, 1500 if requests > 20 else 300
    assert_counts_each_key_once(cached_call(device, counts, heads=(1, 1), page=16, ramp=True), backend)


def shifted(x):
    return torch.full((x.numel() + 1,), math.nan).to(x)[1:].view(x.shape).copy_(x)


LAYINGS = {
    "head-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "slot-major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "half of a wider tensor": lambda x: torch.cat([x * math.nan, x], -1)[..., x.shape[-1] :],
    "dim-major": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "misaligned": shifted,
}


@pytest.mark.parametrize("laying", LAYINGS)
def test_tensors_are_used_as_they_lie(backend, device, laying):
    call = cached_call(device, [70, 3], queries=2, added=2)
    if laying == "misaligned":  # After an aligned call of the same shape, whose kernels must not be reused.
        ww.cached_attention(**copied(call), backend=backend)
    assert_cached_right(call | {name: LAYINGS[laying](call[name]) for name in ("q", "k", "v", *CACHES)}, backend)


def test_a_cache_expanded_over_the_batch_can_be_read(backend, device):
    call = cached_call(device, [70, 70])
    assert_cached_right(call | {name: call[name][:1].expand(2, -1, -1, -1) for name in CACHES}, backend)


@sampled("dtype", [torch.int32, torch.int64], [torch.int64])
def test_strided_lengths_and_tables_of_either_dtype(backend, device, dtype):
    call = cached_call(device, [70, 3], added=1, starts=[4, 20], page=8)
    for name in ("lengths", "starts", "page_table"):
        call[name] = torch.stack([call[name] * 0 - 9, call[name]], -1).to(dtype)[..., 1]
    assert_cached_right(call, backend)


@pytest.mark.parametrize("page", [None, 4])
@pytest.mark.parametrize(
    "shape",
    [
        {"counts": []},
        {"counts": [], "added": 1},
        {"counts": [0, 0]},
        {"counts": [0, 0], "capacity": 0},
        {"counts": [5, 2], "queries": 0},
        {"counts": [5, 2], "queries": 0, "added": 2},
    ],
    ids=str,
)
def test_empty_calls(backend, device, page, shape):
    out, lse = assert_cached_right(cached_call(device, **shape, page=page), backend)
    assert not out.any()
    assert lse.isneginf().all()


def test_no_pages_no_heads_and_no_new_tokens(backend, device):
    call = cached_call(device, [0, 0], page=4)
    assert_cached_right(call | {name: call[name][:0] for name in CACHES}, backend)
    call = cached_call(device, [5, 2], added=1)
    headless = {name: call[name][:, :, :0] for name in ("q", "k", "v", *CACHES)}
    assert ww.cached_attention(**call | headless, backend=backend).shape == (2, 1, 0, 64)
    assert_cached_right(call | {name: call[name][:, :0] for name in "kv"}, backend)


@pytest.mark.parametrize("page", [None, 16])
def test_a_deterministic_request_has_the_same_bits_alone_and_in_a_batch(backend, device, page):
    interpreted = backend == "portable" and device == "cpu"
    counts = [700, *([3, 130] if interpreted else random.Random(0).sample(range(1, 2001), 40))]
    shape = {"heads": (4, 1), "page": page, "deterministic": True}
    shape["dtype"] = torch.float32 if backend == "reference" else torch.float16  # Rounding would hide its order.
    call = cached_call(device, counts, **shape, capacity=2100)
    # The kernels' bits do not depend on the capacity either.
    alone = cached_call(device, [700], **shape, capacity=2100 if backend == "reference" else 700) | {"q": call["q"][:1]}
    for name in CACHES:
        alone[name][places(alone, 0, 0, 700)] = call[name][places(call, 0, 0, 700)]
    together = ww.cached_attention(**call, return_lse=True, backend=backend)
    for a, b in zip(assert_cached_right(alone, backend), together, strict=True):
        assert same_bits(a, b[:1])
