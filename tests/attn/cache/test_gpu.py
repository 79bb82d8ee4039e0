"""What only a card can show: big pools and batches, graphs, streams, threads, compiles and memory."""

import concurrent.futures
import random

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import (
    CACHES,
    assert_appended,
    assert_cached_right,
    assert_counts_each_key_once,
    assert_results_right,
    cached_call,
    copied,
    same_bits,
    without_hopper,
)
from tests.attn.variants import memory_used, rotary_tables

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def memory_is_given_back():
    yield
    torch.cuda.empty_cache()  # Other test processes share the card.


@pytest.mark.parametrize(
    "counts",
    [[40000], [3, 20000, *[130] * 30], random.Random(0).choices([1, 2, 64, 65, 700, 1500], k=500)],
    ids=["one", "unequal", "many"],
)
def test_long_and_unequal_requests(counts):
    assert_cached_right(cached_call("cuda", counts, added=1, heads=(4, 1), page=16), "portable")
    assert_counts_each_key_once(cached_call("cuda", counts, heads=(4, 1), ramp=True), "portable")


def test_a_pool_past_2_to_the_31_elements(kernel_backend, ints):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB free")
    call = cached_call("cuda", [20], added=6, heads=(16, 16), page=16, capacity=32, ramp=True)
    for name in CACHES:
        pool = call[name].new_empty(131080, 16, 16, 64)
        pool[[131079, 0]] = call[name][call["page_table"][0].long()]
        call[name] = pool
    out = ww.cached_attention(**call | {"page_table": ints([[131079, 0]])}, backend=kernel_backend)
    assert out.eq(9.5).all()
    assert call["v_cache"][131079, 14:, 0, 0].tolist() == [14, 15]


def test_more_than_65535_requests():
    call = cached_call("cuda", [2, 3] * 35000, added=1, heads=(1, 1), capacity=3, ramp=True)
    assert_counts_each_key_once(call, "portable")


@pytest.mark.parametrize("queries", [1, 40])
def test_one_graph_serves_every_length(backend, queries):
    shape = {"queries": queries, "added": queries, "page": 16, "capacity": 1504, "deterministic": queries > 1}
    shape["rotary"] = rotary_tables("cuda", 1504, 48)
    call = cached_call("cuda", [1500] * 3, **shape)
    ww.cached_attention(**call, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ww.cached_attention(**call, return_lse=True, backend=backend)
    for counts in ([queries, 700, 65], [1504, queries, 1000], [40, 41, 42]):
        for name, x in cached_call("cuda", counts, **shape).items():
            if torch.is_tensor(x):
                call[name][: len(x)] = x
        before = copied(call)
        graph.replay()
        assert_appended(before, call)
        assert_results_right(results, call)


def test_nothing_is_read_on_the_host(backend):
    call = cached_call("cuda", [400, 3], added=1, page=16, backend=backend)
    wanted = ww.cached_attention(**copied(call))
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = ww.cached_attention(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same_bits(got, wanted)


@without_hopper
def test_side_streams_behind_a_long_kernel(backend):
    calls = [cached_call("cuda", [3000, 3], added=1, page=16, backend=backend) for _ in range(2)]
    wanted, got = [ww.cached_attention(**copied(call)) for call in calls], []
    late = [torch.zeros_like(call["lengths"]) for call in calls]
    torch.cuda.synchronize()
    for call, lengths in zip(calls, late, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            got.append(ww.cached_attention(**call | {"lengths": lengths.copy_(call["lengths"])}))
    torch.cuda.synchronize()
    assert all(map(same_bits, got, wanted))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("page", [None, 16])
def test_steps_queued_back_to_back_each_see_the_last(page, in_place):
    """A launch may start before the one ahead of it has ended. Each step's output is the next one's query and value."""
    call = cached_call("cuda", [3000, 900], added=100, heads=(2, 2), page=page, backend="portable")
    ahead = [call["lengths"] + i for i in range(100)]

    def generate(call, pause):
        outs, lengths = [call["q"]], ahead[0] - 1
        for i in range(100):
            step = {"q": outs[-1], "k": call["k"][:, i : i + 1], "v": outs[-1]}
            step["lengths"] = lengths.add_(1) if in_place else ahead[i]
            outs.append(ww.cached_attention(**call | step, scale=2.0))
            pause()
        return torch.cat(outs, 1)

    wanted = generate(copied(call), torch.cuda.synchronize)
    torch.cuda._sleep(200_000_000)
    assert same_bits(generate(call, lambda: None), wanted)
    assert wanted.isfinite().all()


def test_calls_from_several_threads_agree():
    call = cached_call("cuda", [3000, 3], added=1, page=16, backend="portable")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda own: ww.cached_attention(**own), [copied(call) for _ in range(8)]))
    assert all(same_bits(out, ww.cached_attention(**call)) for out in outs)


def test_a_cache_on_another_gpu_than_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_cached_right(cached_call("cuda:1", [400, 3], added=1, page=16), backend)
    assert torch.cuda.current_device() == 0


def test_no_length_batch_page_size_or_table_width_compiles_anew(monkeypatch):
    from triton import knobs

    def attend(counts, page, width):
        ww.cached_attention(
            **cached_call("cuda", counts, added=1, page=page, capacity=page * width), backend="portable"
        )

    for width in (1, 20, 40, 1000):  # No merge, one of few pieces, and one of many.
        attend([5], 16, width)
    compiles = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **what: compiles.append(what["src"].name))
    for length in range(1, 401):
        page = (16, 1, 10, 256)[length % 4]
        attend([length] * (length % 17 + 1), page, -(-length // page) + length % 3)
    assert not compiles


@pytest.mark.real_buffers
def test_decoding_copies_no_cache():
    call = cached_call("cuda", [100000], added=1, page=16, backend="portable")
    assert memory_used("cuda", lambda: ww.cached_attention(**call)) < call["k_cache"].nbytes / 8
