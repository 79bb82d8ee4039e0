"""The hopper backend's own PTX, against float64."""

import re
from unittest import mock

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, poison, random_qkv
from tests.attn.test_rising import with_levels
from tests.emulator.cases import on_target
from tests.emulator.faults import Deadlock, Race
from tests.emulator.ptx.isa import sync
from tests.marks import hopper_compiles
from tests.quant.layers import assert_accurate, random_layer

pytestmark = [pytest.mark.compiles, hopper_compiles]
slow = pytest.mark.slow


def check(qkv, seed=0, **options):
    """With two multiprocessors, so that a program takes several tiles and its rings wrap. Returns what ran."""
    with on_target("sm90", units=2, seed=seed) as emulator:
        assert_right(*qkv, backend="hopper", **options)
    names = {kernel.name for kernel in emulator.kernels}
    assert {"hopper_forward", "hopper_backward"} <= names
    return names


def inputs(dims, dtype=torch.bfloat16, heads=(2, 1), q_len=150, kv_len=290, **shape):
    return random_qkv("cpu", q_len=q_len, kv_len=kv_len, heads=heads, dims=dims, dtype=dtype, **shape)


def test_causal_with_grouped_heads():
    check(inputs((64, 64)), causal=True)


@slow
def test_a_group_walked_across_its_heads():
    check(inputs((64, 64), heads=(4, 2), q_len=390, kv_len=390), seed=7, causal=True)


def test_a_wait_that_the_forward_needs_is_missed():
    """No value would show it here, where a product's result is there at once."""

    def edit(name, text):
        return re.sub(r"(wgmma.wait_group.sync.aligned) 1", r"\1 2", text)

    with on_target("sm90", edit=edit), pytest.raises(Race, match=r"hopper_forward on sm90.*wgmma"):
        ww.attention(*(x.requires_grad_() for x in inputs((128, 128))), causal=True, backend="hopper")


@slow
def test_a_turn_that_is_not_handed_on_is_missed():
    def edit(name, text):
        return text.replace("bar.arrive 13, 256;", "")

    with on_target("sm90", edit=edit), pytest.raises(Deadlock, match="barrier 13"):
        ww.attention(*inputs((64, 64)), causal=True, backend="hopper")


@pytest.mark.parametrize(("dim", "dtype"), [(64, "float16"), pytest.param(128, "bfloat16", marks=slow)])
def test_a_block_that_outgrows_the_maximum_is_done_again(dim, dtype):
    qkv = with_levels("cpu", 140 * (torch.arange(300) // 128 - 2), getattr(torch, dtype), dim)
    check(qkv, seed=6)

    def edit(name, text):
        return text.replace(", 1, 0, over;", ", 0, 0, over;")

    with on_target("sm90", edit=edit):
        assert not ww.attention(*qkv, backend="hopper").isfinite().any()


@slow
def test_a_last_block_of_one_key_costs_no_more_votes():
    """Only a block that is lowered has a second vote."""
    votes = []
    for kv_len in (1280, 1153):
        with on_target("sm90"), mock.patch.object(sync, "_meet", wraps=sync._meet) as meet:
            ww.attention(*inputs((64, 64), heads=(1, 1), q_len=128, kv_len=kv_len), backend="hopper")
        votes.append(sum("ayes" in call.kwargs for call in meet.call_args_list))
    assert votes == [2 * 9, 2 * 9]


@slow
def test_dense_at_dim_128():
    check(inputs((128, 128), heads=(2, 2)), seed=1, through_lse=True)


@slow
@pytest.mark.parametrize("dims", [(192, 128), (256, 256), (136, 232), (96, 72), (160, 24), (72, 96)], ids=str)
def test_heads_in_pieces(dims):
    check(inputs(dims), seed=5, causal=True)


@slow
def test_packed_sequences_in_a_window_with_nan_between_them():
    lengths, starts = torch.tensor([[[150, 0, 1, 20], [290, 5, 33, 9]], [[30, 0, 185, 3], [2, 300, 310, 345]]]).int()
    seqs, kv_seqs = (ww.Sequences(lengths=n, starts=at) for n, at in zip(lengths, starts, strict=True))
    qkv = poison(*inputs((40, 40), torch.float16, q_len=190, kv_len=360, layout="thd"), seqs, kv_seqs)
    check(qkv, seed=2, layout="thd", seqs=seqs, kv_seqs=kv_seqs, window=(100, 20))


@slow
def test_dropout_and_a_bias():
    check(inputs((64, 64), heads=(1, 1)), seed=3, dropout=0.2, bias=torch.randn(150, 290))


@slow
def test_a_deterministic_backward():
    assert "portable_dq" in check(inputs((64, 64)), seed=4, causal=True, deterministic=True)


@pytest.mark.parametrize(
    ("rows", "dtype", "group_size", "kernel"),
    [
        (1, "float16", 128, "vector"),
        (9, "bfloat16", 128, "matrix"),
        pytest.param(1, "bfloat16", 32, "vector", marks=slow),
        pytest.param(60, "bfloat16", 32, "matrix", marks=slow),
        pytest.param(200, "float16", 64, "matrix", marks=slow),
    ],
)
def test_a_4_bit_layer_with_act_order(rows, dtype, group_size, kernel):
    x = torch.randn(rows, 1152).to(getattr(torch, dtype))
    with on_target("sm90", units=2) as emulator:
        made = random_layer(1152, 272, group_size=group_size, order="shuffled", bias=True, backend="hopper")
        assert_accurate(made.layer(x), x, made.weights, made.bias)
    assert f"hopper_quant_{kernel}" in {each.name for each in emulator.kernels}
