"""Sequences that fill their batch rows."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, assert_within_contract, eager, ramp, random_qkv, with_gradients


def serves(backend, dims=(32, 32), dtype=torch.float16):
    if backend == "hopper" and (dtype == torch.float32 or any(dim % 8 or dim > 256 for dim in dims)):
        pytest.skip("hopper declines this; see test_plan.py")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_dtype_and_tuned_head_dim(backend, device, dtype, causal, dim):
    serves(backend, (dim, dim), dtype)
    batch, length = (3, 777) if device == "cuda" else (1, 97)
    q, k, v = random_qkv(device, batch=batch, q_len=length, heads=(2, 1), dims=(dim, dim), dtype=dtype)
    assert_right(q, k, v, causal=causal, backend=backend)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
def test_each_padded_layout(backend, device, layout):
    q, k, v = random_qkv(device, batch=3, q_len=35, kv_len=70, heads=(4, 2), layout=layout)
    assert_right(q, k, v, layout=layout, causal=True, backend=backend)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (1, 129), (129, 1), (64, 128), (193, 63), (128, 257)])
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_lengths_around_tile_edges(backend, device, q_len, kv_len, align):
    q, k, v = random_qkv(device, q_len=q_len, kv_len=kv_len, heads=(1, 1))
    assert_right(q, k, v, causal=True, align=align, backend=backend)


@pytest.mark.parametrize("window", [(0, 0), (5, 3), (130, 0), (None, 40), (70, None), (10**12, 10**12)])
def test_windows(backend, device, window):
    q, k, v = random_qkv(device, q_len=200, kv_len=270, heads=(1, 1))
    assert_right(q, k, v, window=window, backend=backend)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "options", "means"),
    [
        (2, 5, {"causal": True}, [1.5, 2]),
        (2, 5, {"causal": True, "align": "top_left"}, [0, 0.5]),
        (5, 2, {"causal": True}, [0, 0, 0, 0, 0.5]),
        (2, 6, {"window": (2, 1)}, [3.5, 4]),
        (2, 6, {"window": (2, 1), "causal": True}, [3, 4]),
    ],
)
@pytest.mark.usefixtures("either_forward")
def test_the_diagonal_lies_where_the_manual_says(backend, device, q_len, kv_len, options, means):
    out = ww.attention(*ramp(device, q_len, kv_len), backend=backend, **options)
    assert out[0, :, 0, 0].tolist() == means


def test_queries_that_see_no_key_give_zeros(backend, device):
    out, lse, dq, _, _ = assert_right(
        *random_qkv(device, q_len=300, kv_len=2), causal=True, through_lse=True, backend=backend
    )
    assert not out[:, :298].any()
    assert not dq[:, :298].any()
    assert lse[:, :, :298].isneginf().all()


@pytest.mark.parametrize("shape", [{"batch": 0}, {"q_len": 0, "kv_len": 5}, {"kv_len": 0}, {"heads": (0, 2)}], ids=str)
def test_empty_tensors(backend, device, shape):
    q, k, v = random_qkv(device, **shape)
    out, lse, *grads = with_gradients(lambda *x: ww.attention(*x, return_lse=True, backend=backend), q, k, v, q)
    assert out.shape == q.shape
    assert lse.shape == (q.shape[0], q.shape[2], q.shape[1])
    assert lse.isneginf().all()
    assert [x.shape for x in grads] == [q.shape, k.shape, v.shape]
    assert not any(x.any() for x in (out, *grads))


@pytest.mark.parametrize("heads", [(7, 1), (10, 2), (32, 2)])
@pytest.mark.parametrize("q_len", [1, 100])
@pytest.mark.usefixtures("either_forward")
def test_each_query_head_reads_its_own_kv_head(backend, device, heads, q_len):
    q, k, v = random_qkv(device, q_len=q_len, kv_len=100, heads=heads)
    v = torch.arange(heads[1]).to(v)[:, None].expand_as(v)
    wanted = torch.arange(heads[0]).to(v) // (heads[0] // heads[1])
    torch.testing.assert_close(ww.attention(q, k, v, backend=backend), wanted[:, None].expand_as(q), rtol=1e-3, atol=0)


@pytest.mark.parametrize("heads", [(7, 1), (6, 1), (10, 2)])
def test_gradients_are_summed_over_a_group(backend, device, heads):
    assert_right(*random_qkv(device, q_len=70, heads=heads), causal=True, backend=backend)


@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (230, 10)}], ids=str)
def test_one_program_sums_a_whole_group(kernel_backend, device, set_multiprocessors, band):
    set_multiprocessors(2)
    assert_right(*random_qkv(device, q_len=390, heads=(6, 2)), backend=kernel_backend, **band)


@pytest.mark.parametrize(
    "dims", [(1, 1), (8, 8), (33, 33), (80, 80), (96, 96), (192, 128), (32, 64), (128, 40)], ids=str
)
def test_odd_head_dims(backend, device, dims):
    serves(backend, dims)
    assert_right(*random_qkv(device, batch=2, q_len=35, dims=dims), backend=backend)


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((320, 320), torch.float16),
        ((512, 512), torch.bfloat16),
        ((512, 512), torch.float32),
        ((64, 512), torch.float16),
    ],
    ids=str,
)
def test_head_dims_up_to_512(backend, device, dims, dtype):
    serves(backend, dims, dtype)
    q, k, v = random_qkv(device, q_len=300 if device == "cuda" else 40, heads=(2, 1), dims=dims, dtype=dtype)
    assert_right(q, k, v, causal=True, backend=backend)


@pytest.mark.parametrize("scale", [1.0, 0.01, 0.0, 1e-46, -0.3])
def test_any_scale(backend, device, scale):
    assert_right(*random_qkv(device, q_len=70), scale=scale, causal=True, backend=backend)


def test_scores_far_below_zero_on_a_ragged_tile(backend, device):
    # A key past the end reads as zeros, so its score of 0 is far above every real one.
    q, k, v = random_qkv(device, q_len=70, dtype=torch.bfloat16)
    assert_right(q + 6, k - 6, v, backend=backend)


@pytest.mark.parametrize("sign", [1, -1])
def test_however_a_huge_lse_is_rounded_float16_gradients_are_finite(backend, device, sign):
    _, k, v = random_qkv(device, q_len=130, dims=(64, 64))
    q = sign * (3000 + 1000 * torch.rand(1, 130, 2, 1)).to(v).expand_as(v).contiguous()
    k = torch.full_like(k, 3126)
    _, _, *grads = with_gradients(lambda *x: ww.attention(*x, return_lse=True, backend=backend), q, k, v, v / 16)
    assert all(x.isfinite().all() for x in grads)


@pytest.mark.parametrize(("dtype", "value"), [(torch.bfloat16, 2048), (torch.float16, 200), (torch.float16, 3072)])
@pytest.mark.parametrize("length", [1, 130])
def test_huge_scores_give_right_outputs_and_finite_gradients(backend, device, dtype, value, length):
    q, _, v = random_qkv(device, q_len=length, dims=(64, 64), dtype=dtype)
    q = torch.full_like(q, value)
    out, lse, *grads = with_gradients(lambda *x: ww.attention(*x, return_lse=True, backend=backend), q, q, v, v / 16)
    mean = v.double().mean(1, keepdim=True).expand_as(v)
    assert (out - mean).abs().max() <= torch.finfo(dtype).eps * mean.abs().max()
    torch.testing.assert_close(lse, torch.full_like(lse, 8 * value**2 + math.log(length)), rtol=1e-6, atol=0)
    assert all(x.isfinite().all() for x in grads)


def test_a_huge_hidden_value_does_not_reach_a_gradient(backend, device):
    q, k, v = random_qkv(device, q_len=70, kv_len=71, dims=(128, 128))
    v[:, 70] = 60000
    attend = lambda *x: ww.attention(*x, causal=True, align="top_left", return_lse=True, backend=backend)  # noqa: E731
    assert all(x.isfinite().all() for x in with_gradients(attend, q, k, v, torch.ones_like(q)))


def test_nan_in_a_real_value_is_not_hidden(backend, device):
    q, k, v = random_qkv(device)
    q[0, 3, 1, 0] = math.nan
    out, _, dq, _, dv = with_gradients(lambda *x: ww.attention(*x, return_lse=True, backend=backend), q, k, v, v)
    assert out[0, 3, 1].isnan().all()
    assert out.isnan().sum() == out.shape[-1]
    assert dq[0, 3, 1].isnan().all()
    assert dv[0, :, 1].isnan().all()


@pytest.mark.usefixtures("either_forward")
def test_float32_is_not_rounded_to_tf32(backend, device):
    serves(backend, dtype=torch.float32)
    q, k, v = random_qkv(device, q_len=1, dims=(64, 64), dtype=torch.float32)
    assert ww.attention(q * 0, k, torch.full_like(v, 1 + 2**-12), backend=backend).eq(1 + 2**-12).all()


@pytest.mark.usefixtures("either_forward")
def test_the_lse_is_a_natural_log(backend, device):
    _, lse = ww.attention(*ramp(device, 5, 50), return_lse=True, backend=backend)
    torch.testing.assert_close(lse, torch.full((1, 1, 5), math.log(50), device=device))


def test_pieces_merged_by_their_lse_have_the_gradient_of_the_whole(backend, device):
    def merged(q, k, v):
        parts = [
            ww.attention(q, k[:, at], v[:, at], return_lse=True, backend=backend) for at in (slice(20), slice(20, 50))
        ]
        lse = torch.logaddexp(parts[0][1], parts[1][1])
        return sum(out * (part - lse).exp().mT[..., None] for out, part in parts).to(q.dtype), lse

    q, k, v = random_qkv(device, q_len=5, kv_len=50)
    dout = torch.randn_like(q)
    runs = [
        with_gradients(f, *(x.to(t) for x in (q, k, v, dout)))
        for f, t in ((merged, q.dtype), (eager, torch.float64), (eager, q.dtype))
    ]
    for results in zip(("out", "lse", "dq", "dk", "dv"), *runs, strict=True):
        assert_within_contract(*results)


def test_a_loss_on_the_lse_alone(backend, device):
    q, k, v = (x.requires_grad_() for x in random_qkv(device))
    ww.attention(q, k, v, return_lse=True, backend=backend)[1].sum().backward()
    wide = [x.detach().double().requires_grad_() for x in (q, k, v)]
    eager(*wide)[1].sum().backward()
    torch.testing.assert_close(q.grad.double(), wide[0].grad, rtol=0, atol=1e-3)
    assert not v.grad.any()


def test_the_oracle_refuses_a_slightly_wrong_answer(device):
    q, k, v = random_qkv(device)
    exact, in_dtype = eager(q.double(), k.double(), v.double())[0], eager(q, k, v)[0]
    with pytest.raises(AssertionError, match="off by"):
        assert_within_contract("out", in_dtype * 1.01, exact, in_dtype)
