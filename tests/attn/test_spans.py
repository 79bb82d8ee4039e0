"""`KeySpans`, and the tiles that it and windows let a kernel skip."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison, ramp, random_qkv, with_gradients


def documents(device, *lengths):
    """Causal within each document."""
    lengths = torch.tensor(lengths, device=device)
    first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)[None].int()
    return ww.KeySpans(first, torch.arange(1, first.shape[1] + 1, device=device, dtype=torch.int32)[None])


@pytest.mark.usefixtures("either_forward")
def test_a_query_sees_its_span_of_valid_keys(backend, device, ints):
    spans = ww.KeySpans(ints([[0, 2, 4, -9, 5]]), ints([[2, 5, 4, 99, 1]]), ints([[1, 1, 1, 0, 1, 1]], torch.bool))
    out, lse = ww.attention(*ramp(device, 5, 6), mask=spans, return_lse=True, backend=backend)
    torch.testing.assert_close(out[0, :, 0, 0], out.new_tensor([0.5, 3, 0, 2.4, 0]))
    torch.testing.assert_close(lse[0, 0].exp(), lse.new_tensor([2, 2, 0, 5, 0]))


@pytest.mark.parametrize("dim", [64, 128])
def test_documents_shared_by_the_batch(backend, device, dim):
    q, k, v = random_qkv(device, batch=2, q_len=500, heads=(1, 1), dims=(dim, dim), dtype=torch.bfloat16)
    assert_right(q, k, v, mask=documents(device, 7, 400, 1, 92), backend=backend)


@pytest.mark.parametrize("pattern", ["left", "right", "hole", "scattered", "none"])
def test_invalid_keys(backend, device, pattern):
    j = torch.arange(400, device=device)[None]
    valid = {"left": j >= 150, "right": j < 130, "hole": (j < 20) | (j > 280), "scattered": j % 3 > 0, "none": j < 0}[
        pattern
    ]
    everything = torch.full((1, 140), 400, dtype=torch.int32, device=device)
    q, k, v = random_qkv(device, q_len=140, kv_len=400, heads=(1, 1))
    assert_right(q, k, v, mask=ww.KeySpans(everything * 0, everything, valid), backend=backend)


def test_spans_in_no_order_inside_a_window(backend, device):
    table = torch.randint(-20, 300, (2, 3, 260), device=device)
    spans = ww.KeySpans(table[:, 0, ::2], table[:, 1, 1::2], table[:, 2])
    q, k, v = random_qkv(device, batch=2, q_len=130, kv_len=260, heads=(2, 1))
    assert_right(q, k, v, mask=spans, window=(100, 20), through_lse=True, backend=backend)


def test_one_blind_query_among_those_that_see_everything(backend, device):
    end = torch.full((1, 300), 260, dtype=torch.int32, device=device)
    end[0, 150] = 0
    assert_right(
        *random_qkv(device, q_len=300, kv_len=260, heads=(1, 1)), mask=ww.KeySpans(end * 0, end), backend=backend
    )


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_spans_count_from_each_sequences_start(backend, device, ints, layout):
    seqs = ww.Sequences(lengths=ints([70, 0, 20]), starts=ints([30, 0, 3]))
    first = torch.randint(0, 10, (3, 70), device=device, dtype=torch.int32)
    spans = ww.KeySpans(first, first + 40, torch.rand(3, 70, device=device) > 0.2)
    inputs = poison(*random_qkv(device, batch=3, q_len=100, layout=layout), seqs, layout=layout)
    assert_right(*inputs, layout=layout, seqs=seqs, mask=spans, backend=backend)


@pytest.mark.parametrize("how", ["window", "spans", "valid"])
def test_hidden_tiles_are_never_read(kernel_backend, device, how):
    # NaN in a tile that is merely masked would reach the results as 0 * NaN.
    q, k, v = random_qkv(device, q_len=64, kv_len=1024, heads=(1, 1))
    k[:, :256], v[:, :256], k[:, 768:], v[:, 768:] = (math.nan,) * 4
    j, each = torch.arange(1024, device=device)[None], torch.ones(1, 64, dtype=torch.int32, device=device)
    options = {
        "window": {"window": (100, 0), "causal": True},
        "spans": {"mask": ww.KeySpans(each * 300, each * 700)},
        "valid": {"mask": ww.KeySpans(each * 0, each * 1024, (j >= 300) & (j < 700))},
    }[how]
    if how == "window":
        k, v = k[:, :700], v[:, :700]
    results = with_gradients(
        lambda *x: ww.attention(*x, return_lse=True, backend=kernel_backend, **options), q, k, v, q
    )
    assert all(x.isfinite().all() for x in results)
