"""What only a card can show: graphs, streams, threads, compiles, overlapping launches and big tensors."""

import concurrent.futures

import pytest
import torch

import warpwave as ww
from tests.attn.test_gpu import memory_is_given_back, needs_gib  # noqa: F401
from tests.attn.test_variant_gpu import compiles  # noqa: F401
from tests.quant.layers import assert_accurate, random_layer
from tests.quant.memory import peak_bytes

pytestmark = pytest.mark.gpu


def randn(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def both_ways(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    return out.detach(), *torch.autograd.grad(out, x, out.detach())


def big_layer(inputs, outputs, backend, shuffled=False):
    """Made on the card. It about keeps the size of x."""
    groups = inputs // 128
    words = torch.randint(-(2**31), 2**31, (inputs // 8, outputs), device="cuda").int()
    zeros = torch.full((groups, outputs // 8), 0x78787878, dtype=torch.int32, device="cuda")
    scales = ((torch.rand(groups, outputs, device="cuda") + 0.5) / (4.8 * inputs**0.5)).half()
    g_idx = (torch.randperm if shuffled else torch.arange)(inputs, device="cuda").int() // 128
    return ww.QuantLinear.from_gptq(words, zeros, scales, g_idx, format="gptq_v2", backend=backend)


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def test_a_graph_replays_with_new_values(made, row_counts):
    for rows in row_counts:
        x = randn(rows, 256)
        graph, results = captured(lambda x=x: both_ways(made.layer, x))
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert all(map(torch.equal, results, both_ways(made.layer, x)))


def test_compiled_with_cuda_graphs(kernel_backend, made):
    torch._dynamo.reset()
    compiled = torch.compile(made.layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = randn(3, 256)
        assert torch.equal(compiled(x), made.layer(x))


def test_nothing_is_read_on_the_host(made, row_counts):
    xs = [randn(rows, 256) for rows in row_counts]
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [both_ways(made.layer, x)[0] for x in xs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for x, out in zip(xs, outs, strict=True):
        assert_accurate(out, x, made.weights, made.bias)


def test_a_side_stream_behind_a_long_kernel(made, row_counts):
    for rows in row_counts:
        x = randn(rows, 256)
        wanted, late = both_ways(made.layer, x), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            got = both_ways(made.layer, late.copy_(x))
        torch.cuda.synchronize()
        assert all(map(torch.equal, got, wanted))


def test_streams_share_no_scratch(kernel_backend, row_counts):
    layer, streams = big_layer(4096, 256, kernel_backend, shuffled=True), [torch.cuda.Stream() for _ in range(4)]
    for rows in row_counts:
        xs, got = [randn(rows, 4096) for _ in streams], []
        wanted = [layer(x) for x in xs]
        torch.cuda.synchronize()
        for stream, x in zip(streams, xs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)
                got.append([layer(x) for _ in range(10)])
        torch.cuda.synchronize()
        assert all(torch.equal(out, one) for outs, one in zip(got, wanted, strict=True) for out in outs)


def test_first_calls_from_several_threads_equal_later_ones(kernel_backend, where, row_counts):
    layer = random_layer(2048, 72, group_size=512, order="shuffled", **where).layer  # No other test has compiled it.
    xs = [randn(rows, 2048) for rows in row_counts[:2]]

    def run(_):
        return [result for x in xs for result in both_ways(layer, x)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(run, range(4)))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # A new thread, with no compile to give it a context.
        later = pool.submit(run, 0).result()
    assert all(all(map(torch.equal, first, later)) for first in firsts)


def test_tensors_on_another_gpu_than_the_current_one(backend, row_counts):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    made = random_layer(256, 48, order="shuffled", device="cuda:1", backend=backend)
    for rows in row_counts:
        x = randn(rows, 256).to("cuda:1")
        assert_accurate(made.layer(x), x, made.weights)
    assert torch.cuda.current_device() == 0


def test_20_runs_are_equal_bit_for_bit(backend, row_counts):
    layer = big_layer(4096, 64, backend)
    for rows in row_counts:
        x = randn(rows, 4096)
        first, *rest = (both_ways(layer, x) for _ in range(20))
        assert all(all(map(torch.equal, first, again)) for again in rest)


def test_no_row_count_compiles_anew(kernel_backend, compiles):  # noqa: F811
    layer = big_layer(1024, 256, kernel_backend, shuffled=True)
    for rows in range(1, 201):
        both_ways(layer, randn(rows, 1024))
    assert len(compiles) <= 10
    compiles.clear()
    for rows in (*range(201, 401), 2048, 5000):
        both_ways(layer, randn(rows, 1024))
    assert not compiles
    random_layer(768, 8, group_size=384, device="cuda", backend=kernel_backend).layer(randn(1, 768))
    assert compiles


@pytest.mark.real_buffers
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_long_chain_of_dependent_layers_equals_one_at_a_time(kernel_backend, row_counts, shuffled):
    # A launch may start before the last has ended, and the allocator hands it the memory that the last is reading.
    widths = [(4096, 256), (256, 4096), (4096, 4096), (4096, 1024), (1024, 1024), (1024, 4096)]
    layers = [big_layer(*sizes, kernel_backend, shuffled) for sizes in widths] * 8

    def chain(x, between=lambda: None):
        for i, layer in enumerate(layers):
            x = layer(x) if i % 7 else layer(x.neg())
            between()
        return x

    for rows in row_counts:
        x = randn(rows, 4096)
        graph, result = captured(lambda x=x: chain(x))
        for _ in range(5):
            wanted = chain(x.normal_(), torch.cuda.synchronize)
            assert wanted.isfinite().all()
            assert wanted.any()
            graph.replay()
            assert torch.equal(result, wanted), f"{rows} rows in a graph"
            torch.cuda._sleep(10_000_000)  # So that the launches queue up.
            assert torch.equal(chain(x), wanted), f"{rows} rows"


@pytest.mark.real_buffers
def test_weights_written_just_before_a_call_are_the_ones_it_reads(kernel_backend, row_counts):
    layer, *others = (big_layer(4096, 4096, kernel_backend, shuffled=True) for _ in range(3))

    def offloaded(x):
        for other in others:
            for own, theirs in zip(layer.buffers(), other.buffers(), strict=True):
                torch.add(theirs, 0, out=own)
            x = layer(x)
        return x

    for rows in row_counts:
        x = randn(rows, 4096)
        graph, result = captured(lambda x=x: offloaded(x))
        graph.replay()
        assert torch.equal(result, others[1](others[0](x)))


@pytest.mark.parametrize(
    ("inputs", "outputs", "shuffled"),
    [
        (4096, 6144, False),
        (4096, 28672, True),
        (14336, 4096, True),
        (28672, 8192, False),
        (896, 4864, False),
        (53248, 512, True),  # A row of x is too long for shared memory.
    ],
)
def test_the_projections_of_real_models(kernel_backend, row_classes, inputs, outputs, shuffled):
    layer = big_layer(inputs, outputs, kernel_backend, shuffled)
    weights = layer.dequantize().double()
    for rows in sorted({*(most for _, most in row_classes()), 384, 1000}):
        x = randn(rows, inputs).bfloat16()
        out, dx = both_ways(layer, x)
        assert_accurate(out, x, weights)
    assert_accurate(dx, out, weights.T, times=3)


@pytest.mark.real_buffers
def test_scratch_is_at_most_one_layer_in_16_bits(backend, row_counts):
    layer = big_layer(4096, 4096, backend, shuffled=True)
    for rows in row_counts:
        x = randn(rows, 4096)
        assert peak_bytes(lambda x=x: both_ways(layer, x), "cuda") <= 4096 * 4096 * 2 + 4 * x.nbytes + 2**20


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 8192), (8192, 128)])
def test_x_and_results_past_2_to_the_31_elements(kernel_backend, inputs, outputs):
    needs_gib(24)
    layer, x = big_layer(inputs, outputs, kernel_backend, shuffled=inputs > 128), randn(2**18 + 70, inputs)
    (out, dx), weights = both_ways(layer, x), layer.dequantize().double()
    for some in (slice(100), slice(2**17 - 50, 2**17 + 50), slice(-140, None)):
        assert_accurate(out[some], x[some], weights)
        assert_accurate(dx[some], out[some], weights.T, times=3)


def test_rows_of_x_that_lie_past_2_to_the_31(kernel_backend, where):
    needs_gib(10)
    made = random_layer(256, 48, **where)
    x = torch.empty(5, 2**29 + 8, dtype=torch.float16, device="cuda")[:, :256].normal_()
    assert_accurate(made.layer(x), x, made.weights)
