"""`attention` takes the decode kernel when queries are few and no gradient is needed."""

import random

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, assert_within_contract, eager, poison, random_qkv
from tests.attn.variants import DIMS, rotary_tables

pytestmark = pytest.mark.parametrize("backend", ["portable"], indirect=True)


def inputs(device, **shape):
    return random_qkv(device, **{"batch": 2, "q_len": 1, "kv_len": 300, "heads": (2, 1), "dims": DIMS, **shape})


@pytest.fixture
def assert_decodes_right(backend, launched):
    def check(q, k, v, deterministic=False, **options):
        settings = {"backend": backend, "deterministic": deterministic}
        assert ww.explain(q, k, v, **settings, **options).tiles.keys() == {"decode"}
        launched.clear()
        got = ww.attention(q, k, v, return_lse=True, **settings, **options)
        assert "portable_decode" in launched
        exact, in_dtype = eager(q.double(), k.double(), v.double(), **options), eager(q, k, v, **options)
        for results in zip(("out", "lse"), got, exact, in_dtype, strict=True):
            assert_within_contract(*results, q.dtype)
        assert got[0].is_contiguous()

    return check


@pytest.mark.parametrize(("layout", "q_len"), [("bshd", 1), ("bhsd", 3), ("sbhd", 2)])
def test_padded_layouts(device, assert_decodes_right, layout, q_len):
    assert_decodes_right(*inputs(device, q_len=q_len, heads=(4, 2), layout=layout), layout=layout, causal=True)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 300), (5, 2)])
def test_windows_and_alignments(device, assert_decodes_right, align, q_len, kv_len):
    assert_decodes_right(*inputs(device, q_len=q_len, kv_len=kv_len), align=align, window=(270, 1))


def sequences(form, lengths, gaps, ints):
    """`gaps` are the starts, for the forms that have them."""
    totals = ints([sum(lengths[:i]) for i in range(len(lengths) + 1)])
    starts = ints(gaps) if form.endswith("starts") else None
    return (
        ww.Sequences(totals, starts=starts)
        if form.startswith("cu")
        else ww.Sequences(lengths=ints(lengths), starts=starts)
    )


FORMS = ["cu_seqlens", "lengths", "cu_seqlens and starts", "lengths and starts"]


@pytest.mark.parametrize("form", FORMS)
def test_packed_sequences_of_one_query(device, ints, assert_decodes_right, form):
    seqs = sequences(form, [1, 0, 1, 1], [3, 0, 0, 1], ints)
    kv_seqs = sequences(form, [290, 7, 0, 65], [100, 0, 9, 20], ints)
    tensors = poison(*inputs(device, batch=1, q_len=4, kv_len=400, layout="thd"), seqs, kv_seqs)
    assert_decodes_right(*tensors, layout="thd", seqs=seqs, kv_seqs=kv_seqs, causal=True)


@pytest.mark.parametrize(("layout", "form"), [("bshd", FORMS[0]), ("sbhd", FORMS[3])])
def test_padded_sequences(device, ints, assert_decodes_right, layout, form):
    seqs, kv_seqs = sequences(form, [2, 0, 3], [1, 2, 0], ints), sequences(form, [270, 7, 0], [30, 0, 9], ints)
    tensors = poison(*inputs(device, batch=3, q_len=3, layout=layout), seqs, kv_seqs, layout)
    assert_decodes_right(*tensors, layout=layout, seqs=seqs, kv_seqs=kv_seqs, causal=True)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_packed_queries_may_be_spread_unevenly(device, ints, assert_decodes_right, seed, deterministic):
    rng = random.Random(seed)
    q_lengths = rng.sample([9, 1, 1, 2, *[0] * 9], 13)
    kv_lengths = [rng.choice([0, 3, 70, 600][2 * (n > 1) :]) if n else rng.choice([0, 5]) for n in q_lengths]
    seqs, kv_seqs = (sequences("cu_seqlens", x, None, ints) for x in (q_lengths, kv_lengths))
    tensors = inputs(device, batch=1, q_len=13, kv_len=sum(kv_lengths) + 1000, layout="thd")
    assert_decodes_right(*tensors, deterministic, layout="thd", seqs=seqs, kv_seqs=kv_seqs, causal=True)


def test_key_spans(device, ints, assert_decodes_right):
    valid = torch.rand(3, 300, device=device) < 0.7
    mask = ww.KeySpans(ints([[-5, 200], [130, 70], [9, 9]]), ints([[3, 999], [131, 60], [9, 0]]), valid)
    assert_decodes_right(*inputs(device, batch=3, q_len=2), mask=mask)


def test_bias_and_sinks(device, assert_decodes_right):
    bias = torch.randn(2, 2, 3, 300, device=device)
    bias[0, :, :, :128] = bias[1, 0, 1] = torch.finfo(bias.dtype).min
    assert_decodes_right(*inputs(device, q_len=3), bias=bias, sinks=torch.randn(2, device=device))


def test_a_mask_that_can_skip_blocks_stays_on_the_forward(backend, device):
    for mask in (torch.rand(2, 1, 1, 300, device=device) < 0.7, lambda b, h, i, j: j % 3 == 0):
        assert "forward" in ww.explain(*inputs(device), mask=mask, backend=backend).tiles


@pytest.mark.parametrize("kv_lengths", [(700, 3), (70, 900)], ids=str)
def test_a_chunk_among_empty_sequences_is_shared_out_by_its_queries(device, ints, assert_decodes_right, kv_lengths):
    seqs, kv_seqs = (sequences("cu_seqlens", [*x, *[0] * 42], None, ints) for x in ((43, 1), kv_lengths))
    tensors = inputs(device, batch=1, q_len=44, kv_len=sum(kv_lengths) + 3000, layout="thd")
    assert_decodes_right(*tensors, layout="thd", seqs=seqs, kv_seqs=kv_seqs, causal=True)


def test_rotary(device, assert_decodes_right):
    assert_decodes_right(*inputs(device, q_len=3), rotary=rotary_tables(device, 300, 48), causal=True)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("oldest", [250, 299, 1000])
def test_a_band_that_the_window_may_leave_empty(device, assert_decodes_right, oldest, deterministic):
    """Mods get the plain index of a query, here 0 or 1."""
    mask = lambda b, h, q_idx, kv_idx: kv_idx - q_idx >= oldest  # noqa: E731
    assert_decodes_right(*inputs(device, q_len=2), deterministic, mask=mask, causal=True)


def test_misaligned_keys_after_aligned_ones(device, assert_decodes_right):
    q, k, v = inputs(device)
    assert_decodes_right(q, k, v, causal=True)
    assert_decodes_right(*(x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in (q, k, v)), causal=True)


def test_large_scores(backend, device):
    q, k, v = inputs(device)
    k = torch.zeros_like(k).index_fill(1, torch.tensor([280], device=device), 200)
    out = ww.attention(q * 0 + 200, k, v, causal=True, backend=backend)
    assert torch.equal(out, v[:, 280:281].expand_as(out))


@pytest.mark.parametrize("learned", ["q", "k", "v", "sinks"])
def test_a_call_that_needs_a_gradient_does_not_decode(backend, device, learned):
    tensors = dict(zip("qkv", inputs(device), strict=True)) | {"sinks": torch.randn(2, device=device)}
    tensors[learned].requires_grad_()
    assert "forward" in ww.explain(**tensors, backend=backend).tiles
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert "decode" in ww.explain(**tensors, backend=backend).tiles


def test_dropout_and_many_queries_do_not_decode(backend, device):
    assert "decode" in ww.explain(*inputs(device, q_len=16), backend=backend).tiles
    assert "forward" in ww.explain(*inputs(device, q_len=17), backend=backend).tiles
    assert "forward" in ww.explain(*inputs(device), dropout=0.1, backend=backend).tiles


def test_gradients_after_a_decode_of_the_same_shapes(backend, device, launched):
    q, k, v = inputs(device, kv_len=70)
    ww.attention(q, k, v, causal=True, backend=backend)
    launched.clear()
    assert_right(q, k, v, causal=True, backend=backend)
    assert "portable_decode" not in launched


@pytest.mark.real_buffers
def test_compiled_code_decodes(backend, device, launched):
    torch._dynamo.reset()
    q, k, v = inputs(device)
    out = torch.compile(ww.attention, fullgraph=True, backend="aot_eager")(q, k, v, causal=True, backend=backend)
    assert "portable_decode" in launched
    assert torch.equal(out, ww.attention(q, k, v, causal=True, backend=backend))


@pytest.mark.slow
@pytest.mark.real_buffers
def test_a_gradient_that_vmap_hides_is_still_right(backend, device):
    q, k, v = inputs(device, kv_len=70)
    queries = torch.stack([q, -q]).requires_grad_()

    def attend(q):
        return ww.attention(q, k, v, causal=True, backend=backend)

    mapped, looped = torch.vmap(attend)(queries), torch.stack([attend(q) for q in queries])
    grads = (torch.autograd.grad(out.sum(), queries) for out in (mapped, looped))
    torch.testing.assert_close(*grads, rtol=2e-3, atol=1e-3)


@pytest.mark.gpu
def test_the_default_backend_of_a_gpu_decodes(backend, device, launched):
    ww.attention(*inputs(device), causal=True)
    assert launched[0] == "portable_decode"
