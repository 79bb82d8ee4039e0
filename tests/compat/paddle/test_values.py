"""Against Paddle's own functions."""

import inspect
import itertools
import random

import pytest

pytest.importorskip("paddle", reason="needs Paddle: make test-frameworks")

import paddle
import paddle.nn.functional as F
from paddle.nn.functional import flash_attention as flash

from tests.compat.paddle.cases import assert_same, qkv, randn, results
from tests.manual import run_examples, section_of
from warpwave.compat import paddle as ours


@pytest.mark.parametrize("name", ours.__all__)
def test_the_signatures_are_paddles(name):
    def described(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    assert described(getattr(ours, name)) == described(getattr(F if name.startswith("scaled") else flash, name))


def test_the_example_in_the_manual_runs():
    names = run_examples(section_of("coming-from", "Paddle"))
    assert names["q"].grad.abs().sum() > 0


def test_each_backend_matches_on_strided_views(backend, device, launched):
    if device != "cpu" and backend != "reference":
        pytest.skip("these tensors are on the CPU, where kernels need the interpreter")
    packed = randn(2, 20, 3, 2, 64)
    functions = (ours.scaled_dot_product_attention, F.scaled_dot_product_attention)
    assert_same(*(results(f(*(packed[:, :, i] for i in range(3)), is_causal=True), [packed]) for f in functions))
    assert bool(launched) == (backend != "reference")


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_of_sdpa_match(seed):
    pick = random.Random(seed).choice
    q_len, kv_len = pick(range(2, 40)), pick(range(2, 40))
    inputs = qkv(q_len, kv_len, 4, pick([1, 2, 4]), pick([8, 20]))
    options = {"scale": pick([None, 0.3]), "dropout_p": 0.5, "training": False}
    kind, lead = pick(["none", "causal", "bool", "float"]), pick([(), (1,), (4,), (2, 1), (1, 4), (2, 4)])
    batched = len(lead) == 2 or pick([True, False])
    if kind == "causal":
        options["is_causal"] = True
    elif kind == "bool":
        options["attn_mask"] = (paddle.rand([*lead, q_len, kv_len]) < 0.7) | (paddle.arange(kv_len) < 2)
    elif kind == "float":
        options["attn_mask"] = randn(*lead, q_len, kv_len)
        inputs.append(options["attn_mask"])
    functions = (ours.scaled_dot_product_attention, F.scaled_dot_product_attention)
    assert_same(*(results(f(*(x if batched else x[1] for x in inputs[:3]), **options), inputs) for f in functions))


def test_a_mask_is_applied_with_is_causal_and_may_begin_with_the_batch():
    inputs, bias = qkv(), paddle.randn([2, 9, 9])
    both = bias[:, None] + paddle.triu(paddle.full([9, 9], -float("inf")), 1)
    assert_same(
        results(ours.scaled_dot_product_attention(*inputs, bias, is_causal=True), inputs),
        results(F.scaled_dot_product_attention(*inputs, both), inputs),
    )


def test_a_query_that_sees_no_key_gives_zero():
    out = ours.scaled_dot_product_attention(*qkv(), (paddle.arange(9) > 2)[:, None])
    assert (out[:, :3] == 0).all() and (out[:, 3:] != 0).all()


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_an_empty_length_gives_zeros(lengths):
    inputs = qkv(*lengths)
    out, *grads = results(ours.scaled_dot_product_attention(*inputs), inputs)
    assert [x.shape for x in (out, *grads)] == [x.shape for x in (inputs[0], *inputs)]
    assert not any(x.numpy().any() for x in (out, *grads))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(9, 9), (5, 12), (12, 5)])
def test_flash_attention_matches(causal, lengths):
    inputs = qkv(*lengths)
    pairs = [module.flash_attention(*inputs, 0.5, causal, training=False) for module in (ours, flash)]
    assert pairs[0][1] is pairs[1][1] is None
    assert_same(*(results(out, inputs) for out, _ in pairs))
    scaled = ours.flash_attention(*inputs, causal=causal, softmax_scale=0.7)[0]
    assert_same([scaled], [F.scaled_dot_product_attention(*inputs, is_causal=causal, scale=0.7)])


def parts(packed):
    return packed[..., :-2, :, :].flatten(-3, -2), packed[..., -2, :, :], packed[..., -1, :, :]


def test_qkvpacked_matches_with_and_without_groups():
    plain, grouped = randn(2, 9, 3, 4, 16), randn(2, 9, 5, 2, 16)
    assert_same(*(results(module.flash_attn_qkvpacked(plain, causal=True)[0], [plain]) for module in (ours, flash)))
    assert_same(
        results(ours.flash_attn_qkvpacked(grouped)[0], [grouped]),
        results(F.scaled_dot_product_attention(*parts(grouped)), [grouped]),
    )


def totals(lengths):
    return paddle.to_tensor([0, *itertools.accumulate(lengths)], "int32")


def one_by_one(q, k, v, q_lengths, kv_lengths, causal, spacing=None):
    """Paddle has no packed attention on a CPU."""
    pieces = []
    for b, (q_len, kv_len) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        i, j = (b * spacing if spacing else sum(lengths[:b]) for lengths in (q_lengths, kv_lengths))
        rows = q[i : i + q_len], k[j : j + kv_len], v[j : j + kv_len]
        pieces.append(F.scaled_dot_product_attention(*rows, is_causal=causal, scale=0.3))
        if spacing and q_len < spacing:
            pieces.append(paddle.zeros([spacing - q_len, *q.shape[1:]]))
    return paddle.concat(pieces)


@pytest.mark.parametrize("seed", range(12))
def test_unpadded_matches_each_sequence_alone(seed):
    rng, causal = random.Random(seed), bool(seed % 2)
    lengths = [[rng.randrange(2, 20) for _ in range(seed % 4 + 1)] for _ in range(2)]
    inputs = [randn(sum(lengths[0]), 4, 16), randn(sum(lengths[1]), 2, 16), randn(sum(lengths[1]), 2, 16)]
    longest = [max(x) if seed < 6 else paddle.to_tensor(max(x)) for x in lengths]
    out, _ = ours.flash_attn_unpadded(*inputs, *map(totals, lengths), *longest, 0.3, causal=causal)
    assert_same(results(out, inputs), results(one_by_one(*inputs, *lengths, causal), inputs))


@pytest.mark.parametrize("padded", [False, True])
def test_varlen_qkvpacked_matches_each_sequence_alone(padded):
    lengths = [5, 8, 2]
    packed = randn(24 if padded else 15, 4, 2, 16)
    out, _ = ours.flash_attn_varlen_qkvpacked(
        packed, totals(lengths), totals(lengths), 8, 8, 0.3, causal=True, varlen_padded=padded
    )
    wanted = one_by_one(*parts(packed), lengths, lengths, True, 8 if padded else None)
    assert_same(results(out, [packed]), results(wanted, [packed]))


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (NotImplementedError, "backend", lambda x: ours.scaled_dot_product_attention(x, x, x, backend="p2p")),
        (NotImplementedError, "return_softmax", lambda x: ours.flash_attention(x, x, x, return_softmax=True)),
        (NotImplementedError, "return_softmax", lambda x: ours.flash_attn_qkvpacked(x, 0, False, True)),
        (NotImplementedError, "return_softmax", lambda x: ours.flash_attn_unpadded(*[x] * 5, 1, 1, 1, 0, False, True)),
        (NotImplementedError, "return_softmax", lambda x: ours.flash_attn_varlen_qkvpacked(x, x, x, 1, 1, 1, 0, 0, 1)),
        (NotImplementedError, "key", lambda x: ours.flash_attention(x, x.to_sparse_coo(4), x)),
        (NotImplementedError, "scale", lambda x: ours.scaled_dot_product_attention(x, x, x, scale=randn())),
        (NotImplementedError, "softmax_scale", lambda x: ours.flash_attention(x, x, x, softmax_scale=randn())),
        (TypeError, "value", lambda x: ours.flash_attention(x, x, x.numpy())),
        (
            ValueError,
            "enable_gqa",
            lambda x: ours.scaled_dot_product_attention(x, *[x[:, :, :1]] * 2, enable_gqa=False),
        ),
        (ValueError, "attn_mask", lambda x: ours.scaled_dot_product_attention(x, x, x, paddle.zeros([2, 5, 5]))),
        (ValueError, "qkv", lambda x: ours.flash_attn_qkvpacked(x)),
        (ValueError, "dropout", lambda x: ours.flash_attention(x, x, x, 1.0)),
        (ValueError, "float64", lambda x: ours.flash_attention(*[x.astype("float64")] * 3)),
        (ValueError, "fixed_seed_offset", lambda x: ours.flash_attention(x, x, x, 0.1, fixed_seed_offset=x[0, 0, 0])),
    ],
)
def test_what_cannot_be_honoured_is_named(error, match, call):
    with pytest.raises(error, match=match):
        call(randn(2, 5, 2, 8))
