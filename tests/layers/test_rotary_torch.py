"""The rotary op as a PyTorch citizen."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpwave as ww
from tests.attn.oracle import random_qkv
from tests.layers.rotary_oracle import rotated, tables
from warpwave.layers.rotary import ops
from warpwave.layers.rotary.problem import NO_EXTENTS, Setting

pytestmark = pytest.mark.real_buffers


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def qk(device):
    return random_qkv(device, batch=3, q_len=9, heads=(2, 1), dtype=torch.float32)[:2]


@pytest.fixture
def rotate(backend, device):
    cos, sin = tables(80, 12, device)
    return lambda q, k: ops.rotate(q, k, cos, sin, NO_EXTENTS, Setting(backend=backend))


@pytest.fixture
def plain(device):
    cos, sin = tables(80, 12, device)
    return lambda q, k: rotated(q, k, cos, sin)


def loss_of(rotate):
    return lambda q, k: sum(x.sin().sum() for x in rotate(q, k))


def gradients(loss, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    loss(*leaves).backward()
    return tuple(x.grad for x in leaves)


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(backend, device, ints, packed):
    layout = "thd" if packed else "bhsd"
    q, k, _ = (x.requires_grad_() for x in random_qkv(device, q_len=9, heads=(2, 1), layout=layout))
    extents = (ints([0, 4, 8]), None, None) * 2 if packed else NO_EXTENTS
    arguments = (q, k, *tables(9, 16, device), *extents, *Setting(layout, backend=backend))
    assert set(torch.library.opcheck(torch.ops.warpwave.rotary, arguments).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_length(rotate, plain, device):
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(loss_of(rotate), fullgraph=True, dynamic=True, backend=compiler)
    for q_len, kv_len in ((5, 40), (70, 7)):
        q, k, _ = random_qkv(device, q_len=q_len, kv_len=kv_len, dtype=torch.float32)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(gradients(compiled, q, k), gradients(loss_of(plain), q, k))


def test_per_sample_gradients(rotate, plain, qk):
    gradient = torch.func.grad(lambda q, k: loss_of(rotate)(q[None], k[None]), argnums=(0, 1))
    torch.testing.assert_close(torch.vmap(gradient)(*qk), gradients(loss_of(plain), *qk))


def test_torch_func_inside_compiled_code(rotate, plain, qk):
    compiled = torch.compile(torch.func.grad(loss_of(rotate), argnums=(0, 1)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*qk), gradients(loss_of(plain), *qk))


def test_vmap_over_queries_with_shared_keys(rotate, plain, qk):
    def looped(queries, k):
        return tuple(map(torch.stack, zip(*(plain(q, k) for q in queries.unbind(3)), strict=True)))

    inputs, mapped = (torch.stack([qk[0], -2 * qk[0]], 3), qk[1]), torch.vmap(rotate, in_dims=(3, None))
    torch.testing.assert_close(mapped(*inputs), looped(*inputs))
    torch.testing.assert_close(gradients(loss_of(mapped), *inputs), gradients(loss_of(looped), *inputs))


def test_vmap_over_lengths_and_tables(backend, device, ints, qk):
    def rotate(cos, sin, lengths):
        return ops.rotate(*qk, cos, sin, (None, lengths, None) * 2, Setting(backend=backend))

    (cos, sin), lengths = torch.randn(2, 2, 9, 16, device=device), ints([[9, 0, 4], [1, 2, 3]])
    got = torch.vmap(rotate)(cos, sin, lengths)
    for i in range(2):
        wanted = rotated(*qk, cos[i], sin[i], seqs=ww.Sequences(lengths=lengths[i]))
        torch.testing.assert_close([x[i] for x in got], list(wanted))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(rotate, plain, qk, reentrant):
    got = gradients(lambda *x: checkpoint(loss_of(rotate), *x, use_reentrant=reentrant), *qk)
    torch.testing.assert_close(got, gradients(loss_of(plain), *qk))


def test_second_derivatives(rotate, plain, qk):
    def penalty(rotate):
        return lambda q, k: torch.autograd.grad(loss_of(rotate)(q, k), q, create_graph=True)[0].cos().sum() + k.sum()

    torch.testing.assert_close(gradients(penalty(rotate), *qk), gradients(penalty(plain), *qk))


def test_gradients_that_are_batched_or_zero_by_a_flag(rotate, plain, qk):
    q, k = qk[0].requires_grad_(), qk[1]
    douts = torch.randn(2, *q.shape, device=q.device)
    got, wanted = (torch.autograd.grad(f(q, k)[0], q, douts, is_grads_batched=True) for f in (rotate, plain))
    torch.testing.assert_close(got, wanted)
    assert not torch.autograd.grad(rotate(q, k)[0].sgn().sum(), q)[0].any()


def test_compiled_autograd_after_an_eager_forward(rotate, plain, qk):
    q, k = (x.clone().requires_grad_() for x in qk)
    loss = loss_of(rotate)(q, k)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close((q.grad, k.grad), gradients(loss_of(plain), *qk))


def test_derivatives_we_lack_are_refused_not_dropped(device, qk):
    cos, sin = tables(9, 16, device)
    loss = lambda q, cos: ops.rotate(q, qk[1], cos, sin, NO_EXTENTS, Setting())[0].sum()  # noqa: E731
    with pytest.raises(NotImplementedError, match=r"rotary\.cos requires gradients"):
        torch.func.grad(lambda cos: torch.vmap(loss, (None, 0))(qk[0], cos).sum())(cos[None])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        loss(torch.autograd.forward_ad.make_dual(qk[0], qk[0]), cos)


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths(ints):
    q, k, _ = random_qkv("cuda", q_len=300, layout="thd", dtype=torch.float32)
    (cos, sin), totals = tables(300, 16, "cuda"), ints([0, 100, 300])
    arguments = (q, k, cos, sin, (totals, None, None) * 2, Setting("thd", backend="portable"))
    ops.rotate(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ops.rotate(*arguments)
    totals.copy_(ints([0, 7, 280]))
    graph.replay()
    torch.testing.assert_close(got, rotated(q, k, cos, sin, layout="thd", seqs=ww.Sequences(totals)))
