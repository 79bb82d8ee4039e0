"""Dropout: one mask for a seed, whatever runs it, and a fair one."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpwave as ww
from tests.attn.oracle import assert_right, from_bshd, kept_by_dropout, poison, run, to_bshd
from tests.attn.variants import inputs, slow_on_kernels, thinned


def showing(device, batch=1, heads=1, length=32):
    """q = 0 and v = identity, so the output is the dropped weights."""
    q = torch.zeros(batch, length, heads, 64, dtype=torch.float16, device=device)
    return q, q.clone(), q + torch.eye(length, 64, dtype=q.dtype, device=device)[:, None]


def assert_backward_has_the_same_mask(out, dv):
    """For `showing` inputs and a gradient of v itself."""
    length = out.shape[1]
    torch.testing.assert_close(dv[..., :length], out[..., :length].transpose(1, 3), rtol=2e-3, atol=0)


def assert_fair(flags, rate):
    assert abs(flags.double().mean().item() - rate) < 4.5 * math.sqrt(rate * (1 - rate) / flags.numel())


def test_a_weight_is_dropped_or_scaled_and_the_lse_is_left_alone(backend, device):
    q, k, v = showing(device)
    out, lse, _, _, dv = run(q, k, v, v, dropout=0.25, backend=backend)
    assert out[..., :32].unique().tolist() == pytest.approx([0, 1 / 24], rel=1e-3)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(32)))
    assert_backward_has_the_same_mask(out, dv)


def test_calls_differ_and_a_seed_repeats_them(backend, device):
    def two_calls(seed):
        torch.manual_seed(seed)
        return [ww.attention(*showing(device), dropout=0.5, backend=backend) for _ in range(2)]

    first, again, other = two_calls(1), two_calls(1), two_calls(2)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first)
    assert not any(torch.equal(a, b) for a in first for b in other)


def test_it_draws_on_the_generator_of_the_device_and_only_in_the_forward(backend, device):
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    q, k, v = showing(device)
    before = state()
    ww.attention(q, k, v, dropout=0.0, backend=backend)
    assert torch.equal(state(), before)
    out = ww.attention(q, k, v.requires_grad_(), dropout=0.5, backend=backend)
    after = state()
    out.sum().backward()
    assert not torch.equal(after, before)
    assert torch.equal(state(), after)


@pytest.mark.parametrize("dropout", [0.001, 0.3, 0.9])
def test_kernels_draw_the_mask_of_the_reference(kernel_backend, device, dropout):
    shape = (3, 5, 300, 400) if device == "cuda" else (2, 2, 40, 60)
    kept = kept_by_dropout(device, shape, dropout, 7, kernel_backend, 64)
    assert torch.equal(kept, kept_by_dropout(device, shape, dropout, 7))
    assert kept.any()
    assert not kept.all()


@pytest.mark.parametrize("layout", ["bhsd", "sbhd", "thd"])
def test_every_layout_and_grouping_of_heads_draws_the_same_mask(backend, device, ints, layout):
    q, k, v = showing(device, batch=2, heads=2, length=20)
    tensors, seqs = (q, k[:, :, :1], v[:, :, :1]), None
    if layout == "thd":
        tensors, seqs = (x.flatten(0, 1)[None] for x in tensors), ww.Sequences(ints([0, 20, 40]))
    torch.manual_seed(7)
    out = ww.attention(*(from_bshd(x, layout) for x in tensors), layout=layout, seqs=seqs, dropout=0.3, backend=backend)
    kept = to_bshd(out, layout).reshape(q.shape)[..., :20].transpose(1, 2) != 0
    assert torch.equal(kept, kept_by_dropout(device, (2, 2, 20, 20), 0.3, 7))


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.9, 0.999])
def test_the_rate_is_not_rounded(device, dropout):
    assert_fair(~kept_by_dropout(device, (2, 2, 1024, 256), dropout, 3), dropout)


def test_no_two_batch_rows_heads_queries_or_keys_share_their_draws(device):
    kept = kept_by_dropout(device, (4, 4, 256, 256), 0.5, 3)
    for axis, size in enumerate(kept.shape):
        signs = kept.movedim(axis, 0).flatten(1).float() * 2 - 1
        correlations = (signs @ signs.T / signs.shape[1]).fill_diagonal_(0)
        assert correlations.abs().max() < 5.5 / math.sqrt(kept.numel() / size)
    # Nor do two axes add up to one counter.
    for a in range(4):
        for b in range(a):
            for step in (1, -1):
                assert_fair(kept == kept.roll((1, step), (a, b)), 0.5)


@thinned("dropout", [1e-12, 0.1, 0.9], interpreter=[0.1])
def test_gradients(backend, device, dropout):
    length = 400 if device == "cuda" else 70
    q, k, v = inputs(device, q_len=length, kv_len=length + 9, heads=(2, 1))
    assert_right(q, k, v, dropout=dropout, backend=backend)


@slow_on_kernels
def test_the_mask_follows_a_sequence_wherever_it_lies(backend, device, ints):
    seqs = ww.Sequences(lengths=ints([35, 0, 66]), starts=ints([71, 0, 3]))
    q, k, v = poison(*inputs(device, q_len=110, layout="thd"), seqs)
    assert_right(q, k, v, layout="thd", seqs=seqs, causal=True, dropout=0.3, through_lse=True, backend=backend)


@pytest.mark.real_buffers
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_mask_again(backend, device, reentrant):
    def results(wrap):
        leaves = [x.clone().requires_grad_() for x in tensors]
        torch.manual_seed(5)
        out = wrap(lambda *x: ww.attention(*x, dropout=0.25, backend=backend), *leaves)
        torch.rand(9, device=device)
        out.square().sum().backward()
        return [out, *(x.grad for x in leaves)]

    tensors = inputs(device, q_len=32)
    recomputed = results(lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant))
    assert all(map(torch.equal, recomputed, results(lambda f, *x: f(*x))))


@pytest.mark.real_buffers
def test_compiled_calls_are_neither_merged_nor_frozen(backend, device):
    def twice(q, k, v):
        return [ww.attention(q, k, v, dropout=0.5, backend=backend) for _ in range(2)]

    torch._dynamo.reset()
    compiled = torch.compile(twice, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    q, k, v = showing(device)
    outs = [*compiled(q, k, v.requires_grad_()), *compiled(q, k, v)]
    assert len(torch.stack(outs).detach().unique(dim=0)) == 4
    assert_backward_has_the_same_mask(outs[1], torch.autograd.grad(outs[1], v, v)[0])


@pytest.mark.real_buffers
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness_argument(backend, device, randomness):
    q, k, v = showing(device)
    attend = lambda v: ww.attention(q, k, v, dropout=0.5, backend=backend)  # noqa: E731
    values = torch.stack([v, v]).requires_grad_()
    outs = torch.vmap(attend, randomness=randomness)(values)
    assert torch.equal(*outs) == (randomness == "same")
    assert_backward_has_the_same_mask(outs[:, 0], torch.autograd.grad(outs, values, values)[0][:, 0])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(attend)(values)


@pytest.mark.gpu
def test_replays_of_a_graph_differ_and_a_seed_repeats_them(backend):
    q, k, v = showing("cuda")
    run(q, k, v, v, dropout=0.25, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _, _, _, dv = run(q, k, v, v, dropout=0.25, backend=backend)
    outs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        assert_backward_has_the_same_mask(out, dv)
        outs.append(out.clone())
    assert not torch.equal(outs[0], outs[1])
    assert torch.equal(outs[0], outs[2])


@pytest.mark.gpu
def test_the_mask_does_not_repeat_after_2_to_the_32_draws(kernel_backend):
    # 2**35 weights, in case one counter serves several.
    q = torch.zeros(2, 2**14, 64, 64, dtype=torch.float16, device="cuda")
    v = torch.randn_like(q[:1, :, :1]).repeat(2, 1, 1, 1)
    out = ww.attention(q, v, v, dropout=0.5, backend=kernel_backend)
    assert len(out[:, 0].flatten(0, 1).unique(dim=0)) == 128


@pytest.mark.xfail(strict=True, reason="the backward reads the rounded output, where eager's exact gradient is 0")
def test_dk_of_a_lone_key_under_many_queries_meets_the_bound(device):
    q, k, v = inputs(device, q_len=256, kv_len=1, heads=(6, 1), dtype=torch.bfloat16)
    assert_right(q, k, v, dropout=0.28, backend="reference")
