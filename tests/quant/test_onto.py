"""Products that are added to a tensor, which is how an adapter is folded into a quantised layer."""

import pytest
import torch

from tests.layers.gradients import DTYPES, assert_like_eager, nan_in_new_tensors, normal
from tests.quant.layers import assert_accurate, random_layer
from tests.quant.memory import peak_bytes
from warpwave.layers import lora
from warpwave.quant import dense
from warpwave.quant.execute import multiply


def assert_added(made, rows, dtype, transposed, backend):
    weights = made.weights.T if transposed else made.weights
    x, onto = (torch.randn(1, rows, width, dtype=dtype, device=weights.device) for width in weights.shape[::-1])
    before = onto.clone()
    # The call without `onto` shares all else of its signature, and must not be taken for it.
    assert_accurate(multiply(x, None, made.layer.packed, backend, transposed), x, weights, times=2 + transposed)
    assert multiply(x, None, made.layer.packed, backend, transposed, onto) is onto
    assert_accurate(onto, x, weights, before[0], times=2 + transposed)


@pytest.mark.parametrize("order", ["plain", "shuffled"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_few_rows_and_many_both_ways(dtype, order, where, backend, row_classes):
    if (backend, dtype) == ("hopper", torch.float32):
        pytest.skip("the hopper backend takes 16 bits")
    made, classes = random_layer(200, 24, order=order, **where), row_classes(dtype)
    for rows in (0, classes[0][0], classes[-1][1]):
        for transposed in (False, True):
            assert_added(made, rows, dtype, transposed, backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("order", ["plain", "shuffled"])
def test_the_weights_in_several_pieces(order, where, backend, row_counts, launched, monkeypatch):
    monkeypatch.setattr(dense, "MOST_IN_A_PIECE", 2**16)
    made = random_layer(300, 267, order=order, **where)
    for transposed in (False, True):
        assert_added(made, row_counts[-1], torch.float16, transposed, backend)
    assert launched.count("quant_unpack") == 8


@pytest.mark.parametrize("order", ["plain", "shuffled"])
def test_an_adapter_on_a_quantised_layer(order, where, device, backend, row_counts):
    made, rows = random_layer(200, 48, order=order, bias=True, **where), row_counts[-1]
    frozen = lora.Frozen(lambda out, x, back: multiply(x, None, made.layer.packed, backend, back, out), 48)
    x, grad = (normal(rows, width, dtype=torch.bfloat16, device=device) for width in (200, 48))
    a, b = (normal(*shape, dtype=torch.float32, device=device, scale=0.1) for shape in ((8, 200), (48, 8)))

    def plain(x, a, b):
        weights, bias, a, b = (y.to(x.dtype) for y in (made.weights, made.bias, a, b))
        return torch.nn.functional.linear(x, weights, bias) + x @ a.T @ b.T * 2

    with nan_in_new_tensors():
        assert_like_eager(
            lambda x, *ab: lora.linear(x, frozen, made.bias, lora.Adapter(*ab, 2)), plain, (x, a, b), grad
        )


def test_a_wrong_tensor_is_refused_even_after_a_right_one(made, device, backend):
    x, onto = (torch.zeros(2, width, dtype=torch.float16, device=device) for width in (256, 48))
    multiply(x, None, made.layer.packed, backend, False, onto)
    for wrong in (onto[:1], onto.float(), onto.T.contiguous().T):
        with pytest.raises(ValueError, match=r"onto is .* contiguous torch.float16 \(2, 48\)"):
            multiply(x, None, made.layer.packed, backend, False, wrong)
    with pytest.raises(ValueError, match="no bias"):
        multiply(x, made.bias, made.layer.packed, backend, False, onto)


@pytest.mark.gpu
@pytest.mark.real_buffers
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("transposed", [False, True])
def test_blas_needs_no_second_result(transposed, backend, where, device):
    packed = random_layer(1024, 1024, **where).layer.packed
    x, onto = torch.zeros(2, 16384, 1024, dtype=torch.bfloat16, device=device)
    assert peak_bytes(lambda: multiply(x, None, packed, backend, transposed, onto), device) < onto.nbytes / 4
