"""The norm and the activation as training uses them."""

import dataclasses
import random

import pytest
import torch

from tests.layers.gradients import DTYPES, differentiated, kept_for_backward, normal
from tests.layers.rowwise import check_norm_gradients, check_swiglu_gradients
from tests.layers.test_rowwise import among_nan
from warpwave.layers.rms_norm.ops import rms_norm
from warpwave.layers.swiglu.ops import swiglu
from warpwave.runtime import queues

pytestmark = pytest.mark.usefixtures("poisoned")


def strided(draw, shape, dtype, device):
    values = torch.randn(shape)
    x = among_nan(shape, dtype, device, draw.choice([0, 0, 3, 8]), draw.choice([0, 0, 1]))
    torch.manual_seed(draw.getrandbits(32))  # That drew on the device, and the values are to be the same on each.
    return x.copy_(values).requires_grad_()


@pytest.mark.parametrize("seed", range(12))
def test_a_norm_of_any_shape_and_strides(seed, device, backend, launched):
    draw, dtype = random.Random(seed), DTYPES[seed % 3]
    shape = (draw.randint(1, 3), draw.randint(1, 5), (7, 128, 577, 4096)[seed % 4])
    x, grad = (strided(draw, shape, dtype, device) for _ in "xg")
    weight = normal(shape[-1], 2, dtype=dtype, device=device, trained=seed % 5 < 3)[:, 1]
    check_norm_gradients(x, weight, grad, backend, offset=draw.choice([0.0, 1.0]))
    assert launched == ["rms_norm", "rms_norm_backward"] * (backend == "portable")


@pytest.mark.parametrize("seed", range(12))
def test_an_activation_of_any_shape_and_strides(seed, device, backend, launched):
    draw, dtype, gelu, joined = random.Random(seed), DTYPES[seed % 3], seed % 2 == 1, seed % 4 < 2
    *rows, width = draw.randint(1, 2), draw.randint(1, 3), draw.choice([1, 17, 128, 1025, 2056])
    gate = strided(draw, (*rows, width * (1 + joined)), dtype, device)
    up, grad = (strided(draw, (*rows, width), dtype, device) for _ in "ug")
    gate.data *= 3
    check_swiglu_gradients(gate, None if joined else up, grad, gelu, backend)
    assert launched == ["swiglu", "swiglu_backward"] * (backend == "portable")


@pytest.mark.parametrize("width", [96, 1030])
def test_the_weights_gradient_has_every_row_when_programs_take_several(width, device, backend, monkeypatch):
    queue = queues.queue_of(torch.empty(0, device=device).device)
    monkeypatch.setattr(queue, "target", dataclasses.replace(queue.target, units=1))
    where, rows = {"dtype": torch.bfloat16, "device": device}, 75 if width < 1024 else 11
    check_norm_gradients(normal(rows, width, **where), normal(width, **where), normal(rows, width, **where), backend)


@pytest.mark.parametrize("result", [torch.bfloat16, torch.float32], ids=str)
def test_a_float32_weight_on_a_narrower_stream(result, device, backend):
    x = normal(5, 72, dtype=torch.bfloat16, device=device)
    weight, grad = normal(72, dtype=torch.float32, device=device), normal(5, 72, dtype=result, device=device)
    check_norm_gradients(x, weight, grad, backend)


@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (3, 40)], ids=str)
def test_any_leading_axes_and_a_broadcast_gradient(shape, device, backend):
    where = {"dtype": torch.float32, "device": device}
    x, up, grad = normal(*shape, **where), normal(*shape, **where), torch.full((), 1.5, **where).expand(shape)
    check_norm_gradients(x, normal(40, **where), grad, backend)
    check_swiglu_gradients(x, up, grad, False, backend)


def test_only_one_input_is_trained(device, backend):
    where = {"dtype": torch.float32, "device": device}
    x, grad = normal(3, 40, **where, trained=False), normal(3, 40, **where)
    check_norm_gradients(x, normal(40, **where), grad, backend)
    check_swiglu_gradients(x, normal(3, 40, **where), grad, True, backend)


def test_squares_past_float16_rows_of_zeros_and_a_scaled_gradient(device, backend):
    where = {"dtype": torch.float16, "device": device}
    weight, grad = normal(128, **where), normal(3, 128, **where)
    check_norm_gradients(normal(3, 128, **where, scale=8000), weight, grad * 2048, backend)
    check_norm_gradients(normal(3, 128, **where, scale=0), weight, grad, backend)


def test_with_no_epsilon_the_rows_that_fill_a_program_spoil_nothing(device, backend):
    where = {"dtype": torch.float32, "device": device}
    check_norm_gradients(normal(3, 16, **where), normal(16, **where), normal(3, 16, **where), backend, eps=0)


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_huge_gates_have_slopes_of_0_and_1(dtype, gelu, device, backend):
    huge = 2.0**14 if dtype == torch.float16 else 2.0**100
    gate = torch.tensor([-huge, -200, 0, 200, huge], dtype=dtype, device=device, requires_grad=True)
    up = torch.full_like(gate, 2, requires_grad=True)
    results = differentiated(lambda *x: swiglu(*x, gelu, backend), (gate, up), torch.ones_like(gate))
    assert [x.tolist() for x in results] == [[0, 0, 0, 400, 2 * huge], [0, 0, 1, 2, 2], [0, 0, 0, 200, huge]]


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
def test_only_the_inputs_are_kept_and_a_second_backward_finds_them_unchanged(device, backend):
    where = {"dtype": torch.bfloat16, "device": device}
    x, up, weight, grad = (normal(*shape, **where) for shape in ((3, 64), (3, 64), (64,), (3, 64)))
    for op, inputs in (
        (lambda *x: rms_norm(*x, 1e-5, backend=backend), (x, weight)),
        (swiglu, (x, up, False, backend)),
    ):
        kept = kept_for_backward(lambda op=op, inputs=inputs: op(*inputs))
        assert [x.data_ptr() for x in kept] == [x.data_ptr() for x in inputs[:2]]
        out = op(*inputs)
        first, second = (torch.autograd.grad(out, inputs[:2], grad, retain_graph=True) for _ in "12")
        assert all(map(torch.equal, first, second))


def test_bad_input_is_named(device, backend):
    x = torch.ones(2, 7, device=device)
    with pytest.raises(ValueError, match=r"the weight is torch.float32 \(6,\)"):
        rms_norm(x, x[0, 1:], 1e-5, backend=backend)
    with pytest.raises(ValueError, match=r"up is torch.float16"):
        swiglu(x, x.half(), backend=backend)
    with pytest.raises(ValueError, match=r"gate is torch.int32"):
        swiglu(x.int(), x.int(), backend=backend)
    with pytest.raises(ValueError, match="must be even"):
        swiglu(x, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable"], indirect=True)
def test_the_shapes_of_a_real_model(device, backend):
    where = {"dtype": torch.bfloat16, "device": device}
    x, grad = normal(2049, 4096, **where), normal(2049, 4096, **where)
    for trained in (False, True):
        check_norm_gradients(x, normal(4096, **where, trained=trained), grad, backend)
    check_swiglu_gradients(*(normal(513, 14336, **where) for _ in "gud"), False, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["norm", "apart", "joined"])
def test_past_two_billion_elements(op, device, room_on_the_gpu):
    room_on_the_gpu(22)
    x = torch.zeros(2**19 + 2, 4096, dtype=torch.float16, device=device)
    tail, weight = x[-2:].normal_().clone(), normal(4096, dtype=torch.float16, device=device)

    def last_rows(x):
        x, up = x.detach().requires_grad_(), x.detach().requires_grad_()
        inputs = {"norm": (x, weight), "apart": (x, up), "joined": (x,)}[op]
        out = rms_norm(*inputs, 1e-5, backend="portable") if op == "norm" else swiglu(*inputs, backend="portable")
        results = out, *torch.autograd.grad(out, inputs, out.detach())
        return [y.detach()[-2:].clone() if y.dim() == 2 else y for y in results]

    torch.testing.assert_close(last_rows(x), last_rows(tail))
