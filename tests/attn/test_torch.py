"""Attention as a PyTorch citizen."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpwave as ww
import warpwave.attn.autograd  # Gives the forward op its gradient.
from tests.attn.oracle import assert_within_contract, eager, random_qkv, with_gradients
from warpwave.attn import ops
from warpwave.attn.problem import NO_INDICES, Indices, Options

pytestmark = pytest.mark.real_buffers


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def assert_all_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(backend, device, ints, packed):
    layout = "thd" if packed else "bhsd"
    q, k, v = (x.requires_grad_() for x in random_qkv(device, q_len=9, heads=(2, 1), layout=layout))
    totals, end = ints([0, 4, 8]), ints([[3] * 4])
    indices = Indices(q_cu_seqlens=totals, kv_cu_seqlens=totals, first=end * 0, end=end) if packed else NO_INDICES
    rest = ops.pack(indices, (), Options(layout, right=0, backend=backend))
    results = torch.library.opcheck(torch.ops.warpwave.attention_forward, (q, k, v, *rest, None, None))
    out, lse = ops.forward(q, k, v, *rest, None, None)
    tensors = [x.detach() for x in (q, k, v, out, lse, torch.randn_like(out), torch.randn_like(lse))]
    results = [
        *results.values(),
        *torch.library.opcheck(torch.ops.warpwave.attention_backward, (*tensors, *rest)).values(),
    ]
    assert set(results) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_length(backend, device):
    def attend(q, k, v):
        views = (x.transpose(1, 2) for x in (q * 2, k, v))
        return ww.attention(*views, causal=True, scale=0.1, return_lse=True, backend=backend)

    compiled = torch.compile(
        attend, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for length in (128, 196, 257) if device == "cuda" else (40, 70):
        q, k, v = random_qkv(device, q_len=length, layout="bhsd")
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = with_gradients(compiled, q, k, v, v.transpose(1, 2))
        assert_all_close(got, with_gradients(attend, q, k, v, v.transpose(1, 2)))


def test_sequences_and_spans_made_inside_compiled_code(backend, device, ints):
    def attend(q, k, v, totals, end):
        seqs, mask = ww.Sequences(totals, max_length=q.shape[0]), ww.KeySpans(end * 0, end)
        return ww.attention(
            q, k, v, layout="thd", seqs=seqs, mask=mask, window=(9, 0), return_lse=True, backend=backend
        )

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for totals in ([0, 4, 30], [0, 9, 9, 41]):
        q, k, v = random_qkv(device, q_len=totals[-1], layout="thd")
        rest = (ints(totals), ints([[20] * 40]))
        assert_all_close(*(with_gradients(lambda *x, f=f, r=rest: f(*x, *r), q, k, v, v) for f in (compiled, attend)))


@pytest.mark.gpu
def test_compiled_with_cuda_graphs(kernel_backend):
    attend = lambda *x: ww.attention(*x, causal=True, return_lse=True, backend=kernel_backend)  # noqa: E731
    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        q, k, v = random_qkv("cuda", q_len=200)
        assert_all_close([x.clone() for x in with_gradients(compiled, q, k, v, v)], with_gradients(attend, q, k, v, v))


def test_a_longest_length_read_inside_compiled_code(device, ints):
    def attend(x, totals):
        return ww.attention(x, x, x, layout="thd", seqs=ww.Sequences(totals, max_length=totals.diff().max().item()))

    inputs = (random_qkv(device, layout="thd")[0], ints([0, 4, 30]))
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs), attend(*inputs))


def test_torch_func_inside_compiled_code(device):
    q, k, v = random_qkv(device)
    compiled = lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")  # noqa: E731
    attend = lambda q: ww.attention(q, k, v) + q  # noqa: E731
    gradient = torch.func.grad(lambda q: attend(q).square().sum())
    assert torch.equal(compiled(gradient)(q), gradient(q))
    assert torch.equal(compiled(torch.vmap(attend))(q[None])[0], attend(q))
    with pytest.raises(RuntimeError, match="jvp"):
        compiled(lambda q: torch.func.jvp(attend, (q,), (q,)))(q)


def test_compiled_autograd_after_an_eager_forward(device):
    q, k, v = random_qkv(device)
    (wanted,) = torch.autograd.grad(ww.attention(q.requires_grad_(), k, v).sum(), q)
    loss = ww.attention(q, k, v).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert torch.equal(q.grad, wanted)


def test_a_gradient_that_is_zero_by_a_flag(backend, device):
    q, k, v = random_qkv(device)
    ww.attention(q.requires_grad_(), k, v, backend=backend).sgn().sum().backward()
    assert not q.grad.any()


def test_lengths_in_a_wrapper_with_no_storage(backend, device, ints):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    q, k, v = random_qkv(device)
    lengths = (ints([20]), AsyncCollectiveTensor(ints([20])))
    assert torch.equal(*(ww.attention(q, k, v, seqs=ww.Sequences(lengths=x), backend=backend) for x in lengths))


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return ww.attention(q, k, v, causal=True)

    inputs = tuple(random_qkv(device))
    assert torch.equal(torch.export.export(Model(), inputs).module()(*inputs), Model()(*inputs))


def test_meta_tensors():
    out, lse = ww.attention(*random_qkv("meta", dims=(32, 8)), return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((1, 33, 2, 8), (1, 2, 33), True)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
def test_vmap_over_queries_equals_a_loop(backend, device, ints, layout):
    q, k, v = random_qkv(device, q_len=20, heads=(4, 2), layout=layout)
    queries = torch.stack([q, -q, q * 2], dim=2)
    seqs = ww.Sequences(ints([0, 7, 20])) if layout == "thd" else None
    attend = lambda *x: ww.attention(*x, layout=layout, seqs=seqs, causal=True, return_lse=True, backend=backend)  # noqa: E731

    def looped(queries, k, v):
        return [torch.stack(x) for x in zip(*(attend(q, k, v) for q in queries.unbind(2)), strict=True)]

    dout = torch.stack([q, q, -q])
    got = with_gradients(torch.vmap(attend, in_dims=(2, None, None)), queries, k, v, dout)
    for a, b in zip(got, with_gradients(looped, queries, k, v, dout), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2 * torch.finfo(q.dtype).eps * b.abs().max().item())


def test_vmap_over_lengths(backend, device, ints):
    q, k, v = random_qkv(device, q_len=20)
    attend = lambda lengths: ww.attention(q, k, v, seqs=ww.Sequences(lengths=lengths), backend=backend)  # noqa: E731
    lengths = ints([[20], [3], [0]])
    assert torch.equal(torch.vmap(attend)(lengths), torch.stack([attend(x) for x in lengths]))


def test_per_sample_gradients(backend, device):
    q, k, v = random_qkv(device, batch=3, q_len=20)
    loss = lambda *x: ww.attention(*(t[None] for t in x), causal=True, backend=backend).float().square().sum()  # noqa: E731
    got = torch.vmap(torch.func.grad(loss, argnums=(0, 1, 2)))(q, k, v)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    assert_all_close(got, torch.autograd.grad(sum(map(loss, *leaves)), leaves))


def test_batched_gradients_of_one_forward(backend, device):
    q, k, v = random_qkv(device, q_len=20)
    out = ww.attention(q.requires_grad_(), k, v, backend=backend)
    douts = torch.stack([v, k])
    wanted = [torch.autograd.grad(out, q, dout, retain_graph=True)[0] for dout in douts]
    assert_all_close(torch.autograd.grad(out, q, douts, is_grads_batched=True)[0], wanted)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_takes_mixed_dtypes(backend, device, compiled):
    q, k, v = random_qkv(device, dtype=torch.float32)
    v = v.bfloat16()

    def attend(*x):
        with torch.autocast(device, torch.bfloat16):
            return ww.attention(*x, return_lse=True, backend=backend)

    got = with_gradients(torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend, q, k, v, v)
    assert [x.dtype for x in got] == [torch.bfloat16, torch.float32, torch.float32, torch.float32, torch.bfloat16]
    wanted = with_gradients(
        lambda *x: ww.attention(*x, return_lse=True, backend=backend), q.bfloat16(), k.bfloat16(), v, v
    )
    assert all(torch.equal(a, b.to(a.dtype)) for a, b in zip(got, wanted, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, device, ints, reentrant):
    def gradients(wrap):
        leaves = [x.clone().requires_grad_() for x in inputs]
        wrap(
            lambda *x: ww.attention(*x, seqs=ww.Sequences(lengths=ints([30])), backend=backend), *leaves
        ).sum().backward()
        return [x.grad for x in leaves]

    inputs = random_qkv(device)
    recomputed = gradients(lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant))
    assert all(map(torch.equal, recomputed, gradients(lambda f, *x: f(*x))))


def test_saved_tensors_may_come_back_with_other_strides(backend, device):
    q, k, v = (x.transpose(1, 2) for x in random_qkv(device, layout="bhsd"))
    attend = lambda *x: ww.attention(*x, return_lse=True, backend=backend)  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        got = with_gradients(attend, q, k, v, v)
    assert all(map(torch.equal, got, with_gradients(attend, q, k, v, v)))


def test_only_some_inputs_need_gradients(backend, device):
    q, k, v = random_qkv(device)
    wanted = with_gradients(lambda *x: ww.attention(*x, return_lse=True, backend=backend), q, k, v, q)[4]
    ww.attention(q, k, v.requires_grad_(), backend=backend).backward(q)
    assert torch.equal(v.grad, wanted)


def test_lengths_changed_before_the_backward_are_refused(device, ints):
    q, k, v = random_qkv(device)
    lengths = ints([30])
    out = ww.attention(q.requires_grad_(), k, v, seqs=ww.Sequences(lengths=lengths))
    lengths -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_derivatives_we_lack_are_refused_not_dropped(device):
    q, k, v = random_qkv(device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ww.attention(torch.autograd.forward_ad.make_dual(q, q), k, v)
    (dq,) = torch.autograd.grad(ww.attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.sum().backward()


def test_pieces_with_position_offsets_add_up_to_the_whole(backend, device):
    # What ring attention needs: the backward of a piece of the keys, from the out and LSE of all of them.
    q, k, v = random_qkv(device, q_len=140, heads=(1, 1))
    options = {"causal": True, "window": (90, 0)}
    out, lse = ww.attention(q, k, v, return_lse=True, backend=backend, **options)
    grads = [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)]
    for rows in (slice(0, 75), slice(75, 140)):
        for keys in (slice(0, 40), slice(40, 140)):
            piece = Options(
                left=90, right=0, bottom_right=False, backend=backend, q_offset=rows.start, kv_offset=keys.start
            )
            tensors = (q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[..., rows], v[:, rows], None)
            for total, at, part in zip(
                grads, (rows, keys, keys), ops.backward(*tensors, *ops.pack(NO_INDICES, (), piece)), strict=True
            ):
                total[:, at] += part
    exact, in_dtype = (
        with_gradients(lambda *x: eager(*x, **options), *(x.to(t) for x in (q, k, v, v)))
        for t in (torch.float64, q.dtype)
    )
    for i, name in enumerate(("dq", "dk", "dv")):
        assert_within_contract(name, grads[i].to(q.dtype), exact[2 + i], in_dtype[2 + i])


def test_the_schemas_that_exported_programs_hold_stay_as_they_are():
    settings = (
        "Tensor? q_cu_seqlens, Tensor? q_lengths, Tensor? q_starts, Tensor? kv_cu_seqlens, Tensor? kv_lengths, "
        "Tensor? kv_starts, Tensor? first, Tensor? end, Tensor? valid, Tensor[] extras, str layout, SymInt? left, "
        "SymInt? right, bool bottom_right, float? scale, bool deterministic, str? backend, SymInt q_offset, "
        "SymInt kv_offset, str names, float dropout, float? softcap, str? score_mod, SymInt[] score_ints, "
        "float[] score_floats, str? mask, SymInt[] mask_ints, float[] mask_floats, SymInt[] mask_shape, "
        "SymInt[] max_lengths, int[] gradients"
    )
    assert f"Tensor v, {settings}, SymInt? max_q" in str(torch.ops.warpwave.attention_forward.default._schema)
    assert f"Tensor? dlse, {settings})" in str(torch.ops.warpwave.attention_backward.default._schema)
