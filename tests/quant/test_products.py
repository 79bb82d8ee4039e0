"""Random layers against float64."""

import random

import pytest
import torch

from tests.quant.layers import assert_accurate, random_layer
from tests.quant.memory import peak_bytes
from warpwave.quant import dense

HALVES = (torch.float16, torch.bfloat16)
VIEWS = ("contiguous", "wide", "odd stride", "misaligned", "every other", "transposed", "broadcast")


def viewed(x, how):
    """A matrix like `x` inside a larger buffer of NaN."""
    rows, inputs = x.shape
    wide = -(-inputs // 8) * 8 + 136
    offset, *strides = {
        "contiguous": (8, inputs, 1),
        "wide": (8, wide, 1),
        "odd stride": (8, wide + 1, 1),
        "misaligned": (9, inputs, 1),
        "every other": (8, 2 * inputs, 2),
        "transposed": (8, 1, rows + 1),
        "broadcast": (8, inputs, 1),
    }[how]
    buffer = x.new_full(((rows + 130) * 2 * wide,), torch.nan)
    if how == "broadcast":
        return buffer[8 : 8 + inputs].copy_(x.sum(0) / max(rows, 1)).expand(rows, inputs)
    return buffer.as_strided(x.shape, strides, offset).copy_(x)


def assert_right_both_ways(made, x, grad):
    x = x.detach().requires_grad_()
    out = made.layer(x)
    assert out.is_contiguous()
    assert_accurate(out.detach(), x.detach(), made.weights, made.bias)
    assert_accurate(torch.autograd.grad(out, x, grad)[0], grad, made.weights.T, times=3)


def random_case(seed, backend):
    """The sizes, options and dtype of a layer that `backend` takes."""
    pick = random.Random(seed)
    if backend == "hopper":
        sizes = 8 * pick.randint(1, 300), 8 * pick.randint(1, 80)
        options = {"group_size": (128, 32, 64, 128, 256, -1)[seed % 6], "order": pick.choice(["plain", "shuffled"])}
        return sizes, options | {"bias": seed % 3 == 0}, pick.choice(HALVES)
    unit = pick.choice([1, 8, 8])
    options = {
        "bits": (4, 2, 4, 3, 4, 8)[seed % 6],
        "group_size": (128, 16, 32, 64, 48, 256, -1, 96, 17, 128, 32)[seed % 11],
        "order": pick.choice(["plain", "plain", "shuffled", "shuffled", "uneven"]),
        "bias": pick.random() < 0.5,
        "scales": pick.choice(HALVES),
    }
    sizes = unit * pick.randint(1, 700 // unit), unit * pick.randint(1, 150 // unit)
    return sizes, options, pick.choice([*HALVES, *HALVES, torch.float32])


@pytest.mark.parametrize("seed", range(28))
def test_random_layers(where, device, backend, row_classes, seed):
    torch.manual_seed(seed)
    (inputs, outputs), options, dtype = random_case(seed, backend)
    pick, made = random.Random(-seed), random_layer(inputs, outputs, **options, **where)
    rows = pick.randint(*pick.choice(row_classes(dtype)))
    x, grad = (torch.randn(rows, width, dtype=dtype, device=device) for width in (inputs, outputs))
    x = viewed(x, pick.choice(VIEWS))
    if seed % 5 < 2:
        assert_right_both_ways(made, x, viewed(grad, pick.choice(VIEWS)))
    else:
        assert_accurate(made.layer(x), x, made.weights, made.bias)


@pytest.mark.parametrize("dtype", HALVES)
def test_both_sides_of_each_boundary_between_kernels(where, device, row_classes, dtype):
    made = random_layer(392, 136, order="shuffled", bias=True, **where)
    for rows in sorted({rows for ends in row_classes(dtype) for rows in ends}):
        x = torch.randn(rows, 392, dtype=dtype, device=device)
        assert_accurate(made.layer(x), x, made.weights, made.bias)


@pytest.mark.parametrize("how", VIEWS)
@pytest.mark.parametrize("order", ["plain", "shuffled"])
def test_views_with_nan_beyond_their_edges_equal_their_copies(where, device, row_counts, how, order):
    made = random_layer(200, 24, order=order, bias=True, **where)
    for rows in row_counts:
        x = viewed(torch.randn(rows, 200, dtype=torch.float16, device=device), how)
        copy = x.clone(memory_format=torch.contiguous_format)
        assert_accurate(made.layer(copy), copy, made.weights, made.bias)  # So that an aligned call comes first.
        assert_accurate(made.layer(x), copy, made.weights, made.bias)


def test_a_row_of_nan_or_infinity_spoils_no_other(where, device, row_counts):
    made = random_layer(200, 24, **where)
    for rows in row_counts:
        x = torch.randn(rows + 1, 200, dtype=torch.float16, device=device)
        wanted = made.layer(x)
        x[-1, :100], x[-1, 100:] = torch.inf, torch.nan
        got = made.layer(x)
        assert torch.equal(got[:-1], wanted[:-1])
        assert got[-1].isnan().all()


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (0, 3), (1, 1, 1), (2, 3)])
def test_any_leading_axes(made, device, leading):
    x, grad = (torch.randn(*leading, width, dtype=torch.float16, device=device) for width in (256, 48))
    assert_right_both_ways(made, x, grad)


def test_leading_axes_that_are_no_matrix(made, device):
    x = torch.randn(3, 4, 256, dtype=torch.float16, device=device)
    for view in (x.transpose(0, 1), x[:, -1:], x[:, 1:3]):
        assert_accurate(made.layer(view), view, made.weights, made.bias)


@pytest.mark.parametrize("splits", [2, 3, 9])
def test_splits_add_the_bias_once(kernel_backend, where, device, row_counts, force_splits, splits):
    made = random_layer(1096, 40, bias=True, **where)
    force_splits(splits)
    for rows in row_counts:
        x = torch.randn(rows, 1096, dtype=torch.float16, device=device)
        assert_accurate(made.layer(x), x, made.weights, made.bias)


def test_tensors_of_a_layer_that_are_views_into_a_flat_buffer(made, device, row_counts):
    xs = [torch.randn(rows, 256, dtype=torch.float16, device=device) for rows in row_counts]
    wanted = [made.layer(x) for x in xs]
    for tensor in (*made.layer.buffers(), made.layer.bias):
        tensor.data = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    assert all(torch.equal(made.layer(x), out) for x, out in zip(xs, wanted, strict=True))


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize(("outputs", "order"), [(600, "shuffled"), (523, "uneven")])
def test_blas_takes_the_weights_in_several_pieces(where, device, row_counts, launched, monkeypatch, outputs, order):
    monkeypatch.setattr(dense, "MOST_IN_A_PIECE", 2**17)
    made = random_layer(648, outputs, order=order, bias=True, **where)
    x, grad = (torch.randn(row_counts[-1], width, dtype=torch.float16, device=device) for width in (648, outputs))
    assert_right_both_ways(made, x, grad)
    assert launched.count("quant_unpack") == 6


def test_blas_settings_are_left_as_they_were(made, device, row_counts):
    settings, name = torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"
    for allowed in (False, True):  # The default comes last.
        setattr(settings, name, allowed)
        made.layer(torch.randn(row_counts[-1], 256, dtype=torch.float16, device=device))
        assert getattr(settings, name) is allowed


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
def test_float32_keeps_its_precision(where, device, row_classes):
    made = random_layer(256, 16, **where)
    for rows, _ in row_classes(torch.float32):
        x = torch.eye(256, device=device)[:rows] * (1 + 2**-12)
        assert torch.allclose(made.layer(x).double(), x.double() @ made.weights.T, rtol=2e-7, atol=0)


@pytest.mark.real_buffers
@pytest.mark.parametrize("order", ["plain", "shuffled", "uneven"])
@pytest.mark.parametrize("bits", [3, 4])
def test_the_reference_never_holds_as_much_as_the_weights_in_16_bits(device, order, bits):
    layer = random_layer(1024, 2048, bits=bits, order=order, device=device, backend="reference").layer
    x = torch.randn(2, 1024, dtype=torch.float16, device=device, requires_grad=True)
    assert 0 < peak_bytes(lambda: layer(x).sum().backward(), device) < 1024 * 2048 * 2


@pytest.mark.parametrize("order", ["plain", "shuffled"])
def test_the_reference_takes_many_rows_a_batch_at_a_time(device, order):
    made = random_layer(1024, 1024, order=order, device=device, backend="reference")
    x = torch.randn(1100, 1024, dtype=torch.float16, device=device)
    assert_accurate(made.layer(x), x, made.weights)
    assert peak_bytes(lambda: made.layer(x), device) < x.nbytes + 1024 * 1024 * 2


def test_act_order_spreads_a_warps_reads_over_the_banks_of_shared_memory():
    order = random_layer(4096, 16, order="shuffled").layer.order
    banks = (order.long() // 2 % 32).view(-1, 32, 8).transpose(1, 2)  # A thread gathers eight neighbours in turn.
    conflicts = torch.nn.functional.one_hot(banks).sum(2).amax(-1)
    assert conflicts.float().mean() < 2.5  # In any order it is 3.5.


def test_a_layer_holds_its_codes_and_4_bytes_a_group():
    layer = random_layer(1024, 64).layer
    assert sum(x.untyped_storage().nbytes() for x in layer.buffers()) == 1024 * 64 // 2 + 4 * 8 * 64
