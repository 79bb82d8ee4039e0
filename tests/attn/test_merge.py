import math
import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import warpwave as ww
from tests.attn.oracle import random_qkv, with_gradients
from warpwave.attn.problem import LAYOUTS


def attend(q, k, v, layout, **options):
    if layout == "thd":
        for name, x in (("seqs", q), ("kv_seqs", k)):
            options[name] = ww.Sequences(torch.tensor([0, len(x)], device=x.device))
    return ww.attention(q, k, v, layout=layout, return_lse=True, **options)


def in_pieces(q, k, v, *, cuts, layout, stacked=False, mask=None, **options):
    axis, pieces = layout.index("t" if layout == "thd" else "s"), []
    for first, end in pairwise(cuts):
        keys, values = (x.narrow(axis, first, end - first) for x in (k, v))
        masking = {} if mask is None else {"mask": mask[:, first:end]}
        pieces.append(attend(q, keys, values, layout, **masking, **options))
    outs, lses = zip(*pieces, strict=True)
    return ww.merge(*(torch.stack(x) if stacked else x for x in (outs, lses)), layout=layout)


def assert_equals_uncut(qkv, cuts, stacked=False, **options):
    uncut = partial(attend, **options)
    grads = [torch.randn_like(x) for x in uncut(*qkv)]
    got = with_gradients(partial(in_pieces, cuts=cuts, stacked=stacked, **options), *qkv, *grads)
    for x, want in zip(got, with_gradients(uncut, *qkv, *grads), strict=True):
        assert_close(x, want)
        assert x.is_contiguous()


def random_pieces(device, count=3, dtype=torch.float32, length=5):
    """Query 0 has no keys at all, and query 1 none in the first piece. Those outputs hold NaN and infinity."""
    outs, lses = torch.randn(count, 2, length, 3, 4).to(device, dtype), torch.randn(count, 2, 3, length).to(device)
    outs[:, :, 0], outs[0, :, 1] = math.nan, math.inf
    lses[..., 0] = lses[0, ..., 1] = -math.inf
    return outs, lses


def differentiated(merge, outs, lses):
    leaves = [x.detach().requires_grad_() for x in (outs, lses)]
    results = merge(*leaves)
    return *results, *torch.autograd.grad(results, leaves, [x.detach().cos() for x in results])


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_gives_the_results_and_gradients_of_the_uncut_call(device, seed):
    draw, layout = random.Random(seed), LAYOUTS[seed % 4]
    sizes = {"batch": 1 if layout == "thd" else 3, "q_len": 5, "kv_len": 50, "heads": (4, 2), "dims": (16, 8)}
    qkv = random_qkv(device, **sizes, dtype=torch.float32, layout=layout)
    cuts = [0, *sorted(draw.choices([0, 1, 20, 49, 50], k=draw.randrange(5))), 50]
    mask = torch.rand(5, 50, device=device) < torch.tensor([0, 0.05, 0.2, 0.5, 1], device=device)[:, None]
    masking = {} if layout == "thd" else {"mask": mask}
    assert_equals_uncut(qkv, cuts, draw.random() < 0.5, layout=layout, backend="reference", **masking)


def test_pieces_from_the_portable_kernels_merge_into_the_uncut_call(device):
    pytest.importorskip("triton")
    qkv = random_qkv(device, q_len=5, kv_len=50, heads=(1, 1), dtype=torch.float32)
    assert_equals_uncut(qkv, [0, 20, 50], layout="bshd", backend="portable")


@pytest.mark.parametrize("offset", [0, 1e4, -1e4])
def test_pieces_count_by_their_lse(device, offset):
    outs = [torch.full((1, 1, 2), value, device=device) for value in (1.0, 6.0)]
    lses = [torch.full((1, 1), math.log(keys) + offset, dtype=torch.float64, device=device) for keys in (20, 30)]
    out, lse = ww.merge(outs, lses, layout="thd")
    assert out.flatten().tolist() == pytest.approx([4, 4])
    assert lse.item() - offset == pytest.approx(math.log(50))


def test_a_piece_with_no_keys_adds_nothing_and_gets_zero_gradients(device):
    outs, lses = random_pieces(device)
    out, lse, douts, dlses = differentiated(ww.merge, outs, lses)  # The LSE's own gradient is NaN at query 0.
    assert not any(x.any() for x in (out[:, 0], douts[:, :, 0], dlses[..., 0], douts[0, :, 1], dlses[0, ..., 1]))
    assert lse[..., 0].isneginf().all()
    others = differentiated(ww.merge, outs[1:, :, 1:2], lses[1:, ..., 1:2])
    assert_close((out[:, 1:2], lse[..., 1:2], douts[1:, :, 1:2], dlses[1:, ..., 1:2]), others)


def test_nan_in_a_counted_piece_reaches_its_own_query_only(device):
    outs, lses = random_pieces(device)
    outs[1, :, 2], lses[1, ..., 2], lses[2, ..., 3] = math.nan, -1e30, math.nan
    out, lse = ww.merge(outs, lses)
    assert (out.isnan().movedim(1, -1).cpu() == torch.tensor([0, 0, 1, 1, 0])).all()
    assert (lse.isnan().cpu() == torch.tensor([0, 0, 0, 1, 0])).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once_with_or_without_autocast(device, dtype):
    outs, lses = random_pieces(device, 40, dtype)
    wide, lse = ww.merge(outs.float(), lses)
    for enabled in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled):
            assert_close(ww.merge(outs, lses), (wide.to(dtype), lse), rtol=0, atol=0)
            assert_close(ww.merge([outs[0].float(), *outs[1:]], lses), (wide, lse), rtol=0, atol=0)


def test_first_and_second_derivatives_match_finite_differences():
    def merge(outs, lses):
        out, lse = ww.merge(outs, lses)
        return out, lse[..., 1:]

    leaves = [x.double().requires_grad_() for x in random_pieces("cpu")]
    assert torch.autograd.gradcheck(merge, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(merge, leaves, fast_mode=True)


def test_the_backward_keeps_no_copy_of_the_outputs(device):
    outs = [torch.ones(1, 4, 2, 64, device=device).half().requires_grad_() for _ in range(3)]
    lses = torch.zeros(3, 1, 2, 4, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ww.merge(outs, lses)
    assert {x.data_ptr() for x in saved if x.numel() > lses.numel()} == {x.data_ptr() for x in outs}


@pytest.mark.parametrize("shape", [(0, 5, 3, 4), (2, 0, 3, 4)])
def test_no_queries_give_empty_results(device, shape):
    lse = torch.zeros(shape[0], shape[2], shape[1], device=device)
    assert [x.shape for x in ww.merge([torch.zeros(shape, device=device)] * 2, [lse] * 2)] == [shape, lse.shape]


@pytest.mark.parametrize("mapped", range(4))
def test_vmap_over_any_one_input_equals_a_loop(device, mapped):
    def merge(x):
        inputs = [x if i == mapped else y for i, y in enumerate(pieces)]
        return ww.merge(inputs[:2], inputs[2:])

    pieces = [piece for x in random_pieces(device, 2) for piece in x]
    batch = torch.stack([pieces[mapped], pieces[mapped] + 1])
    assert_close(torch.vmap(merge)(batch), tuple(map(torch.stack, zip(*map(merge, batch), strict=True))))


@pytest.mark.slow
def test_one_whole_graph_serves_every_length(device):
    torch._dynamo.reset()
    compiled = torch.compile(lambda o, s: ww.merge(o, list(s)), fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        pieces = random_pieces(device, 2, length=length)
        with torch.compiler.set_stance(stance):
            assert_close(differentiated(compiled, *pieces), differentiated(ww.merge, *pieces))


@pytest.mark.gpu
def test_a_captured_merge_follows_its_inputs():
    outs, lses = random_pieces("cuda")
    ww.merge(outs, lses)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ww.merge(outs, lses)
    lses[1] = -math.inf
    graph.replay()
    assert_close(got, ww.merge(outs, lses), rtol=0, atol=0)


OUT, LSE = torch.zeros(2, 5, 3, 4), torch.zeros(2, 3, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "error", "words"),
    [
        ([OUT], [LSE], "hbsd", ValueError, "layout is 'hbsd'"),
        ([], [], "bshd", ValueError, "outs is empty"),
        (OUT, LSE, "bshd", ValueError, "outs is one tensor of shape"),
        (None, [LSE], "bshd", TypeError, "outs must be a list or tuple"),
        ([(OUT, LSE)], [LSE], "bshd", TypeError, r"outs\[0\] must be a tensor"),
        ([OUT, OUT], [LSE], "bshd", ValueError, "outs has 2 pieces and lses has 1"),
        ([OUT, OUT[:1]], [LSE, LSE], "bshd", ValueError, r"outs\[1\] has shape \(1, 5, 3, 4\)"),
        ([OUT], [LSE], "bhsd", ValueError, r"must be \(2, 5, 3\), since .* layout is 'bhsd'"),
        ([OUT], [LSE], "thd", ValueError, r"axes \(t, h, d\)"),
        ([OUT], [LSE.long()], "bshd", ValueError, r"lses\[0\] is torch.int64"),
        ([OUT], [LSE.to("meta")], "bshd", ValueError, r"lses\[0\] is on meta"),
    ],
)
def test_bad_input_is_named(outs, lses, layout, error, words):
    with pytest.raises(error, match=words):
        ww.merge(outs, lses, layout=layout)
