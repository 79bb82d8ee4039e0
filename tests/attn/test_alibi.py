"""ALiBi: a penalty that grows with the distance from each sequence's own diagonal."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison
from tests.attn.variants import close_to, inputs, means, ramps, slow_on_a_gpu, thinned


def slopes(device, *shape):
    return 2.0 ** -torch.arange(2.0, 2 + math.prod(shape), device=device).view(shape)


@pytest.mark.usefixtures("either_forward")
def test_a_slope_of_ln_2_halves_the_weight_at_each_step(backend, device):
    alibi = torch.full((1,), math.log(2), device=device)
    out, lse = ww.attention(*ramps(device, 2, 2), causal=True, alibi=alibi, return_lse=True, backend=backend)
    assert means(out) == close_to([0, 2 / 3])
    assert lse[0, 0].exp().tolist() == close_to([1, 1.5])


@thinned("align", ["bottom_right", "top_left"], interpreter=["bottom_right"])
def test_both_sides_of_the_diagonal_with_slopes_for_each_batch_row(backend, device, align):
    for q_len, kv_len in ((40, 130), (70, 33)):
        q, k, v = inputs(device, batch=2, q_len=q_len, kv_len=kv_len, heads=(2, 1))
        assert_right(q, k, v, alibi=slopes(device, 2, 2), align=align, window=(99, 99), backend=backend)


def test_steps_after_a_prefill_are_rows_of_one_causal_call(backend, device):
    q, k, v = inputs(device, q_len=40)
    options = {"causal": True, "alibi": slopes(device, 2), "backend": backend}
    whole = assert_right(q, k, v, **options)[0]
    ends = range(33, 41)
    steps = [ww.attention(q[:, (0 if end == 33 else end - 1) : end], k[:, :end], v[:, :end], **options) for end in ends]
    torch.testing.assert_close(torch.cat(steps, dim=1), whole, rtol=1e-3, atol=1e-3)


def test_distances_stay_exact_far_from_the_start(backend, device):
    # A penalty of slope * kv_idx gives the same softmax, but another LSE, and has lost its low bits by here.
    q, k, v = inputs(device, q_len=8, kv_len=4104 if device == "cuda" else 1100, heads=(1, 1))
    assert_right(q, k, v, causal=True, alibi=torch.tensor([0.7], device=device), backend=backend)


def test_a_negative_slope_on_a_ragged_tile(backend, device):
    # Rows past the end have the largest scores of all, and no LSE to bring them down.
    assert_right(*inputs(device, q_len=129, heads=(1, 1)), causal=True, alibi=-4 * slopes(device, 1), backend=backend)


@slow_on_a_gpu
def test_each_packed_sequence_has_its_own_slopes_and_diagonal(backend, device, ints):
    seqs, kv_seqs = ww.Sequences(ints([0, 5, 5, 75])), ww.Sequences(lengths=ints([66, 3, 20]), starts=ints([30, 0, 5]))
    q, k, v = poison(*inputs(device, q_len=80, kv_len=100, layout="thd"), seqs, kv_seqs)
    assert_right(q, k, v, layout="thd", seqs=seqs, kv_seqs=kv_seqs, alibi=slopes(device, 3, 2), backend=backend)


@slow_on_a_gpu
@pytest.mark.parametrize("form", ["strided", "expanded", "bfloat16"])
def test_slopes_in_other_forms(backend, device, form):
    alibi = {
        "strided": slopes(device, 2, 4)[:, 1::2],
        "expanded": slopes(device, 2).expand(2, 2),
        "bfloat16": slopes(device, 2).bfloat16(),
    }[form]
    assert_right(*inputs(device, batch=2, q_len=20), causal=True, alibi=alibi, backend=backend)


@slow_on_a_gpu
@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_slopes_that_require_a_gradient_get_one(backend, device, shape):
    alibi = slopes(device, *shape).requires_grad_()
    assert len(assert_right(*inputs(device, batch=2, q_len=20), causal=True, alibi=alibi, backend=backend)) == 6
