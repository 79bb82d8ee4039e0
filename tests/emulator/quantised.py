"""Emulated cases of `QuantLinear`, against float64. A case's `dim` is the size of its groups."""

from unittest import mock

import torch

from tests.quant.layers import assert_accurate, random_layer
from warpwave.quant import plan, tuning
from warpwave.quant.problem import cdiv
from warpwave.runtime import queues

_INPUTS, _OUTPUTS = 1096, 152  # The last block, group, strip and tile are not full.


def _layer(case):
    features = set(case.features)
    return random_layer(
        _INPUTS + 3 * ("odd" in features),
        _OUTPUTS - 3 * ("odd" in features),
        bits=next((bits for bits in (2, 3, 8) if f"{bits}bits" in features), 4),
        group_size=case.dim,
        order=next((order for order in ("shuffled", "uneven") if order in features), "plain"),
        bias="bias" in features,
        backend="portable",
    )


def _assert_product(made, rows, dtype, splits, kernel):
    """Each row of x is followed by NaN."""
    emulator, inputs = queues.queue_of(torch.device("cpu")), made.layer.in_features
    x = torch.full((rows, inputs + 8), torch.nan, dtype=dtype)[:, :inputs].normal_()
    before = len(emulator.kernels)
    queues.forget()
    with mock.patch.object(plan, "_splits", lambda *_: splits):
        assert_accurate(made.layer(x), x, made.weights, made.bias)
    wanted = ["quant_reorder"] * (made.layer.order is not None) + [f"quant_{kernel}"] + ["quant_add"] * (splits > 1)
    assert [each.name for each in emulator.kernels[before:]] == wanted


def product(case):
    """Each of the target's tiles, with its fewest rows and the most splits and then the reverse; BLAS; the gradient."""
    made, dtype, fewest = _layer(case), getattr(torch, case.dtype), 1
    for most, tiles in tuning.portable_table(queues.queue_of(torch.device("cpu")).target, case.dtype).items():
        _assert_product(made, fewest, dtype, cdiv(made.layer.packing.blocks, tiles.depth), tiles.kernel)
        _assert_product(made, most, dtype, 1, tiles.kernel)
        fewest = most + 1
    _assert_product(made, fewest, dtype, 1, "unpack")
    x = torch.zeros(1, made.layer.in_features, dtype=dtype, requires_grad=True)
    grad = torch.randn(1, made.layer.out_features, dtype=dtype)
    assert_accurate(torch.autograd.grad(made.layer(x), x, grad)[0], grad, made.weights.T, times=3)
