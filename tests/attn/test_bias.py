"""An added bias: broadcasting, its gradient, and the values that stand for a mask."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison, ramp, run
from tests.attn.variants import (
    PATTERNS,
    close_to,
    inputs,
    learned,
    means,
    memory_used,
    shape_of,
    slow_on_a_gpu,
    thinned,
)

LOWEST = torch.finfo(torch.float32).min


@thinned("pattern", PATTERNS, gpu=PATTERNS[:16], interpreter=["BHQK", "1HQK", "B11K", "1HQ1", ""])
def test_every_broadcast_and_its_gradient(backend, device, pattern):
    # Through the LSE, since the output does not depend on a bias that is the same for every key.
    q_len, kv_len = (150, 260) if device == "cuda" else (33, 35)
    q, k, v = inputs(device, batch=2, q_len=q_len, kv_len=kv_len, heads=(2, 1))
    bias = learned(device, *shape_of(pattern, 2, 2, q_len, kv_len))
    assert_right(q, k, v, bias=bias, causal=True, through_lse=True, backend=backend)


def assert_causal_right(backend, device, bias):
    q, k, v = inputs(device, q_len=bias.shape[-2], kv_len=bias.shape[-1], heads=(1, 1))
    return assert_right(q, k, v, bias=bias.requires_grad_(), causal=True, through_lse=True, backend=backend)


def test_the_gradient_is_zero_in_tiles_that_are_skipped(backend, device):
    assert not assert_causal_right(backend, device, torch.randn(1, 1, 140, 140, device=device))[5].triu(1).any()


@thinned("view", ["transposed", "shifted", "sliced", "expanded"], gpu=["shifted"], interpreter=["sliced", "expanded"])
def test_any_view(backend, device, view):
    bias = {
        "transposed": lambda: torch.randn(1, 1, 64, 48, device=device).mT,
        "shifted": lambda: torch.randn(48 * 64 + 1, device=device)[1:].view(1, 1, 48, 64),
        "sliced": lambda: torch.randn(1, 1, 99, 131, device=device)[..., 3:99:2, 1:129:2],
        "expanded": lambda: torch.randn(64, device=device).expand(1, 1, 48, 64),
    }[view]()
    assert_causal_right(backend, device, torch.randn(1, 1, 48, 64, device=device))
    assert_causal_right(backend, device, bias)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_lies_at_a_hidden_position_never_matters(backend, device, value):
    bias = torch.randn(1, 1, 70, 70, device=device)
    assert_causal_right(backend, device, bias + torch.full_like(bias, value).triu(1))


@pytest.mark.parametrize("stand_in", [LOWEST, -1e9, -1e30, -math.inf])
def test_whole_leading_tiles_hidden_by_a_large_negative_bias(backend, device, stand_in):
    bias = torch.randn(1, 1, 20, 280, device=device)
    bias[..., :256] = stand_in
    _, _, _, dk, dv, dbias = assert_causal_right(backend, device, bias)
    assert not any(x.any() for x in (dk[:, :256], dv[:, :256], dbias[..., :256]))


@pytest.mark.parametrize("stand_in", [LOWEST, -math.inf])
def test_a_row_that_the_bias_hides_wholly_sees_nothing(backend, device, stand_in):
    bias = torch.randn(1, 1, 70, 70, device=device)
    bias[..., 3::7, :] = stand_in
    out, lse, dq, *_ = assert_causal_right(backend, device, bias)
    assert lse[..., 3::7].isneginf().all()
    assert not out[:, 3::7].any()
    assert not dq[:, 3::7].any()


@pytest.mark.parametrize("stand_in", [-1e9, -1e30])
def test_a_row_of_one_large_finite_bias_is_not_hidden(backend, device, stand_in):
    q, k, v = ramp(device, 5, 70, dim=64)
    bias = torch.full((1, 1, 5, 70), stand_in, device=device, requires_grad=True)
    out, lse, *grads = run(q, k, v, q + 1, torch.ones(1, 1, 5, device=device), bias=bias, causal=True, backend=backend)
    assert means(out) == close_to([32.5, 33, 33.5, 34, 34.5])
    assert lse.flatten().tolist() == close_to([stand_in] * 5)
    assert all(x.isfinite().all() for x in grads)


@thinned("dtype", [torch.float32, torch.bfloat16, torch.float16], gpu=[], interpreter=[torch.float32])
def test_the_lowest_number_of_the_bias_dtype_masks_whatever_a_mod_makes_of_it(backend, device, dtype):
    q, k, v = ramp(device, 2, 200, dtype=torch.float16 if backend == "hopper" else torch.float32)
    bias = torch.zeros(2, 200, dtype=dtype, device=device)
    bias[0, :128] = bias[1] = torch.finfo(dtype).min
    for score_mod in (None, lambda score, b, h, q_idx, kv_idx: torch.tanh(score)):
        out, lse, _, _, dv = run(q, k, v, q + 1, bias=bias, score_mod=score_mod, backend=backend)
        assert means(out) == close_to([163.5, 0], q.dtype)
        assert lse.flatten().tolist() == close_to([math.log(72), -math.inf])
        assert not dv[:, :128].any()


@slow_on_a_gpu
@pytest.mark.usefixtures("either_forward")
def test_the_lowest_float16_is_a_plain_number_in_float32(backend, device):
    bias = torch.full((4,), torch.finfo(torch.float16).min, device=device)
    assert means(ww.attention(*ramp(device, 1, 4), bias=bias, backend=backend)) == close_to([1.5])


@thinned("pattern", ["BHQK", "1HQK", "B11K"], gpu=[], interpreter=["BHQK"])
def test_packed_sequences_index_it_by_number_and_position(backend, device, ints, pattern):
    seqs, kv_seqs = ww.Sequences(ints([0, 5, 5, 45])), ww.Sequences(lengths=ints([66, 3, 20]), starts=ints([30, 0, 5]))
    q, k, v = poison(*inputs(device, q_len=50, kv_len=100, layout="thd"), seqs, kv_seqs)
    bias = torch.randn(shape_of(pattern, 3, 2, 40, 66), device=device)
    if pattern == "BHQK":
        bias[0, :, 5:] = bias[1] = bias[2, ..., 20:] = math.nan
    assert_right(q, k, v, layout="thd", seqs=seqs, kv_seqs=kv_seqs, bias=bias.requires_grad_(), backend=backend)


def test_only_the_bias_needs_a_gradient(backend, device):
    q, k, v = inputs(device)
    bias, dlse = learned(device, 1, 2, 33, 33), torch.randn(1, 2, 33, device=device)
    options = {"causal": True, "bias": bias, "backend": backend}
    torch.autograd.backward(ww.attention(q, k, v, return_lse=True, **options), (v, dlse))
    torch.testing.assert_close(bias.grad, run(q, k, v, v, dlse, **options)[5])


@pytest.mark.real_buffers
@pytest.mark.parametrize("pattern", ["1H1K", "11QK"])
def test_a_broadcast_bias_is_not_expanded(backend, device, pattern):
    if device == "cpu" and (backend, pattern) != ("reference", "1H1K"):
        pytest.skip("the interpreter is too slow at a size that would tell")
    batch, heads, length = (4, 16, 4096) if device == "cuda" else (1, 2, 2048)
    q, k, v = inputs(device, batch=batch, q_len=length, heads=(heads, 1))
    bias, dlse = learned(device, *shape_of(pattern, batch, heads, length, length)), q[..., 0].mT.float()
    used = memory_used(device, lambda: run(q, k, v, q, dlse, bias=bias, causal=True, backend=backend))
    assert 0 < used < batch * heads * length**2 * q.element_size()


@pytest.mark.gpu
def test_a_bias_whose_offsets_pass_2_to_the_31(kernel_backend):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB free")
    bias = torch.empty(2**31 + 2**26, device="cuda").as_strided((1, 1, 65, 70), (0, 0, 2**25, 1)).normal_()
    assert_causal_right(kernel_backend, "cuda", bias)
    del bias
    torch.cuda.empty_cache()
