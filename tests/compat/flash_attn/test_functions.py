"""The six functions of training."""

import inspect
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpwave as ww
from tests.compat.flash_attn import maths
from tests.compat.flash_attn.maths import assert_same, randn, totals
from warpwave.attn import checks, execute
from warpwave.compat import flash_attn as fa

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "func": f"q k v {TAIL}",
    "kvpacked_func": f"q kv {TAIL}",
    "qkvpacked_func": f"qkv {TAIL}",
    "varlen_func": f"q k v {RAGGED} {TAIL} block_table=None",
    "varlen_kvpacked_func": f"q kv {RAGGED} {TAIL}",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
    "softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
}
FORMS = [name for name in SIGNATURES if name != "with_kvcache"]


def setting(form, device, q_lengths, kv_lengths, heads=(4, 2), dim=64, dtype=torch.bfloat16):
    """(call, its maths, inputs). A batch takes the first lengths, and a qkv those of the queries."""
    if "qkv" in form:
        kv_lengths, heads = q_lengths, (heads[0], heads[0])
    ragged = "varlen" in form
    q_rows, kv_rows = ((sum(x),) if ragged else (len(x), x[0]) for x in (q_lengths, kv_lengths))
    inputs = [randn(device, *q_rows, heads[0], dim, dtype=dtype)]
    inputs += [randn(device, *kv_rows, heads[1], dim, dtype=dtype) for _ in range(2)]
    extents = [totals(device, q_lengths), totals(device, kv_lengths), max(q_lengths), max(kv_lengths)] * ragged
    if "qkv" in form:
        inputs, extents = [torch.stack(inputs, -3)], extents[::2]
    elif "kv" in form:
        inputs = [inputs[0], torch.stack(inputs[1:], -3)]
    function = getattr(fa, f"flash_attn_{form}")

    def call(*tensors, tail=(), **options):
        return function(*tensors, *extents, *tail, **options)

    def expected(*tensors, **options):
        q, k, v = tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].unbind(-3))
        return maths.packed(q, k, v, q_lengths, kv_lengths, **options) if ragged else maths.batched(q, k, v, **options)

    return call, expected, inputs


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_parameters_and_defaults_are_those_of_the_original(name):
    parameters = inspect.signature(getattr(fa, f"flash_attn_{name}")).parameters.values()
    positional = [x.replace(annotation=x.empty) for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
    assert [str(x).replace(" ", "") for x in positional] == SIGNATURES[name].split()


@pytest.mark.parametrize("form", ["qkvpacked_func", "varlen_kvpacked_func"])
def test_kernels_take_the_packed_forms(form, backend, device):
    call, expected, inputs = setting(form, device, [70, 9], [40, 33], heads=(2, 1))
    assert_same(lambda *x: call(*x, causal=True, return_attn_probs=True), lambda *x: expected(*x, causal=True), *inputs)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("form", FORMS)
def test_random_options_passed_by_position(form, seed, device, on_reference):
    rng = random.Random(f"{form} {seed}")
    torch.manual_seed(seed)
    lengths = [[rng.randint(4, 20), rng.choice([0, 1, 13]), rng.randint(1, 20)] for _ in range(2)]
    call, expected, inputs = setting(form, device, *lengths, dim=rng.choice([8, 11]), dtype=torch.float32)
    options = maths.random_options(rng, device, 3, 4)
    tail = (0.0, *options.values(), rng.random() < 0.5)
    assert_same(lambda *x: call(*x, tail=(*tail, True)), lambda *x: expected(*x, **options), *inputs)
    out, _, weights = call(*inputs, tail=(*tail, True))
    torch.testing.assert_close(call(*inputs, tail=tail), out)
    assert weights.shape == (0,)


def assert_weights_are_those_used(form, device, lengths, dtype, options, **sizes):
    call, expected, inputs = setting(form, device, *lengths, dtype=dtype, **sizes)
    q_lengths, kv_lengths = ([x[0]] * len(x) if "varlen" not in form else x for x in lengths)
    kv_lengths = q_lengths if "qkv" in form else kv_lengths

    def dropping(*tensors, probs=True):
        torch.manual_seed(5)
        return call(*tensors, dropout_p=0.3, return_attn_probs=probs, **options)

    out, _, weights = dropping(*inputs)
    assert torch.equal(out, dropping(*inputs, probs=False))
    assert weights.shape == (len(q_lengths), out.shape[-2], 128, 128)
    assert weights.dtype == dtype
    parts = [x[:, :q_len, :kv_len] for x, q_len, kv_len in zip(weights, q_lengths, kv_lengths, strict=True)]
    assert sum(x.count_nonzero() for x in parts) == weights.count_nonzero()
    assert 0.2 < (weights < 0).sum() / weights.count_nonzero() < 0.4
    assert_same(dropping, lambda *x: expected(*x, factors=[(y >= 0) / 0.7 for y in parts], **options), *inputs)


@pytest.mark.parametrize("form", ["func", "varlen_func"])
def test_s_dmask_shows_what_the_kernels_dropped(form, backend, device):
    assert_weights_are_those_used(form, device, ([40, 19], [50, 30]), torch.bfloat16, {"causal": True}, heads=(2, 1))


@pytest.mark.parametrize("form", FORMS)
def test_s_dmask_under_random_options(form, device, on_reference):
    options = maths.random_options(random.Random(form), device, 3, 4)
    assert_weights_are_those_used(form, device, ([21, 0, 9], [17, 5, 30]), torch.float32, options, dim=8)


@pytest.mark.parametrize("seed", range(6))
def test_s_dmask_holds_weights_relative_to_the_largest_and_signs_the_least(seed, device, on_reference):
    options = maths.random_options(random.Random(seed), device, 2, 4)
    q, k = (8 * randn(device, 2, length, heads, 8, dtype=torch.float16) for length, heads in ((9, 4), (30, 2)))
    weights = fa.flash_attn_func(q, k, k, 0.5, return_attn_probs=True, **options)[2]
    slopes = options.pop("alibi_slopes")
    for b in range(2):
        s = maths.scores(
            q[b].double(), k[b].double(), 30, slopes if slopes is None else slopes.expand(2, 4)[b], **options
        )
        found = weights[b, :, :9, :30].double()
        torch.testing.assert_close(found.abs(), (s - s.amax(-1, keepdim=True)).exp(), atol=1e-3, rtol=0)
        assert torch.equal(found != 0, s.isfinite())


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("form", FORMS)
def test_inputs_are_neither_copied_nor_read(form, device, on_reference, monkeypatch):
    call, _, inputs = setting(form, device, [9, 5], [7, 8])
    with Recording() as recording:
        call(*inputs, causal=True, window_size=(3, 0))
    assert recording.names == ["unbind"] * ("packed" in form) + ["attention_forward"]

    seen, prepare = [], execute.prepare
    monkeypatch.setattr(execute, "prepare", lambda *args: (seen.extend(args[:3]), prepare(*args))[1])
    call(*inputs)
    assert {x.untyped_storage().data_ptr() for x in seen} == {x.untyped_storage().data_ptr() for x in inputs}


def test_a_packed_gradient_is_joined_in_one_pass(device, on_reference):
    qkv = randn(device, 2, 9, 3, 2, 8).requires_grad_()
    out = fa.flash_attn_qkvpacked_func(qkv)
    with Recording() as recording:
        torch.autograd.grad(out, qkv, out)
    assert [name for name in recording.names if name != "detach"] == ["attention_backward", "stack"]


def test_bounds_may_be_tensors(device, on_reference):
    q, cu_seqlens = randn(device, 12, 2, 8), totals(device, [5, 7])
    longest = cu_seqlens.diff().max()
    expected = fa.flash_attn_varlen_func(q, q, q, cu_seqlens, cu_seqlens, 7, 7, window_size=(2, -1))
    found = fa.flash_attn_varlen_func(
        q, q, q, cu_seqlens, cu_seqlens, longest, longest, window_size=torch.tensor([2, -1])
    )
    assert torch.equal(found, expected)


def test_slopes_get_no_gradient_but_sinks_do(device, on_reference):
    q = randn(device, 1, 9, 2, 8).requires_grad_()
    slopes, sinks = (torch.rand(2, device=device, requires_grad=True) for _ in range(2))
    out = fa.flash_attn_func(q, q, q, alibi_slopes=slopes, learnable_sink=sinks)
    assert torch.equal(out, ww.attention(q, q, q, alibi=slopes, sinks=sinks))
    out.sum().backward()
    assert slopes.grad is None
    assert sinks.grad.all()


@pytest.mark.parametrize(
    ("form", "dropout"), [("qkvpacked_func", 0.0), ("varlen_kvpacked_func", 0.0), ("varlen_func", 0.2)]
)
def test_compiles_into_one_graph(form, dropout, device, on_reference):
    call, _, inputs = setting(form, device, [9, 5], [7, 8], dim=8, dtype=torch.float32)
    slopes = torch.rand(4, device=device)

    def run(function):
        torch.manual_seed(1)
        leaves = [x.clone().requires_grad_() for x in inputs]
        results = function(*leaves, dropout_p=dropout, causal=True, alibi_slopes=slopes, return_attn_probs=True)
        return results, torch.autograd.grad(results[0].square().sum(), leaves)

    torch.compiler.reset()
    torch.testing.assert_close(run(torch.compile(call, fullgraph=True, backend="eager")), run(call))


def test_offsets_that_are_not_checked_may_start_above_0(backend, device, monkeypatch):
    monkeypatch.setattr(checks, "may_read_values", lambda device: False)  # As on a GPU.
    leaves = [randn(device, 90, 2, 64).requires_grad_() for _ in range(3)]
    offsets = totals(device, [70, 9])

    def run(tensors, offsets):
        out = fa.flash_attn_varlen_func(*tensors, offsets, offsets, 70, 70, causal=True, deterministic=True)
        return out, *torch.autograd.grad(out.float().square().sum(), leaves)

    (got, *grads), (want, *wanted) = run(leaves, offsets + 5), run([x[5:] for x in leaves], offsets)
    assert not got[:5].any()
    torch.testing.assert_close((got[5:], *grads), (want, *wanted), atol=0, rtol=0)


def test_autocast_is_followed(device, on_reference):
    q = randn(device, 1, 9, 2, 8, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        results = fa.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32, torch.bfloat16]


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    qkv, cu_seqlens = randn("cuda", 79, 3, 2, 64), totals("cuda", [70, 9])
    longest = torch.tensor(79, device="cuda")  # Reading it would break the capture.
    fa.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, causal=True)
    cu_seqlens[1] = 30
    graph.replay()
    assert torch.equal(out, fa.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, causal=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fa.flash_attn_qkvpacked_func(x), r"qkv has shape \(2, 9, 2, 8\)"),
        (lambda x: fa.flash_attn_kvpacked_func(x, torch.stack([x] * 3, 2)), r"kv has shape .* \(batch, length, 2,"),
        (lambda x: fa.flash_attn_func(x, x, x, window_size=4), "window_size is 4"),
        (lambda x: fa.flash_attn_func(x, x, x, 1.0, return_attn_probs=True), "dropout"),
        (lambda x: fa.flash_attn_func(x, x, x, softcap=float("nan")), "softcap"),
        (lambda x: fa.flash_attn_varlen_func(*[x[0]] * 3, *[totals("cpu", [9])] * 2, 9, 8), "max_length is 8"),
    ],
)
def test_bad_input_is_named(call, message, on_reference):
    with pytest.raises(ValueError, match=message):
        call(randn("cpu", 2, 9, 2, 8))


def test_a_scale_may_be_a_scalar_tensor():
    q, scale = torch.randn(1, 5, 2, 8), torch.tensor(0.5)
    assert torch.equal(*(fa.flash_attn_func(q, q, q, softmax_scale=x) for x in (scale, 0.5)))
