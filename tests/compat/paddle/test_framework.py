"""With the rest of Paddle: autograd, recomputation, generators, AMP, streams."""

import contextlib
import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("paddle", reason="needs Paddle: make test-frameworks")

import numpy as np
import paddle
import paddle.nn.functional as F
import torch
from paddle.base import core, framework
from paddle.distributed.fleet.utils import recompute
from torch.multiprocessing.reductions import StorageWeakRef

from tests.compat.paddle.cases import assert_same, qkv, randn, results
from warpwave.attn import api
from warpwave.compat.paddle import _sharing, flash_attention, flash_attn_qkvpacked
from warpwave.compat.paddle import scaled_dot_product_attention as sdpa


@pytest.fixture
def calls(monkeypatch):
    """For each call that reaches torch, where q, k, v and the output lie, and weak references to that memory."""
    seen, attend = [], api.attend

    def recording(*args):
        tensors = (*args[:3], attend(*args))
        memory = [StorageWeakRef(x.untyped_storage()) for x in tensors]
        seen.append(SimpleNamespace(pointers=[x.data_ptr() for x in tensors], memory=memory))
        return tensors[3]

    monkeypatch.setattr(api, "attend", recording)
    return seen


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mode", [paddle.enable_grad, paddle.no_grad])
def test_inputs_and_output_are_not_copied(dtype, mode, calls):
    packed = randn(2, 9, 3, 4, 16, dtype=dtype)
    views = [packed[:, :, i] for i in range(3)]
    with mode():
        outs = [sdpa(*views), flash_attn_qkvpacked(packed)[0]]
    for out, call in zip(outs, calls, strict=True):
        assert call.pointers == [x.data_ptr() for x in (*views, out)]
        assert out.dtype == packed.dtype
        assert out.stop_gradient == (mode is paddle.no_grad)


@pytest.mark.parametrize("learning", [0, 1, 2, 3])
def test_only_what_does_not_stop_gradients_gets_one(learning):
    inputs = [*qkv(), randn(9, 9)]
    for i, x in enumerate(inputs):
        x.stop_gradient = i != learning
    wanted = paddle.grad(F.scaled_dot_product_attention(*inputs).square().sum(), inputs[learning])
    with torch.no_grad():  # Torch's mode has no say.
        sdpa(*inputs).square().sum().backward()
    assert [x.grad is not None for x in inputs] == [i == learning for i in range(4)]
    assert_same([inputs[learning].grad], wanted)


def test_expanded_inputs_and_a_negative_scale_have_their_gradients():
    x, row = randn(2, 4, 9, 16), randn(9)
    q, bias = x.transpose([0, 2, 1, 3]), row.expand([2, 1, 9, 9])
    outs = [f(q, q, x.reshape(q.shape), bias, scale=-0.3) for f in (sdpa, F.scaled_dot_product_attention)]
    assert_same(*([out, *paddle.grad(out.square().sum(), [x, row], retain_graph=True)] for out in outs))


def test_reversed_views_are_taken():
    q, k, v = inputs = qkv()
    assert_same(*(results(f(q[:, ::-1], k, v[::-1]), inputs) for f in (sdpa, F.scaled_dot_product_attention)))


def test_a_hook_on_the_output_changes_the_gradients():
    inputs = qkv()
    outs = [f(*inputs) for f in (sdpa, F.scaled_dot_product_attention)]
    for out in outs:
        out.register_hook(lambda grad: grad * 2)
    assert_same(*(paddle.grad(out.square().sum(), inputs) for out in outs))


def test_one_tensor_may_be_query_key_and_value():
    x = randn(2, 9, 4, 16)
    assert_same(*(results(f(x, x, x), [x]) for f in (sdpa, F.scaled_dot_product_attention)))


def test_a_graph_that_grad_retains_gives_the_same_gradient_again():
    inputs = qkv()
    loss = sdpa(*inputs, dropout_p=0.3).square().sum()
    first, second = (paddle.grad(loss, inputs, retain_graph=True) for _ in range(2))
    loss.backward()
    assert_same([*second, *(x.grad for x in inputs)], [*first, *first])


def test_a_second_call_of_backward_raises_where_paddle_would_crash():
    loss = sdpa(*qkv()).square().sum()
    loss.backward(retain_graph=True)
    with pytest.raises((RuntimeError, OSError), match="already passed"):
        loss.backward()


def test_a_second_derivative_is_refused():
    inputs = qkv()
    with pytest.raises((NotImplementedError, OSError), match="second derivative"):
        paddle.grad(sdpa(*inputs).sum(), inputs, create_graph=True)


@pytest.mark.parametrize("changed", [0, 1, 3])
def test_a_change_in_place_before_the_backward_is_refused(changed):
    tensors = [x * 1 for x in qkv()]
    tensors.append(sdpa(tensors[0][:, 2:5], *tensors[1:]))
    tensors[changed].scale_(2.0)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        tensors[3].sum().backward()


@pytest.mark.parametrize("backward", [False, True])
def test_memory_goes_with_the_output_without_the_collector(backward, calls):
    gc.disable()
    try:
        out = sdpa(*qkv())
        if backward:
            out.sum().backward()
        assert not calls[0].memory[3].expired()
        del out
        assert all(x.expired() for x in calls[0].memory)
    finally:
        gc.enable()


def test_a_backward_frees_what_was_saved_though_the_loss_lives_on(calls):
    loss = sdpa(*[randn(2, 9, 4, 16)[:, 2:]] * 3).square().sum()
    loss.backward()
    assert all(x.expired() for x in calls[0].memory)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    "attend",
    [
        lambda x: flash_attn_qkvpacked(x, 0.5)[0],
        lambda x: sdpa(*x.unbind(2), x[0, :, 0, 0, :9].T, 0.5),
        lambda x: sdpa(*x.reshape([3, 2, 9, 4, 16]).unbind(0), dropout_p=0.5),
    ],
    ids=["packed", "strided", "offset"],
)
def test_recomputation_frees_the_output_and_repeats_dropout(reentrant, attend, calls):
    def block(x):
        return attend(x * 2).square()

    def step(run):
        paddle.seed(1)
        x = randn(2, 9, 3, 4, 16)
        out = run(x)
        freed = all(memory.expired() for memory in calls[-1].memory)
        later = sdpa(*qkv(), dropout_p=0.5)
        out.sum().backward()
        return freed, [out, x.grad, later, sdpa(*qkv(), dropout_p=0.5)]

    kept, recomputed = step(block), step(lambda x: recompute(block, x, use_reentrant=reentrant))
    assert (kept[0], recomputed[0]) == (False, True)
    assert_same(recomputed[1], kept[1])


def test_dropout_follows_paddles_seed_and_leaves_torchs_alone():
    inputs, state = qkv(), torch.get_rng_state()

    def two_draws(seed):
        paddle.seed(seed)
        return [sdpa(*inputs, dropout_p=0.5).numpy().tobytes() for _ in range(2)]

    assert two_draws(1) == two_draws(1)
    assert len({*two_draws(1), *two_draws(2)}) == 4
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_drops_its_share_and_the_backward_drops_the_same():
    zeros, v = paddle.zeros([1, 64, 1, 64]), paddle.eye(64).reshape([1, 64, 1, 64])
    v.stop_gradient = False
    weights = sdpa(zeros, zeros, v, dropout_p=0.25)
    np.testing.assert_allclose(np.unique(weights.numpy()), [0, 1 / 48], rtol=1e-6)
    assert abs((weights.numpy() == 0).mean() - 0.25) < 0.03
    assert_same([paddle.grad(weights, v, v.detach())[0][0, :, 0]], [weights[0, :, 0].T])


def test_a_fixed_seed_or_a_named_generator_takes_the_place_of_the_default():
    inputs = qkv()

    def draw(**how):
        return flash_attention(*inputs, 0.5, **how)[0].numpy().tobytes()

    a, b, c, d = (draw(fixed_seed_offset=paddle.to_tensor(pair)) for pair in ([7, 0], [7, 0], [7, 4], [8, 0]))
    assert a == b and len({a, c, d}) == 3
    for name in ("one", "other"):
        core.set_random_seed_generator(name, 11)
    assert draw(rng_name="one") == draw(rng_name="other") != draw(rng_name="one")


@contextlib.contextmanager
def auto_cast(dtype, **options):
    """On a CPU, Paddle's own switches itself off. This sets what it sets on a GPU."""
    tracer = framework._dygraph_tracer()
    with pytest.warns(UserWarning, match="no effect"), paddle.amp.auto_cast(dtype=dtype, **options):
        tracer._amp_level, tracer._amp_dtype = core.AmpLevel.O1, dtype
        yield


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_amp_casts_the_operands_and_gradients_return_in_their_dtype(dtype):
    inputs = [*qkv()[:2], qkv(dtype=dtype)[2]]
    with auto_cast(dtype):
        out = sdpa(*inputs)
    assert_same(results(out, inputs), results(sdpa(*(x.astype(dtype) for x in inputs)), inputs))
    with auto_cast(dtype, custom_black_list={"flash_attn"}):
        assert sdpa(*inputs).dtype == paddle.float32


@pytest.mark.parametrize("attend", [lambda x: sdpa(*x.unbind(2)), lambda x: flash_attn_qkvpacked(x, causal=True)[0]])
def test_to_static_runs_attention_between_its_graphs(attend):
    def block(x):
        return attend(x * 2) * 3

    converted = paddle.jit.to_static(block, backend=None)
    for _ in range(2):
        x = randn(2, 9, 3, 4, 16)
        assert_same(results(converted(x), [x]), results(block(x), [x]))


def test_a_static_graph_is_refused():
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [2, 9, 4, 16])
        with pytest.raises(NotImplementedError, match="static graph"):
            sdpa(x, x, x)


@pytest.mark.parametrize(("handle", "wanted"), [(0, ("default", 1)), (77, (77, 1))])
def test_on_a_gpu_torch_is_given_paddles_current_stream(handle, wanted, monkeypatch):
    """With stand-ins for both sides' streams."""
    entered, place = [], SimpleNamespace(is_gpu_place=lambda: True, gpu_device_id=lambda: 1)
    streams = {"gpu:1": SimpleNamespace(stream_base=SimpleNamespace(raw_stream=handle))}
    monkeypatch.setattr(paddle.device, "current_stream", streams.get)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *args: args)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda index: ("default", index))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext(entered.append(stream)))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: len(entered) > 1)
    with _sharing.on_paddles_stream(place):
        assert entered == [wanted]
    with pytest.raises(NotImplementedError, match="CUDA graph"), _sharing.on_paddles_stream(place):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("order", ["torch, paddle", "paddle, torch"])
def test_the_frameworks_load_in_either_order(order):
    code = f"""
import {order}
from warpwave.compat.paddle import flash_attention
x = paddle.ones([1, 4, 1, 8])
x.stop_gradient = False
flash_attention(x, x, x)[0].sum().backward()
print(round(x.grad.sum().item()))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (0, "32\n"), result.stderr
