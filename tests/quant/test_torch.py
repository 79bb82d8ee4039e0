"""The layer as a PyTorch citizen."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.quant.layers import assert_accurate, random_layer
from tests.quant.memory import held_bytes

pytestmark = pytest.mark.real_buffers


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, dtype=torch.float16, device=device)


def with_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    out = function(x)
    out.backward(grad)
    return out.detach(), x.grad


def assert_right(made, function, x, grad):
    out, dx = with_gradient(function, x, grad)
    assert_accurate(out, x, made.weights, made.bias)
    assert_accurate(dx, grad, made.weights.T, times=3)


def test_the_gradient_of_a_sum_whose_strides_are_all_0(made, randn):
    x = randn(2, 3, 256).requires_grad_()
    made.layer(x).sum().backward()
    assert_accurate(x.grad, x.new_ones(2, 3, 48), made.weights.T, times=3)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_an_unfrozen_bias_gets_its_gradient(made, randn, leading):
    grad = randn(*leading, 48)
    assert not made.layer(randn(*leading, 256)).requires_grad
    made.layer.bias.requires_grad_()
    made.layer(randn(*leading, 256)).backward(grad)
    torch.testing.assert_close(made.layer.bias.grad, grad.view(-1, 48).double().sum(0).half())


def test_second_derivatives(made, randn):
    x, grad, probe = randn(3, 256).requires_grad_(), randn(3, 48).requires_grad_(), randn(3, 256)
    (dx,) = torch.autograd.grad(made.layer(x), x, grad, create_graph=True)
    assert_accurate(torch.autograd.grad(dx, grad, probe)[0], probe, made.weights, times=3)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_keeps_only_the_packed_weights(made, randn, row_counts, compiled):
    layer = torch.compile(made.layer, fullgraph=True, backend="aot_eager") if compiled else made.layer
    saved, own = [], {x.data_ptr() for x in made.layer.buffers()}
    hidden = randn(row_counts[-1], 256).requires_grad_() * 2
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (saved.append(x), x)[1], lambda x: x):
        out = layer(hidden)
    assert {x.data_ptr() for x in saved} <= own
    alive = weakref.ref(hidden)
    del hidden
    assert alive() is None
    assert out.requires_grad


def test_nothing_but_the_result_outlives_a_forward(where, device, randn, row_counts):
    layer, x = random_layer(512, 256, order="shuffled", **where).layer, randn(row_counts[-1], 512).requires_grad_()
    gc.collect()
    kept = []
    assert held_bytes(lambda: (kept.append(layer(x)), gc.collect()), device) <= kept[-1].nbytes + 512
    assert kept[-1].grad_fn is not None


def test_lora_trains_through_a_layer(where, randn):
    first, second = random_layer(256, 48, **where), random_layer(48, 256, **where)
    x, down, up = randn(8, 256), randn(4, 256).float() / 16, randn(48, 4).float() / 16

    def gradients(one, two, x):
        a, b = (t.clone().to(x.dtype).requires_grad_() for t in (down, up))
        return torch.autograd.grad(two(one(x) + x @ a.T @ b.T).square().sum(), (a, b))

    exact = gradients(lambda x: x @ first.weights.T, lambda x: x @ second.weights.T, x.double())
    for got, wanted in zip(gradients(first.layer, second.layer, x), exact, strict=True):
        assert (got - wanted).abs().max() < 2e-3 * wanted.abs().max()


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_is_followed(made, device, randn, compiled):
    layer = torch.compile(made.layer, fullgraph=True, backend="aot_eager") if compiled else made.layer
    x, grad = randn(3, 256).float().requires_grad_(), randn(3, 48).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
    out.backward(grad)
    assert x.grad.dtype == torch.float32
    assert_accurate(out.detach(), x.detach().bfloat16(), made.weights, made.bias)
    assert_accurate(x.grad.bfloat16(), grad, made.weights.T, times=3)


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(made, backend, randn, transposed):
    x, packed = randn(3, 2, 48 if transposed else 256).transpose(0, 1).requires_grad_(), made.layer.packed
    bias = None if transposed else made.bias.clone().requires_grad_()
    args = (x, bias, *packed[:4], *packed.packing, backend, transposed)
    assert set(torch.library.opcheck(torch.ops.warpwave.quant_linear, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole(made, device, randn, row_counts, dynamic):
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: made.layer(x.T), fullgraph=True, dynamic=dynamic, backend=compiler)
    for rows in (7, *(count + 1 for count in row_counts)) if dynamic else (7, 7):
        with torch._dynamo.config.patch(error_on_recompile=True):
            x, grad = randn(256, rows), randn(rows, 48)
            got = with_gradient(compiled, x, grad)
        assert all(map(torch.equal, got, with_gradient(lambda x: made.layer(x.T), x, grad)))


def test_compiled_code_serves_layers_of_other_sizes_and_orders(where, randn):
    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    for inputs, outputs, order in ((256, 48, "plain"), (128, 64, "plain"), (384, 16, "shuffled")):
        made = random_layer(inputs, outputs, order=order, bias=True, **where)
        assert_right(made, lambda x, made=made: compiled(made.layer, x), randn(3, inputs), randn(3, outputs))


def test_export(made, randn):
    exported = torch.export.export(made.layer, (randn(3, 256),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    x = randn(5, 256)
    assert torch.equal(exported.module()(x), made.layer(x))


def test_meta_tensors(made):
    out = made.layer.to("meta")(torch.empty(2, 3, 256, dtype=torch.bfloat16, device="meta"))
    assert (out.shape, out.dtype, out.device.type) == ((2, 3, 48), torch.bfloat16, "meta")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_over_x(made, randn, axis):
    x = randn(3, 2, 256)
    assert_accurate(torch.vmap(made.layer, axis)(x.movedim(0, axis)), x, made.weights, made.bias)


def test_vmap_over_stacked_layers(where, randn):
    several, x = [random_layer(256, 48, order="shuffled", bias=True, **where) for _ in range(3)], randn(2, 256)
    state = torch.func.stack_module_state([made.layer for made in several])
    outs = torch.vmap(lambda state: torch.func.functional_call(several[0].layer, state, x))(state)
    for out, made in zip(outs, several, strict=True):
        assert_accurate(out, x, made.weights, made.bias)


@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients(made, randn, compiled):
    function = torch.vmap(torch.func.grad(lambda x, grad: (made.layer(x) * grad).sum()))
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    grad = randn(3, 2, 48)
    assert_accurate(function(randn(3, 2, 256), grad), grad, made.weights.T, times=3)


def test_batched_gradients_of_one_forward(made, randn):
    x, grads = randn(2, 256).requires_grad_(), randn(3, 2, 48)
    (dx,) = torch.autograd.grad(made.layer(x), x, grads, is_grads_batched=True)
    assert_accurate(dx, grads, made.weights.T, times=3)


def test_forward_mode(made, randn):
    x, tangent = randn(3, 256), randn(3, 256)
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(made.layer(forward_ad.make_dual(x, tangent)))
    for out, change in (dual, torch.func.jvp(made.layer, (x,), (tangent,))):
        assert_accurate(out, x, made.weights, made.bias)
        assert_accurate(change, tangent, made.weights, times=3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(made, randn, reentrant):
    def block(x):
        return made.layer(x).sin()

    x, grad = randn(3, 256), randn(3, 48)
    got = with_gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant), x, grad)
    assert all(map(torch.equal, got, with_gradient(block, x, grad)))


def test_inference_mode_and_then_training(made, randn, row_counts):
    for rows in row_counts:
        with torch.inference_mode():
            x = randn(rows, 256)
            assert_accurate(made.layer(x), x, made.weights, made.bias)
        assert_right(made, made.layer, x.clone(), randn(rows, 48))


def test_a_layer_made_in_inference_mode_passes_gradients(where, randn):
    with torch.inference_mode():
        made = random_layer(256, 48, order="shuffled", bias=True, **where)
    assert_right(made, made.layer, randn(3, 256), randn(3, 48))


def test_a_result_may_be_changed_in_place(made, randn):
    x, grad = randn(2, 3, 256), randn(2, 3, 48)
    _, dx = with_gradient(lambda x: made.layer(x).mul_(2), x, grad)
    assert_accurate(dx, 2 * grad, made.weights.T, times=3)
