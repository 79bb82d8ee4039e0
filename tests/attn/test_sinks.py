"""Sinks: logits that join the softmax and carry no value."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison, run
from tests.attn.variants import close_to, inputs, learned, means, ramps, slow_on_a_gpu, thinned


@pytest.mark.usefixtures("either_forward")
def test_a_sink_takes_its_share_and_is_not_scaled(backend, device):
    sinks = torch.tensor([math.log(2)], device=device)
    out, lse = ww.attention(*ramps(device, 3, 3), causal=True, sinks=sinks, scale=7.0, return_lse=True, backend=backend)
    assert means(out) == close_to([0, 1 / 4, 3 / 5])
    assert lse[0, 0].exp().tolist() == close_to([3, 4, 5])


@pytest.mark.parametrize(("q_len", "kv_len"), [(200, 2), (5, 0)])
def test_a_query_that_sees_no_key_has_the_sink_as_its_lse(backend, device, q_len, kv_len):
    sinks, blind = learned(device, 2), q_len - kv_len
    q, k, v = inputs(device, q_len=q_len, kv_len=kv_len, heads=(2, 1))
    out, lse, dq, *_ = assert_right(q, k, v, causal=True, sinks=sinks, through_lse=True, backend=backend)
    assert not out[:, :blind].any()
    assert not dq[:, :blind].any()
    torch.testing.assert_close(lse[0, :, :blind], sinks.detach()[:, None].expand(2, blind))


@thinned("layout", ["thd", "bshd"], interpreter=["thd"])
def test_padding_has_no_sink_but_a_keyless_sequence_has(backend, device, ints, layout):
    seqs = ww.Sequences(lengths=ints([0, 5, 70]), starts=ints([0, 2, 9]))
    kv_seqs = ww.Sequences(lengths=ints([4, 0, 66]))
    q, k, v = poison(*inputs(device, batch=3, q_len=90, heads=(2, 1), layout=layout), seqs, kv_seqs, layout)
    options = {"layout": layout, "seqs": seqs, "kv_seqs": kv_seqs, "sinks": learned(device, 2)}
    lse = assert_right(q, k, v, through_lse=True, backend=backend, **options)[1]
    assert lse.isfinite().sum() == 2 * 75


def test_a_gradient_of_nan_for_the_lse_of_padding_does_not_reach_the_sinks(backend, device, ints):
    seqs = ww.Sequences(lengths=ints([20]))
    q, k, v = inputs(device)
    dlse = torch.randn(1, 2, 33, device=device)
    dlse[..., 20:] = math.nan
    assert all(
        x.isfinite().all() for x in run(q, k, v, v, dlse, seqs=seqs, sinks=learned(device, 2), backend=backend)[2:]
    )


def test_sinks_far_from_the_scores(backend, device):
    sinks = torch.tensor([1e4, -1e4, 200, -math.inf], device=device, requires_grad=True)
    q, k, v = inputs(device, q_len=40, kv_len=33, heads=(4, 2))
    out = assert_right(q, k, v, causal=True, sinks=sinks, through_lse=True, backend=backend)[0]
    assert not out[:, :, 0].any()


@slow_on_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sinks_of_a_half_dtype_and_any_stride(backend, device, dtype):
    sinks = learned(device, 8, dtype=dtype)[1::2]
    assert_right(*inputs(device, heads=(4, 1), dtype=dtype), causal=True, sinks=sinks, backend=backend)


def test_only_the_sinks_need_a_gradient(backend, device):
    q, k, v = inputs(device)
    options = {"causal": True, "sinks": learned(device, 2), "backend": backend}
    ww.attention(q, k, v, **options).backward(v)
    torch.testing.assert_close(options["sinks"].grad, run(q, k, v, v, **options)[5])
