"""The variants under torch.compile, torch.func, autocast and checkpointing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import warpwave as ww
from tests.attn.oracle import with_gradients
from tests.attn.variants import (
    document_ids,
    inputs,
    key_table,
    same_document,
    slow_in_the_interpreter,
    slow_on_a_gpu,
    slow_on_kernels,
)

pytestmark = pytest.mark.real_buffers


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def operands(device, length=20):
    """q, k, v, sinks, bias and a captured table."""
    extras = (torch.randn(shape, device=device) for shape in ((2,), (1, 2, length, length), (2, length)))
    return [*inputs(device, q_len=length, heads=(2, 1)), *extras]


def everything(backend, mask=None):
    """A function of `operands` that uses each option but rotary and dropout."""

    def attend(q, k, v, sinks, bias, table):
        alibi = torch.full((2,), 0.1, device=q.device)
        given = mask or same_document(torch.arange(q.shape[1], device=q.device) // 12)
        options = {"softcap": 5.0, "alibi": alibi, "sinks": sinks, "bias": bias, "score_mod": key_table(table)}
        return ww.attention(q, k, v, mask=given, return_lse=True, backend=backend, **options)

    return attend


def results(attend, tensors):
    return with_gradients(attend, *tensors[:3], tensors[0], learned=tensors[3:])


def assert_all_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-3 * b.abs().max().item())


def compiled(function, device, **options):
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


class Calls(TorchDispatchMode):
    """The last arguments of each of our ops."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "warpwave":
            self.arguments[op] = args
        return op(*args, **(kwargs or {}))


@slow_in_the_interpreter
@pytest.mark.parametrize("options", ["everything", "dropout"])
def test_opcheck(backend, device, options):
    tensors = operands(device, 9)
    attend = everything(backend)
    if options == "dropout":
        tensors, attend = tensors[:3], lambda *x: ww.attention(*x, dropout=0.3, return_lse=True, backend=backend)
    with Calls() as calls:
        results(attend, tensors)
    assert {torch.ops.warpwave.attention_forward.default, torch.ops.warpwave.attention_backward.default} <= {
        *calls.arguments
    }
    for op, args in calls.arguments.items():
        if "backward" in op.name():
            args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@slow_in_the_interpreter
def test_one_compiled_graph_serves_every_length_and_captured_value(backend, device):
    attend = everything(backend)
    graph = compiled(attend, device, dynamic=True)
    for length in (128, 196, 257) if device == "cuda" else (20, 29):
        tensors = operands(device, length)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = results(graph, tensors)
        assert_all_close(got, results(attend, tensors))


@slow_in_the_interpreter
@pytest.mark.parametrize("built", ["outside", "inside"])
def test_a_block_mask_in_compiled_code(backend, device, built):
    def attend(*tensors):
        given = mask if built == "outside" else ww.block_mask(same_document(ids), None, None, 20, 20, device=device)
        return everything(backend, given)(*tensors)

    graph, tensors = compiled(attend, device), operands(device)
    for first in (20, 7):
        ids = document_ids(device, first, 20 - first)
        mask = ww.block_mask(same_document(ids), None, None, 20, 20, device=device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = results(graph, tensors)
        assert_all_close(got, results(attend, tensors))


@slow_on_kernels
def test_compiled_code_follows_python_numbers(backend, device):
    def attend(x, gain, reach, softcap):
        score_mod = lambda score, b, h, q_idx, kv_idx: score * gain  # noqa: E731
        mask = lambda b, h, q_idx, kv_idx: abs(q_idx - kv_idx) < reach  # noqa: E731
        return ww.attention(x, x, x, score_mod=score_mod, mask=mask, softcap=softcap, backend=backend)

    graph, x = compiled(attend, device), inputs(device, q_len=12, heads=(1, 1))[0]
    for numbers in ((0.5, 3, 2.0), (0.25, 5, 3.0), (-1.0, 2, 1.0)):
        assert torch.equal(graph(x, *numbers), attend(x, *numbers))


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return everything(None)(*tensors)

    exported, tensors = torch.export.export(Model(), tuple(operands(device))).module(), operands(device)
    assert all(map(torch.equal, exported(*tensors), Model()(*tensors)))


def test_meta_tensors():
    tensors = [x.to("meta") for x in operands("cpu")]
    assert [x.shape for x in results(everything(None), tensors)[2:]] == [x.shape for x in tensors]


@slow_in_the_interpreter
@pytest.mark.parametrize("mapped", [(0,), (3, 4), (5,)], ids=["queries", "sinks and bias", "captured table"])
def test_vmap_equals_a_loop(backend, device, mapped):
    attend, tensors = everything(backend), operands(device)
    tensors = [torch.stack([x, -2 * x]) if i in mapped else x for i, x in enumerate(tensors)]

    def looped(*tensors):
        each = (attend(*(x[n] if i in mapped else x for i, x in enumerate(tensors))) for n in range(2))
        return [torch.stack(x) for x in zip(*each, strict=True)]

    vmapped = torch.vmap(attend, in_dims=tuple(0 if i in mapped else None for i in range(6)))
    dout = torch.randn(2, 1, 20, 2, 64).to(tensors[0])
    assert_all_close(*(with_gradients(f, *tensors[:3], dout, learned=tensors[3:]) for f in (vmapped, looped)))


@slow_in_the_interpreter
def test_vmap_over_a_tensor_that_a_mask_captures(backend, device):
    q, k, v = inputs(device, q_len=20)
    attend = lambda ids: ww.attention(q, k, v, mask=same_document(ids), backend=backend)  # noqa: E731
    ids = torch.stack([document_ids(device, 20), document_ids(device, 3, 17)])
    assert torch.equal(torch.vmap(attend)(ids), torch.stack([attend(x) for x in ids]))


@slow_in_the_interpreter
def test_per_sample_gradients_of_shared_sinks_bias_and_table(backend, device):
    q, *rest = operands(device)
    loss = lambda *x: everything(backend)(*x)[0].float().square().sum()  # noqa: E731
    queries = torch.stack([q, -q])
    got = torch.vmap(torch.func.grad(loss, argnums=(3, 4, 5)), in_dims=(0, *[None] * 5))(queries, *rest)
    leaves = [x.requires_grad_() for x in rest[2:]]
    wanted = zip(*(torch.autograd.grad(loss(q, *rest), leaves) for q in queries), strict=True)
    assert_all_close(got, map(torch.stack, wanted))


def test_torch_func_inside_compiled_code(device):
    tensors = operands(device)
    gradient = torch.func.grad(lambda *x: everything(None)(*x)[0].float().square().sum(), argnums=(0, 3, 4, 5))
    assert_all_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(*tensors), gradient(*tensors))


def test_autocast_rounds_q_k_and_v_alone(backend, device):
    tensors = operands(device)
    tensors[4][..., 3, :] = torch.finfo(torch.float32).min

    def attend(*x):
        with torch.autocast(device, torch.float16):
            return everything(backend)(*x)

    got, wanted = results(attend, [x.float() for x in tensors]), results(everything(backend), tensors)
    assert [x.dtype for x in got] == [torch.float16] + [torch.float32] * 7
    assert all(map(torch.equal, got[:2], wanted[:2]))
    assert_all_close(got[2:], (x.float() for x in wanted[2:]))


@slow_in_the_interpreter
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, device, reentrant):
    def gradients(attend):
        leaves = [x.clone().requires_grad_() for x in tensors]
        attend(*leaves)[0].backward(tensors[0])
        return [x.grad for x in leaves]

    tensors = operands(device)
    recomputed = gradients(lambda *x: checkpoint(everything(backend), *x, use_reentrant=reentrant))
    assert_all_close(recomputed, gradients(everything(backend)))


@slow_on_a_gpu
def test_saved_tensors_may_come_back_with_other_strides(backend, device):
    flip = lambda x: x.permute(*reversed(range(x.ndim)))  # noqa: E731
    tensors = operands(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: flip(x).contiguous(), flip):
        got = results(everything(backend), tensors)
    assert_all_close(got, results(everything(backend), tensors))


@pytest.mark.parametrize("which", [3, 4, 5], ids=["sinks", "bias", "captured table"])
def test_a_tangent_is_refused_not_dropped(device, which):
    tensors = operands(device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        tensors[which] = torch.autograd.forward_ad.make_dual(tensors[which], tensors[which])
        everything(None)(*tensors)
