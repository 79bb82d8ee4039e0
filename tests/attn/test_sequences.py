"""Packed and padded sequences. Padding holds NaN throughout."""

import math

import numpy as np
import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, from_bshd, poison, ramp, random_qkv, with_gradients
from warpwave.attn import checks
from warpwave.runtime import queues


def assert_packed_right(device, backend, rows, seqs, kv_rows=None, kv_seqs=None, dims=(32, 32), **options):
    q, k, v = random_qkv(device, q_len=rows, kv_len=kv_rows, heads=(2, 1), dims=dims, layout="thd")
    options |= {"seqs": seqs, "layout": "thd"} | ({"kv_seqs": kv_seqs} if kv_seqs else {})
    return assert_right(*poison(q, k, v, seqs, kv_seqs), backend=backend, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("starts", [None, [0, 1, 2, 4, 8, 12, 14, 15]])
def test_the_examples_of_the_manual(backend, device, ints, causal, starts):
    seqs = ww.Sequences(ints([0, 1, 2, 3, 7, 10, 12, 13, 14]), starts=starts and ints(starts))
    assert_packed_right(device, backend, 16 if starts else 14, seqs, causal=causal)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("starts", [None, [0, 140, 150, 420, 500], [350, 0, 1, 265, 270, 999]], ids=str)
def test_lengths_with_gaps_in_any_order(backend, device, ints, starts, dim):
    seqs = ww.Sequences(lengths=ints([130, 0, 257, 1, 64], torch.int64), starts=starts and ints(starts), max_length=257)
    assert_packed_right(device, backend, 600, seqs, dims=(dim, dim), causal=True, through_lse=True)


def test_padding_changes_no_bit(backend, device, ints):
    seqs = ww.Sequences(lengths=ints([5, 8, 3]), starts=ints([0, 8, 16]))
    dirty = poison(*random_qkv(device, q_len=24, layout="thd"), seqs)
    outs = [
        ww.attention(*x, seqs=seqs, layout="thd", backend=backend) for x in (dirty, [x.nan_to_num() for x in dirty])
    ]
    assert torch.equal(*outs)


def test_an_overflow_stays_in_its_own_sequence(backend, device, ints):
    if backend == "reference" and device != "cpu":
        pytest.skip("a documented limit")
    q, k, v = random_qkv(device, q_len=5, layout="thd")
    v[4] = math.inf
    options = {"layout": "thd", "seqs": ww.Sequences(ints([0, 2, 5]), max_length=np.int64(3)), "backend": backend}
    out, _, *grads = with_gradients(lambda *x: ww.attention(*x, return_lse=True, **options), q, k, v, q)
    assert all(x[:2].isfinite().all() for x in (out, *grads))
    assert out[2:].isinf().all()


def test_queries_without_keys_and_keys_without_queries(backend, device, ints):
    seqs, kv_seqs = ww.Sequences(ints([0, 0, 5, 8])), ww.Sequences(ints([0, 4, 4, 7]))
    out, lse, dq, dk, dv = assert_packed_right(device, backend, 8, seqs, 7, kv_seqs)
    assert lse[:, :5].isneginf().all()
    assert not any(x.any() for x in (out[:5], dq[:5], dk[:4], dv[:4]))


@pytest.mark.parametrize("cu_seqlens", [[0], [0, 0, 0]], ids=str)
def test_nothing_but_padding(backend, device, ints, cu_seqlens):
    assert_packed_right(device, backend, 70, ww.Sequences(ints(cu_seqlens)))


def test_one_query_a_sequence(backend, device, ints):
    kv_seqs = ww.Sequences(ints([0, 1, 1, 131, 200]))
    assert_packed_right(device, backend, 4, ww.Sequences(ints([0, 1, 2, 3, 4])), 200, kv_seqs, causal=True)


@pytest.mark.parametrize(
    ("align", "means"), [("bottom_right", [1.5, 2, 0, 0, 0, 0, 0.5]), ("top_left", [0, 0.5, 0, 0.5, 0.5, 0.5, 0.5])]
)
def test_each_sequence_has_its_own_diagonal(backend, device, ints, align, means):
    q, k, v = (torch.cat(pair, dim=1)[0] for pair in zip(ramp(device, 2, 5), ramp(device, 5, 2), strict=True))
    seqs, kv_seqs = ww.Sequences(ints([0, 2, 7])), ww.Sequences(ints([0, 5, 7]))
    out = ww.attention(q, k, v, layout="thd", seqs=seqs, kv_seqs=kv_seqs, causal=True, align=align, backend=backend)
    assert out[:, 0, 0].tolist() == means


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches(backend, device, ints, layout, side):
    lengths = ints([140, 0, 1, 67])
    seqs = ww.Sequences(lengths=lengths, starts=140 - lengths if side == "left" else None)
    inputs = poison(*random_qkv(device, batch=4, q_len=140, heads=(2, 1), layout=layout), seqs, layout=layout)
    assert_right(*inputs, layout=layout, seqs=seqs, causal=True, backend=backend)


def test_padded_keys_alone(backend, device, ints):
    kv_seqs = ww.Sequences(ints([0, 9, 79]))
    inputs = poison(*random_qkv(device, batch=2, q_len=20, kv_len=90), None, kv_seqs, "bshd")
    assert_right(*inputs, kv_seqs=kv_seqs, backend=backend)


def test_lengths_that_are_a_strided_view(backend, device, ints):
    table = ints([[9, 3, 0], [9, 40, 10], [9, 7, 60]])
    assert_packed_right(device, backend, 70, ww.Sequences(lengths=table[:, 1], starts=table[:, 2]))


def test_more_sequences_than_the_scheduler_reads_at_once(backend, device, ints):
    lengths = [0] * 520
    lengths[3], lengths[511], lengths[512], lengths[519] = 70, 2, 3, 40
    seqs = ww.Sequences(lengths=ints(lengths))
    q, k, v = random_qkv(device, q_len=120, heads=(1, 1), layout="thd")
    q.requires_grad_()  # Else, with fewer queries than sequences, it would be a decode.
    out = ww.attention(q, k, v, layout="thd", seqs=seqs, backend=backend)
    seqs = ww.Sequences(lengths=ints([70, 2, 3, 40]))
    assert torch.equal(out, ww.attention(q, k, v, layout="thd", seqs=seqs, backend=backend))


@pytest.mark.parametrize("layout", ["thd", "bshd"])
@pytest.mark.parametrize(
    "given",
    [
        {"cu_seqlens": [0, 500, 20, 2**31 - 1]},
        {"lengths": [-5, 2**31 - 1, 2**31 - 1]},
        {"lengths": [30, 30, 30], "starts": [-20, 35, 2**31 - 1]},
        {"lengths": [40, 40, 40], "starts": [0, 0, 0]},
    ],
    ids=["totals", "lengths", "starts", "overlap"],
)
def test_wrong_values_that_go_unread_write_nothing_out_of_bounds(backend, device, ints, monkeypatch, layout, given):
    buffers = []

    def guarded(device, shape, dtype):
        if device.type == "meta":  # A GPU's first call is rehearsed there.
            return lambda: torch.empty(shape, dtype=dtype, device=device)
        buffers.append(torch.full((math.prod(shape) + 2 * 8192,), 77, dtype=dtype, device=device))
        return lambda buffer=buffers[-1]: buffer[8192:-8192].view(shape)

    monkeypatch.setattr(checks, "may_read_values", lambda device: False)
    monkeypatch.setattr(queues, "allocator", guarded)
    x = from_bshd(torch.randn(3, 40, 2, 32).to(device, torch.float16), layout).requires_grad_()
    seqs = ww.Sequences(**{name: ints(values) for name, values in given.items()})
    out = ww.attention(x, x, x, layout=layout, seqs=seqs, backend=backend)
    out.backward(torch.ones_like(out))
    assert buffers or backend == "reference"
    assert all(x[:8192].eq(77).all() and x[-8192:].eq(77).all() for x in buffers)
    assert x.grad.shape == x.shape
