"""What only a card can show of the variants: compiles, graphs, host reads, and grids larger than the card."""

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Blocks, assert_right, run
from tests.attn.variants import document_ids, inputs, learned, learned_gated, same_document, wavy

pytestmark = pytest.mark.gpu


def everything(length, batch=2, heads=4):
    """Fresh functions and values at each call. Every number in them follows the length."""
    return {
        "window": (length // 2 + 16, length % 5),
        "softcap": 3.0 + length,
        "alibi": torch.rand(heads, device="cuda") / length,
        "bias": learned("cuda", batch, heads, length, length),
        "sinks": learned("cuda", heads),
        "dropout": 0.1 + length % 7 / 10,
        "score_mod": learned_gated("cuda", heads),
        "mask": same_document(document_ids("cuda", length // 3, length - length // 3)),
    }


def seeded_run(tensors, backend, options):
    torch.manual_seed(1)
    return run(*tensors, tensors[0], backend=backend, **options)


def assert_all_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-3 * b.abs().max().item())


@pytest.fixture
def compiles(monkeypatch):
    """The name of each kernel that is compiled, or fetched from Triton's cache on disk."""
    from triton import knobs

    names = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **what: names.append(what["src"].name))
    return names


def test_new_values_lengths_and_fresh_functions_compile_nothing(kernel_backend, compiles):
    # An axis of size 1 broadcasts, which is another kind of call; 16 and its multiples are special to Triton.
    def sweep(lengths):
        for length in lengths:
            batch, heads = length % 3 + 2, 2 * (length % 4 + 2)
            tensors = inputs("cuda", batch=batch, q_len=length, heads=(heads, 2))
            seeded_run(tensors, kernel_backend, everything(length, batch, heads))

    sweep([5, 16])
    compiles.clear()
    sweep([*range(2, 201), 256, 1024])
    assert not compiles


def test_new_numbers_in_a_mod_compile_nothing_but_a_new_function_does(kernel_backend, compiles):
    def attend(amount, period):
        mask = lambda b, h, q_idx, kv_idx: (q_idx + kv_idx) % period != 1  # noqa: E731
        return ww.attention(
            *inputs("cuda", q_len=period + 5), score_mod=wavy(amount), mask=mask, backend=kernel_backend
        )

    attend(0.3, 3)
    assert compiles
    compiles.clear()
    for amount, period in ((0.0, 1), (1.0, 2), (-2.5, 16), (0.1, 4096)):
        attend(amount, period)
    assert not compiles


def test_more_tiles_than_multiprocessors(kernel_backend):
    options = everything(700, 3, 12)
    options["mask"] = Blocks(options["mask"], None, None, 700, 700)
    assert_right(*inputs("cuda", batch=3, q_len=700, heads=(12, 4)), backend=kernel_backend, **options)


def test_nothing_is_read_on_the_host(backend):
    tensors, options = inputs("cuda", batch=2, q_len=200, heads=(4, 2)), everything(200)
    wanted = seeded_run(tensors, backend, options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = seeded_run(tensors, backend, options)
        ww.block_mask(options["mask"], None, None, 200, 200, device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_close(got, wanted)


def test_a_graph_replays_with_new_captured_values(backend):
    tensors, ids = inputs("cuda", batch=2, q_len=400, heads=(4, 2)), document_ids("cuda", 130, 270)
    options = everything(400) | {"mask": same_document(ids)}
    seeded_run(tensors, backend, options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(*tensors, tensors[0], backend=backend, **options)
    for lengths in ([400], [3, 290, 107]):
        ids.copy_(document_ids("cuda", *lengths))
        for x in (options["bias"], options["sinks"], *options["score_mod"].tensors):
            x.detach().normal_()
        torch.manual_seed(1)
        graph.replay()
        assert_all_close(captured, seeded_run(tensors, backend, options))
