"""The norm and the activation of a model's blocks, and their plain twins."""

import random

import pytest
import torch

from tests.layers.rowwise import check_norm, check_swiglu
from warpwave.layers.rms_norm.execute import rms_norm
from warpwave.layers.swiglu.execute import swiglu

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def among_nan(shape, dtype, device, gap, offset):
    """Normal values whose rows are `gap` apart, and start `offset` into their storage."""
    rows = torch.full((shape[0], shape[1], shape[2] + gap), torch.nan, dtype=dtype, device=device)
    storage = torch.cat([rows.new_full((offset,), torch.nan), rows.flatten()])
    return storage[offset:].view_as(rows)[..., : shape[2]].normal_()


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_strides(seed, device, backend, launched):
    draw, dtype = random.Random(seed), DTYPES[seed % 3]
    shape = (draw.randint(1, 3), draw.randint(1, 9), draw.choice([2, 34, 128, 576, 4096, 5122]))
    x, residual = (among_nan(shape, dtype, device, draw.choice([0, 0, 3, 8]), draw.choice([0, 0, 1])) for _ in "xr")
    check_norm(x, residual if seed % 2 else None, backend)
    check_swiglu(x, backend)
    assert launched == ["rms_norm", "swiglu"] * (backend == "portable")


def test_the_heads_of_a_fused_projection(device, backend):
    heads = torch.randn(2, 5, 9, 64, dtype=torch.bfloat16, device=device)
    heads[:, :, 7:] = torch.nan
    check_norm(heads[:, :, :5], None, backend)
    check_norm(heads[:, :, 5:7], None, backend)


def test_squares_past_float16_and_rows_of_zeros(device, backend):
    x = torch.tensor([[60000.0] * 128, [0.0] * 128], dtype=torch.float16, device=device)
    out, _ = rms_norm(x, None, torch.full((128,), 3.0, dtype=torch.float16, device=device), 1e-6, backend)
    assert out.tolist() == [[3.0] * 128, [0.0] * 128]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_huge_gates_neither_overflow_nor_give_nan(dtype, device, backend):
    x = torch.tensor([-16384.0, -200, 0, 200, 16384, *[2] * 5], dtype=dtype, device=device)
    assert swiglu(x, backend).tolist() == [0, 0, 0, 400, 32768]


def test_no_rows(device, backend):
    x = torch.empty(2, 0, 8, device=device)
    assert rms_norm(x, x, torch.ones(8, device=device), 1e-5, backend)[0].shape == (2, 0, 8)
    assert swiglu(x, backend).shape == (2, 0, 4)


def test_bad_input_is_named(device, backend):
    x, weight = torch.ones(2, 7, device=device), torch.ones(7, device=device)
    with pytest.raises(ValueError, match=r"the weight is torch.float32 \(6,\)"):
        rms_norm(x, None, weight[1:], 1e-5, backend)
    with pytest.raises(ValueError, match=r"the residual is torch.float16"):
        rms_norm(x, x.half(), weight, 1e-5, backend)
    with pytest.raises(ValueError, match=r"x is torch.int32"):
        rms_norm(x.int(), None, weight, 1e-5, backend)
    with pytest.raises(ValueError, match="must be even"):
        swiglu(x, backend)


@pytest.mark.gpu
@pytest.mark.real_buffers
def test_past_two_billion_elements(request):
    request.addfinalizer(torch.cuda.empty_cache)  # Other test processes share the card.
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB")
    x = torch.zeros(2**19 + 2, 4096, dtype=torch.float16, device="cuda")
    tail, weight = x[-2:].normal_().clone(), torch.ones(4096, dtype=torch.float16, device="cuda")
    for op in (lambda y: rms_norm(y, None, weight, 1e-5, "portable")[0], lambda y: swiglu(y, "portable")):
        assert torch.equal(op(x)[-2:], op(tail))
