"""Layers whose results are known by hand."""

import pytest
import torch

import warpwave as ww
from tests.quant.layers import from_codes, stream
from warpwave.quant.plan import MOST_SPLITS


def uniform(inputs, outputs, code, scales, g_idx=None, **options):
    """Every zero point is 8. `scales` has one for each group."""
    scales = torch.tensor(scales, dtype=torch.float16)[:, None].repeat(1, outputs)
    return from_codes(torch.full((inputs, outputs), code), torch.full(scales.shape, 8), scales, g_idx, **options).layer


def stored_as(format, zeros, device, backend):
    """128 inputs whose codes are all 8, with scales of 1."""
    tensors = (stream(torch.full((32, 128), 8), 4).T.contiguous(), zeros, torch.ones(1, 32).half())
    return ww.QuantLinear.from_gptq(*(x.to(device) for x in tensors), format=format, backend=backend)


def ones(rows, inputs, device):
    return torch.ones(rows, inputs, dtype=torch.float16, device=device)


@pytest.mark.parametrize(("format", "wanted"), [("gptq", 0), ("gptq_v2", 128)])
def test_version_1_stores_each_zero_point_less_one(where, device, row_counts, format, wanted):
    layer = stored_as(format, stream(torch.full((1, 32), 7), 4), **where)
    for rows in row_counts:
        assert layer(ones(rows, 128, device)).eq(wanted).all()


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_version_1(where, device, row_counts):
    zeros = torch.tensor([[0, 5, 0, 0, 15, 1, 8, 0] * 4])
    layer = stored_as("gptq", stream(zeros, 4) - 0x11111111, **where)
    for rows in row_counts:
        assert layer(ones(rows, 128, device)).cpu().eq(128 * (8 - zeros)).all()


def test_an_unknown_format_is_refused(where):
    with pytest.raises(ValueError, match="gptq_v3"):
        stored_as("gptq_v3", stream(torch.full((1, 32), 7), 4), **where)


def test_act_order_gives_each_input_the_scale_of_its_own_group(where, device, row_counts):
    layer = uniform(64, 32, 9, [1, 4], torch.arange(64) % 2, group_size=32, **where)
    for rows in (64, *row_counts):
        k = torch.arange(rows) % 64
        assert layer(torch.eye(64)[k].half().to(device)).cpu().eq(1 + 3 * (k[:, None] % 2)).all()


def test_act_order_on_5000_rows(where, device):
    layer, k = uniform(64, 32, 9, [1, 4], torch.arange(64) % 2, group_size=32, **where), torch.arange(5000) % 64
    assert layer(torch.eye(64)[k].half().to(device)).cpu().eq(1 + 3 * (k[:, None] % 2)).all()


@pytest.mark.parametrize(("group_size", "scales", "wanted"), [(128, [1, 2], 272), (-1, [1], 200)])
def test_a_last_group_and_a_last_tile_that_are_not_full(where, device, row_counts, group_size, scales, wanted):
    layer = uniform(200, 48, 9, scales, group_size=group_size, **where)
    for rows in sorted({1, 17, 65, *row_counts}):
        assert layer(ones(rows, 200, device)).eq(wanted).all()


def cancelling(rows, device):
    x = ones(rows, 4096, device) * 1024
    x[:, 2048:] *= -1
    return x


@pytest.mark.parametrize("splits", range(1, MOST_SPLITS + 1))
def test_sums_past_the_range_of_float16_cancel_for_every_split_count(
    kernel_backend, where, device, row_counts, force_splits, splits
):
    layer = uniform(4096, 32, 15, [1] * 32, **where)
    force_splits(splits)
    split = row_counts if device == "cuda" else row_counts[:-1]  # BLAS takes no splits from us.
    for rows in split if device == "cuda" or splits <= 2 else [split[splits % len(split)]]:
        assert layer(cancelling(rows, device)).eq(0).all(), f"{rows} rows"


def test_sums_past_the_range_of_float16_cancel_as_planned(where, device, row_counts):
    layer = uniform(4096, 32, 15, [1] * 32, **where)
    for rows in row_counts:
        assert layer(cancelling(rows, device)).eq(0).all(), f"{rows} rows"


def test_sums_past_the_range_of_float16_cancel_in_the_gradient(where, device):
    layer, x = uniform(32, 4096, 15, [1], **where), ones(1, 32, device).requires_grad_()
    layer(x).backward(cancelling(1, device))
    assert x.grad.eq(0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_code_meets_every_zero_point(where, device, row_counts, dtype):
    k, n = torch.arange(128)[:, None], torch.arange(16)[None, :]
    made = from_codes((k + k // 16).expand(128, 16) % 16, n, torch.ones(1, 16).half(), **where)
    for rows in row_counts:
        picked = (torch.arange(rows, device=device) * 37 + 5) % 128
        x = torch.eye(128, dtype=dtype, device=device)[picked]
        assert torch.equal(made.layer(x).double(), made.weights.T[picked])
