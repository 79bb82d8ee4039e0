"""`scaled_dot_product_attention` means what PyTorch's does. Shapes are tried on the CPU, and kernels on the device."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from tests.compat.sdpa.comparing import assert_matches, eager, randn, shares_memory
from warpwave.compat.sdpa import scaled_dot_product_attention as sdpa


def assert_matches_pytorch(*tensors, **options):
    theirs = functools.partial(F.scaled_dot_product_attention, **options)
    assert_matches(functools.partial(sdpa, **options), theirs, *tensors)


@pytest.mark.parametrize("kind", ["causal", "mask", "bias"])
def test_each_backend_matches_plain_attention(kind, backend, device):
    q, k, v = (randn(device, 2, length, heads, 64).transpose(1, 2) for length, heads in ((37, 2), (70, 1), (70, 1)))
    seen = torch.ones(37, 70, dtype=torch.bool).tril() if kind == "causal" else torch.rand(2, 1, 37, 70) < 0.5
    bias = randn("cpu", 2, 1, 37, 70).to(q.dtype) * (kind == "bias")
    given = {"causal": None, "mask": seen.to(device), "bias": bias.masked_fill(~seen, -torch.inf).to(device)}[kind]
    ours = functools.partial(sdpa, attn_mask=given, is_causal=kind == "causal", enable_gqa=True)
    assert_matches(ours, functools.partial(eager, seen=seen, bias=bias), q, k, v)


def scrambled(rng, *shape):
    """With its leading axes in any order in memory."""
    order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
    return torch.randn([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(shape))])


@pytest.mark.parametrize("seed", range(150))
def test_random_shapes_strides_and_masks_match_pytorch(seed):
    rng = random.Random(seed)
    lead = [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 4))]
    gqa = bool(lead) and rng.random() < 0.4
    leads = [[size if rng.random() < 0.75 else 1 for size in lead][rng.choice([0, 0, 0, 1]) :] for _ in range(3)]
    if gqa:
        leads = [[*x[:-1], heads] for x, heads in zip(leads, (6, *rng.choices([1, 2, 3, 6], k=2)), strict=True)]
    q_len, kv_len = rng.randint(1, 9), rng.randint(2, 9)
    tails = ((q_len, 8), (kv_len, 8), (kv_len, rng.choice([8, 5])))
    tensors = [scrambled(rng, *x, *tail) for x, tail in zip(leads, tails, strict=True)]
    options = {"enable_gqa": gqa, "scale": rng.choice([None, 0.7])}
    shape = [size if rng.random() < 0.6 else 1 for size in (*leads[0], q_len)][rng.randint(0, len(leads[0])) :]
    kind = rng.choice(["none", "causal", "bool", "float"])
    if kind == "float":
        tensors.append(torch.randn(*shape, kv_len))
    elif kind == "bool":
        options["attn_mask"] = torch.rand(*shape, kv_len) < 0.8
    assert_matches_pytorch(*tensors, is_causal=kind == "causal" and q_len > 1, **options)


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("lengths", [(3, 7), (5, 5)])
def test_a_causal_bias_picks_the_corner(make, lengths):
    q, k, v = (torch.randn(2, 2, lengths[side], 8) for side in (0, 1, 1))
    assert_matches_pytorch(q, k, v, attn_mask=make(*lengths))


def test_a_mask_and_is_causal_both_apply():
    q, k, v, seen = *torch.randn(3, 1, 2, 6, 8), torch.rand(6, 6) < 0.7
    torch.testing.assert_close(sdpa(q, k, v, seen, is_causal=True), eager(q, k, v, seen.tril()))


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_a_wholly_masked_row_gives_zero(hidden):
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    mask = torch.tensor([[hidden] * 4, *[[type(hidden)(1)] * 4] * 3])
    out = sdpa(q, k, v, mask)
    assert not out[:, :, 0].any()
    torch.testing.assert_close(out[:, :, 1:], eager(q, k, v)[:, :, 1:])


@pytest.mark.parametrize("shapes", [((2, 2, 0, 8), (2, 2, 3, 8)), ((2, 3, 8), (2, 0, 8)), ((0, 2, 2, 3, 8),) * 2])
def test_empty_tensors(shapes):
    q, k = map(torch.randn, shapes)
    torch.testing.assert_close(sdpa(q, k, k), F.scaled_dot_product_attention(q, k, k))


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_dropout_drops_its_share_and_rescales_the_rest(rate):
    q, v = torch.zeros(4, 4, 32, 32), torch.eye(32)
    out = sdpa(q, q, v, dropout_p=rate)
    assert (out == 0).float().mean().item() == pytest.approx(rate, abs=0.02)
    torch.testing.assert_close(out * (1 - rate) * 32, (out != 0).float())


def test_autocast_is_followed():
    q, k, v, bias = *torch.randn(3, 1, 2, 6, 8), torch.randn(6, 6)
    with torch.autocast("cpu"):
        out = sdpa(q, k, v.bfloat16(), bias)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16(), bias))


@pytest.mark.parametrize("order", ["bhsd", "bshd", "sbhd"])
def test_the_output_lies_in_memory_as_the_query_does_and_nothing_is_copied(order, reached):
    sizes = {"b": 2, "h": 3, "s": 5, "d": 8}
    q, k, v = (torch.randn([sizes[x] for x in order]).permute([order.index(x) for x in "bhsd"]) for _ in range(3))
    assert sdpa(q, k, v).stride() == q.stride() == F.scaled_dot_product_attention(q, k, v).stride()
    assert shares_memory(*reached, (q, k, v))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(5, 8),) * 3,
        lambda: (torch.randn(2, 4, 5, 8), torch.randn(1, 1, 5, 8), torch.randn(4, 5, 8)),
        lambda: (torch.randn(2, 3, 4, 5, 8),) * 3,
        lambda: tuple(torch.randn(2, 5, 3, group, 8).movedim(1, 3) for group in (4, 1, 1)),
    ],
    ids=["two axes", "broadcast", "five axes", "groups on an axis of their own"],
)
def test_other_leading_axes_are_not_copied(make, reached):
    tensors = make()
    torch.testing.assert_close(sdpa(*tensors), F.scaled_dot_product_attention(*tensors))
    assert shares_memory(*reached, tensors)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_compiles_whole(dynamic):
    def attend(q, k, mask, corner):
        folded = sdpa(q[None], k[0, :1], k[0], mask)
        return sdpa(q, k, k, is_causal=True) + sdpa(q, k, k, corner) + folded[0]

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    given = torch.randn(2, 5, 3, 8).transpose(1, 2), torch.randn(2, 3, 7, 8), torch.randn(5, 7)
    torch.testing.assert_close(compiled(*given, causal_lower_right(5, 7)), attend(*given, causal_lower_right(5, 7)))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"key": [1.0]}, TypeError, "key"),
        ({"attn_mask": 1.0}, TypeError, "attn_mask"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, ValueError, "attn_mask"),
        ({"attn_mask": torch.ones(2, 2, 4, 5, 5), "key": torch.ones(5, 8)}, ValueError, "attn_mask"),
        ({"attn_mask": causal_lower_right(5, 5), "is_causal": True}, ValueError, "CausalBias"),
        ({"attn_mask": causal_lower_right(2, 5)}, ValueError, "CausalBias"),
        ({"key": torch.ones(2, 2, 5, 8), "value": torch.ones(2, 2, 5, 8)}, ValueError, "enable_gqa"),
        ({"key": torch.ones(2, 3, 5, 8), "enable_gqa": True}, ValueError, "divide"),
        ({"key": torch.ones(5, 8), "enable_gqa": True}, ValueError, "heads"),
        ({"query": torch.ones(2, 4, 5, 8, dtype=torch.float64)}, ValueError, "float64"),
        (
            {"query": torch.nested.nested_tensor([torch.ones(5, 4, 8)], layout=torch.jagged)},
            NotImplementedError,
            "nest",
        ),
        ({"dropout_p": 1.5}, ValueError, "dropout"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        sdpa(**dict.fromkeys(("query", "key", "value"), torch.ones(2, 4, 5, 8)) | changes)


def test_queries_that_a_batch_shares_give_an_output_whose_tokens_merge():
    q, k = torch.randn(1, 5, 3, 8).expand(2, -1, -1, -1).transpose(1, 2), torch.randn(2, 3, 7, 8)
    assert sdpa(q, k, k).transpose(1, 2).is_contiguous()
    assert_matches_pytorch(q, k, k)


def test_a_scale_may_be_a_scalar_tensor_unless_it_learns():
    q, scale = torch.randn(2, 3, 5, 8), torch.tensor(0.5)
    assert_matches_pytorch(q, q, q, scale=scale)
    with pytest.raises(TypeError, match="scale"):
        sdpa(q, q, q, scale=scale.requires_grad_())
