"""A linear layer with an adapter folded into its product."""

import random

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.layers.gradients import DTYPES, assert_like_eager, kept_for_backward, normal
from tests.quant.memory import peak_bytes
from warpwave.layers import lora

pytestmark = pytest.mark.usefixtures("poisoned")
SCALE = 1.7


def operands(dtype, device, rows=(2, 9), sizes=(72, 40, 8), trained="x a b", adapter=None):
    """x, the weight, the bias, A and B; and the gradient of the result."""
    inputs, outputs, rank = sizes
    shapes = {"x": (*rows, inputs), "weight": (outputs, inputs), "bias": (outputs,)}
    shapes |= {"a": (rank, inputs), "b": (outputs, rank)}
    dtypes = {"a": adapter or dtype, "b": adapter or dtype}
    made = [
        normal(*shape, dtype=dtypes.get(name, dtype), device=device, scale=0.3, trained=name in trained.split())
        for name, shape in shapes.items()
    ]
    return made, normal(*rows, outputs, dtype=dtype, device=device, trained=False)


def folded(x, weight, bias, a, b, dropout=0.0, values=True):
    return lora.linear(x, weight, bias, None if a is None else lora.Adapter(a, b, SCALE, dropout), values)


def plain(x, weight, bias, a, b, kept=1):
    out = functional.linear(x, weight, bias)
    return out if a is None else out + (x * kept) @ a.to(x.dtype).T @ b.to(x.dtype).T * SCALE


@pytest.mark.parametrize("seed", range(24))
def test_any_sizes_strides_and_trained_parts(seed, device):
    draw, names = random.Random(seed), ["x", "weight", "bias", "a", "b"]
    trained = " ".join([draw.choice(names[:2]) if seed % 7 == 0 else draw.choice("xab"), *draw.sample(names, 2)])
    sizes = draw.choice([33, 64, 129]), draw.choice([31, 48]), draw.choice([3, 16])
    inputs, grad = operands(DTYPES[seed % 3], device, (3, 7), sizes, trained, draw.choice([None, torch.float32]))
    if seed % 2:
        inputs[0], grad = inputs[0].transpose(0, 1), grad.transpose(0, 1)
    if seed % 4 < 2:
        inputs[1], inputs[2] = inputs[1].T.contiguous().T, None
    if seed % 7 == 0:
        inputs[3:] = None, None
    assert_like_eager(folded, plain, inputs, grad)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (5,)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_any_leading_axes_and_a_broadcast_gradient(dtype, rows, device):
    inputs, grad = operands(dtype, device, rows, trained="x weight bias a b")
    assert_like_eager(folded, plain, inputs, grad.new_ones(()).expand_as(grad))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_autocast_with_a_scaled_gradient(dtype, device):
    inputs, grad = operands(torch.float32, device, trained="x weight bias a b")
    out, *_ = assert_like_eager(folded, plain, inputs, grad * 256, autocast=dtype)
    assert out.dtype == dtype


@pytest.mark.parametrize("trained", ["x a b", "a b", "x"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_reaches_only_the_adapter(dtype, trained, device):
    inputs, grad = operands(dtype, device, trained=trained)
    torch.manual_seed(1)
    kept = functional.dropout(torch.ones_like(inputs[0]), 0.5)
    torch.manual_seed(1)
    assert_like_eager(lambda *x: folded(*x, dropout=0.5), lambda *x: plain(*x, kept=kept), inputs, grad)


def test_a_weight_that_is_no_tensor(device):
    inputs, grad = operands(torch.bfloat16, device)

    def through(x, weight, *rest):
        frozen = lora.Frozen(lambda out, x, transposed: out.addmm_(x, weight if transposed else weight.T), len(weight))
        return folded(x, frozen, *rest)

    assert_like_eager(through, plain, inputs, grad)


def test_gradients_need_no_values(device):
    inputs, grad = operands(torch.bfloat16, device)
    wanted = [x for x in inputs if x.requires_grad]
    full, bare = (torch.autograd.grad(folded(*inputs, values=values), wanted, grad) for values in (True, False))
    assert all(map(torch.equal, full, bare))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint_with_dropout(reentrant, device):
    results = []
    for run in (lambda f, *x: f(*x), lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs, grad = operands(torch.bfloat16, device)
        out = run(lambda *x: folded(*x, dropout=0.3), *inputs)
        out.backward(grad)
        results.append([out, *(x.grad for x in inputs if x.requires_grad)])
    assert all(map(torch.equal, *results))


def test_a_checkpoint_does_not_repeat_its_last_base_product(device):
    inputs, grad = operands(torch.float32, device)
    counted = {torch.ops.aten.addmm_: lambda out, left, right, **_: 2 * left[0] * left[1] * right[1]}

    def work(out):
        with FlopCounterMode(display=False, custom_mapping=counted) as counter:
            out.backward(grad)
        return counter.get_total_flops()

    again = work(checkpoint(folded, *inputs, use_reentrant=False)) - work(folded(*inputs))
    assert again == 2 * inputs[0].numel() * len(inputs[3])


def test_the_result_may_be_changed_in_place(device):
    inputs, grad = operands(torch.float32, device)
    assert_like_eager(lambda *x: folded(*x).mul_(3), lambda *x: plain(*x) * 3, inputs, grad)


def test_float32_adapters_keep_no_copy_of_the_input(device):
    inputs, _ = operands(torch.bfloat16, device, (512,), (512, 512, 4), adapter=torch.float32)
    x, weight = inputs[:2]
    large = [y.data_ptr() for y in kept_for_backward(lambda: folded(*inputs)) if y.nbytes > x.nbytes / 16]
    assert large == [x.data_ptr(), weight.data_ptr()]


@pytest.mark.gpu
def test_float32_adapters_need_room_for_the_result_and_the_gradient_alone(device):
    inputs, grad = operands(torch.bfloat16, device, (16384,), (2048, 2048, 16), adapter=torch.float32)
    x, wanted = inputs[0], [y for y in inputs if y.requires_grad]
    assert peak_bytes(lambda: folded(*inputs), device) < 1.25 * x.nbytes
    assert peak_bytes(lambda: torch.autograd.grad(folded(*inputs), wanted, grad), device) < 2.25 * x.nbytes


def test_bad_input_is_named(device):
    (x, weight, bias, a, b), _ = operands(torch.float32, device)
    for arguments, message in (
        ((x, weight.T, bias, a, b), r"the weight is torch.float32 \(72, 40\)"),
        ((x, weight.half(), bias, a, b), "the weight is torch.float16"),
        ((x, weight, bias[:1], a, b), r"the bias is torch.float32 \(1,\)"),
        ((x, weight, bias, a.T, b), r"the adapter's a is torch.float32 \(72, 8\)"),
        ((x, weight, bias, a, b[:, 1:]), r"the adapter's b is torch.float32 \(40, 7\)"),
        ((x.int(), weight, bias, a, b), "x is torch.int32"),
    ):
        with pytest.raises(ValueError, match=message):
            folded(*arguments)


@pytest.mark.gpu
def test_the_shapes_of_a_real_model(device):
    inputs, grad = operands(torch.bfloat16, device, (1024,), (4096, 14336, 16), adapter=torch.float32)
    assert_like_eager(folded, plain, inputs, grad)
