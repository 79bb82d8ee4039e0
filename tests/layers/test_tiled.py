"""Blocks that run in tiles of rows, and are computed again in the backward."""

import random

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.layers.gradients import DTYPES, assert_like_eager, differentiated, kept_for_backward, normal
from tests.quant.memory import peak_bytes
from warpwave.layers import lora
from warpwave.layers.pieces import pieces
from warpwave.layers.swiglu.ops import swiglu
from warpwave.layers.tiled import Block, tiled

pytestmark = pytest.mark.usefixtures("poisoned")


def operands(dtype, device, rows=(2, 5), width=24, inner=40, trained="x first a b"):
    """x, the joined gate and up, down, and down's adapter; and the gradient of the result."""
    shapes = {"x": (*rows, width), "first": (2 * inner, width), "down": (width, inner)}
    shapes |= {"a": (4, inner), "b": (width, 4)}
    where = {"dtype": dtype, "device": device}
    made = [normal(*shape, **where, scale=0.4, trained=name in trained.split()) for name, shape in shapes.items()]
    return made, normal(*rows, width, **where, trained=False)


def block_of(first, down, a, b, backend="reference", dropout=0.0):
    def run(x, values=True):
        inner = swiglu(functional.linear(x, first), backend=backend)
        return lora.linear(inner, down, None, lora.Adapter(a, b, 2.0, dropout), values)

    trained = [x for x in (first, down, a, b) if x.requires_grad]
    return Block(run, lambda x: run(x, False), lambda: trained, len(down))


def plain(x, first, down, a, b):
    gate, up = functional.linear(x, first).tensor_split(2, -1)
    inner = functional.silu(gate) * up
    return inner @ down.T + inner @ a.T @ b.T * 2


def simple(function, *trained, outputs=8):
    return Block(function, function, lambda: trained, outputs)


def test_pieces_cover_the_rows_once_and_are_as_few_as_can_be():
    draw = random.Random(0)
    for _ in range(500):
        rows, most = draw.randint(1, 3000), draw.choice([draw.randint(1, 700), 128 * draw.randint(1, 9)])
        parts = [range(rows)[piece] for piece in pieces(rows, most)]
        assert [row for part in parts for row in part] == list(range(rows))
        assert max(map(len, parts)) <= most
        assert len(parts) == -(-rows // most)
        assert most % 128 or not any(len(part) % 128 for part in parts[:-1])


@pytest.mark.parametrize("trained", ["x first down a b", "a b", "x"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_mlp_and_its_gradients(dtype, trained, device, backend, launched):
    inputs, grad = operands(dtype, device, trained=trained)
    inputs[0], grad = inputs[0].transpose(0, 1), grad.transpose(0, 1)
    assert_like_eager(lambda x, *rest: tiled(block_of(*rest, backend), x, 4), plain, inputs, grad)
    assert launched.count("swiglu") == 6 * (backend == "portable")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_backward_runs_under_the_forwards_autocast(dtype, device, backend):
    inputs, grad = operands(torch.float32, device)
    assert_like_eager(lambda x, *rest: tiled(block_of(*rest, backend), x, 4), plain, inputs, grad * 64, dtype)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (3,)], ids=str)
def test_any_leading_axes_and_a_broadcast_gradient(rows, device):
    inputs, grad = operands(torch.float32, device, rows)
    assert_like_eager(lambda x, *rest: tiled(block_of(*rest), x, 2), plain, inputs, grad.new_ones(()).expand_as(grad))


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["alone", "checkpoint", "reentrant"])
def test_the_backward_drops_what_the_forward_did_and_leaves_the_generator_alone(reentrant, device):
    def kept(block, x):
        return torch.cat([block.forward(piece) for piece in x.split(4)])

    def again(block, x):
        if reentrant is None:
            return tiled(block, x, 4)
        return checkpoint(lambda x: tiled(block, x, 4), x, use_reentrant=reentrant)

    results = []
    for run in (kept, again):
        torch.manual_seed(1)
        inputs, grad = operands(torch.float32, device, (12,))
        out, between = run(block_of(*inputs[1:], dropout=0.5), inputs[0]), torch.rand(4, device=device)
        out.backward(grad)
        results.append([out, between, torch.rand(4, device=device), *(x.grad for x in inputs if x.requires_grad)])
    torch.testing.assert_close(*results, rtol=2e-5, atol=2e-5)


def test_a_checkpoint_does_not_make_the_values_again(device):
    x, calls = normal(6, 8, dtype=torch.float32, device=device), []
    block = Block(lambda x: calls.append("forward") or x.sin(), lambda x: calls.append("graph") or x.sin(), tuple, 8)
    checkpoint(tiled, block, x, 3, use_reentrant=False).sum().backward()
    assert calls == ["forward", "forward", "graph", "graph"]
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_the_tiles_gradients_are_summed_in_float32(device):
    x = torch.ones(300, 8, dtype=torch.bfloat16, device=device)  # Ones added in bfloat16 stop at 256.
    weight = x[0].clone().requires_grad_()
    tiled(simple(lambda x: x * weight, weight), x, 1).backward(x)
    assert weight.grad.tolist() == [300] * 8


def test_parameters_that_are_given_one_gradient_tensor_keep_their_own_sums(device):
    inputs = [normal(*shape, dtype=torch.float32, device=device) for shape in ((6, 8), (8,), (8,))]

    def ours(x, p, q):
        return tiled(simple(lambda x: x * (p + q), p, q), x, 2)

    assert_like_eager(ours, lambda x, p, q: x * (p + q), inputs, torch.randn(6, 8, device=device))


def test_a_parameters_hook_sees_its_whole_gradient_once(device):
    x, seen = torch.ones(6, 8, device=device), []
    weight = x[0].clone().requires_grad_()
    weight.register_hook(lambda grad: seen.append(grad.tolist()) or grad / 2)
    tiled(simple(lambda x: x * weight, weight), x, 2).sum().backward()
    assert (seen, weight.grad.tolist()) == ([[6] * 8], [3] * 8)


@pytest.mark.parametrize("wanted", [False, True])
def test_a_trained_parameter_that_is_not_used_gets_no_gradient(wanted, device):
    x, idle = (normal(6, 8, dtype=torch.float32, device=device, trained=trained) for trained in (wanted, True))
    tiled(simple(lambda x: x * 2, idle), x, 2).sum().backward()
    assert idle.grad is None
    assert not wanted or x.grad.eq(2).all()


def test_parameters_switched_before_the_backward_are_refused(device):
    x, *trained = (normal(4, 8, dtype=torch.float32, device=device) for _ in range(3))
    out = tiled(Block(torch.sin, torch.sin, lambda: trained[-1:], 8), x, 2)
    trained.pop()
    with pytest.raises(RuntimeError, match="changed between its forward and its backward"):
        out.sum().backward()


def test_a_tile_has_rows(device):
    with pytest.raises(ValueError, match="at most 0 rows"):
        tiled(simple(torch.sin), torch.ones(4, 8, device=device), 0)


@pytest.mark.real_buffers
def test_only_the_input_is_kept_and_the_inside_exists_for_one_tile(device):
    inputs, grad = operands(torch.float32, device, (2048,), 8, 256)
    x, block = inputs[0], block_of(*inputs[1:])
    assert [y.data_ptr() for y in kept_for_backward(lambda: tiled(block, x, 128))] == [x.data_ptr()]
    functions = plain, lambda x, *rest: tiled(block_of(*rest), x, 128)
    whole, ours = (peak_bytes(lambda f=f: differentiated(f, inputs, grad), device) for f in functions)
    assert ours < whole / 8
