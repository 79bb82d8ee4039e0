"""What only a card can show: big tensors and grids, graphs, streams, threads, compiles and memory."""

import concurrent.futures

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, eager, poison, ramp, random_qkv, with_gradients

pytestmark = pytest.mark.gpu


def run(q, k, v, dout=None, **options):
    return with_gradients(lambda *x: ww.attention(*x, return_lse=True, **options), q, k, v, v if dout is None else dout)


def assert_same(got, wanted):
    """Bit for bit, but for dq, which hopper sums in no fixed order."""
    for i, (a, b) in enumerate(zip(got, wanted, strict=True)):
        torch.testing.assert_close(a, b, **({} if i == 2 else {"rtol": 0, "atol": 0}))


@pytest.fixture(autouse=True)
def memory_is_given_back():
    yield
    torch.cuda.empty_cache()  # Other test processes share the card.


def needs_gib(gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB free")


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (300, 0)}], ids=str)
@pytest.mark.parametrize(("batch", "length", "heads"), [(4, 700, (22, 22)), (1, 4200, (6, 2)), (33, 256, (16, 8))])
def test_more_tiles_than_multiprocessors(kernel_backend, dim, options, batch, length, heads):
    q, k, v = random_qkv("cuda", batch=batch, q_len=length, heads=heads, dims=(dim, dim), dtype=torch.bfloat16)
    assert_right(q, k, v, backend=kernel_backend, **options)


@pytest.mark.parametrize("dim", range(8, 257, 8))
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_heads_of_every_width_are_copied_from_between_nans(backend, dim):
    dims = (dim, (dim * 3 + 56) % 256 + 8)  # Each width comes once for k and once for v.
    dense = random_qkv("cuda", batch=5, q_len=700, heads=(6, 3), dims=dims, dtype=torch.float16)
    apart = [torch.nn.functional.pad(x, (8, 16), value=torch.nan)[..., 8:-16] for x in dense]
    out = ww.attention(*apart, backend=backend)
    assert torch.equal(out, ww.attention(*dense, backend=backend))
    wanted = eager(*(x.double() for x in dense))[0]
    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=4 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_one_long_sequence_among_many_short_ones(kernel_backend, ints, dim):
    seqs = ww.Sequences(lengths=ints([3, 0, 70, 129] * 20 + [3000] + [1, 200] * 10))
    inputs = random_qkv("cuda", q_len=9100, heads=(4, 2), dims=(dim, dim), dtype=torch.bfloat16, layout="thd")
    assert_right(*poison(*inputs, seqs), layout="thd", seqs=seqs, causal=True, backend=kernel_backend)


def test_ragged_tensors_with_nothing_mapped_before_them(kernel_backend):
    for _ in range(3):
        torch.cuda.empty_cache()  # Each tensor of this size then starts a new segment.
        q, k, v = random_qkv("cuda", batch=6, q_len=900, heads=(16, 16), dims=(128, 128), dtype=torch.bfloat16)
        assert all(x.isfinite().all() for x in run(q, k, v, backend=kernel_backend))


@pytest.mark.parametrize("axis", ["batch", "row", "head"])
def test_strides_that_pass_2_to_the_31(kernel_backend, axis):
    needs_gib(6)
    pool = torch.empty(2**31 + 2**26, dtype=torch.float16, device="cuda")
    strides = {"batch": (2**31 + 64, 64, 32, 1), "row": (64, 2**25, 32, 1), "head": (65 * 32, 32, 2**31 + 64, 1)}[axis]
    views = [pool.as_strided((2, 65, 2, 32), strides, 2**16 * i).normal_() for i in range(4)]
    assert_right(*views[:3], dout=views[3], causal=True, backend=kernel_backend)


def test_results_past_2_to_the_31_elements(kernel_backend, ints):
    needs_gib(24)
    rows = 2**31 // (32 * 128) + 200
    q = torch.empty(rows, 32, 128, dtype=torch.bfloat16, device="cuda")
    small = random_qkv("cuda", q_len=150, heads=(32, 1), dims=(128, 128), dtype=torch.bfloat16, layout="thd")
    q[-150:] = small[0]
    options = {"layout": "thd", "kv_seqs": ww.Sequences(ints([0, 150])), "causal": True, "backend": kernel_backend}
    wanted = run(*small, small[0], seqs=options["kv_seqs"], **options)
    out, lse, dq, dk, dv = run(
        q, *small[1:], q, seqs=ww.Sequences(lengths=ints([150]), starts=ints([rows - 150])), **options
    )
    assert_same([out[-150:], lse[:, -150:], dq[-150:], dk, dv], wanted)
    assert all(x[:-150].min() == 0 == x[:-150].max() for x in (out, dq))


@pytest.mark.parametrize("many", ["batch", "heads", "sequences"])
def test_more_than_65535_of_something(kernel_backend, many):
    options = {}
    q, k, v = ramp("cuda", 2, 2, dim=16, **({"heads": 65537} if many == "heads" else {"batch": 70000}))
    if many == "sequences":
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        options = {"layout": "thd", "seqs": ww.Sequences(torch.arange(0, 140001, 2, device="cuda"))}
    out, _, _, _, dv = run(q, k, v, torch.ones_like(q), backend=kernel_backend, **options)
    assert out.eq(0.5).all()
    assert dv.eq(1).all()


def test_a_graph_replays_with_new_values_and_lengths(backend, ints):
    inputs = random_qkv("cuda", q_len=400, layout="thd")
    seqs = ww.Sequences(ints([0, 100, 130, 400]))
    options = {"layout": "thd", "seqs": seqs, "causal": True, "backend": backend}
    run(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(*inputs, **options)
    for totals in ([0, 0, 300, 301], [0, 257, 258, 400]):
        inputs[0].normal_()
        seqs.cu_seqlens.copy_(ints(totals))
        graph.replay()
        assert_same(captured, run(*inputs, **options))


def test_nothing_is_read_on_the_host(backend, ints):
    q, k, v = random_qkv("cuda", batch=2, q_len=70)
    end = ints([[70] * 70])
    options = {"seqs": ww.Sequences(lengths=ints([70, 3]), max_length=70), "mask": ww.KeySpans(end * 0, end)}
    wanted = run(q, k, v, backend=backend, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(q, k, v, backend=backend, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, wanted)


def test_a_side_stream_behind_a_long_kernel(backend):
    q, k, v = random_qkv("cuda", q_len=300)
    wanted, late = run(q, k, v, backend=backend), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        got = run(late.copy_(q), k, v, backend=backend)
    torch.cuda.synchronize()
    assert_same(got, wanted)


def test_first_calls_from_several_threads_equal_later_ones(kernel_backend):
    q, k, v = random_qkv("cuda", q_len=311, dims=(48, 48))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda _: run(q, k, v, backend=kernel_backend), range(4)))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # A new thread, with no compile to give it a context.
        later = pool.submit(run, q, k, v, backend=kernel_backend).result()
    for first in firsts:
        assert_same(first, later)


def test_tensors_on_another_gpu_than_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_right(*random_qkv("cuda:1"), backend=backend)
    assert torch.cuda.current_device() == 0


def test_deterministic_gradients_repeat_bit_for_bit(kernel_backend):
    q, k, v = random_qkv("cuda", q_len=513, heads=(8, 2), dims=(64, 64))
    first, *rest = (run(q, k, v, q, deterministic=True, backend=kernel_backend) for _ in range(20))
    assert all(torch.equal(a, b) for again in rest for a, b in zip(first, again, strict=True))


def test_float32_never_gives_a_nan_lse():
    q, k, v = random_qkv("cuda", q_len=256, kv_len=32, dims=(80, 80), dtype=torch.float32)
    lses = [ww.attention(q, k, v, causal=True, return_lse=True, backend="portable")[1] for _ in range(200)]
    assert not torch.stack(lses).isnan().any()


def test_tritons_launch_hook_sees_every_launch(kernel_backend):
    from triton import knobs

    q, k, v = random_qkv("cuda", q_len=200)
    wanted, names = run(q, k, v, backend=kernel_backend), []
    hook = lambda metadata: names.append(metadata.get()["name"])  # noqa: E731
    knobs.runtime.launch_enter_hook.add(hook)
    try:
        got = run(q, k, v, backend=kernel_backend)
    finally:
        knobs.runtime.launch_enter_hook.remove(hook)
    assert_same(got, wanted)
    assert names[0] == f"{kernel_backend}_forward"


def test_no_length_or_batch_size_compiles_anew(kernel_backend, ints, monkeypatch):
    from triton import knobs

    def sweep(lengths):
        for length in lengths:
            q, k, v = random_qkv("cuda", batch=length % 17 + 1, q_len=length, heads=(4, 2))
            run(q, k, v, q, causal=True, backend=kernel_backend)
            packed = [x.flatten(0, 1) for x in (q, k, v, q)]
            run(
                *packed,
                layout="thd",
                seqs=ww.Sequences(lengths=ints([length] * len(q))),
                causal=True,
                backend=kernel_backend,
            )

    sweep([5])
    compiles = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **what: compiles.append(what["src"].name))
    sweep([*range(1, 401), 4096])
    assert not compiles
    ww.attention(*random_qkv("cuda", dims=(24, 72)), window=(3, None), backend=kernel_backend)
    assert compiles


@pytest.mark.real_buffers
def test_memory_is_linear_and_grouped_heads_are_not_copied(kernel_backend):
    q, k, v = random_qkv("cuda", q_len=128, kv_len=2**17, heads=(32, 2), dims=(128, 128), dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ww.attention(q, k, v, backend=kernel_backend)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * q.nbytes
    run(q, k, v, q, backend=kernel_backend)
    assert torch.cuda.max_memory_allocated() - before < 2.2 * k.nbytes
