"""Score and mask functions at work in a call. What each operation traces to is in test_trace.py."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Capturing, assert_right, poison, run
from tests.attn.variants import (
    close_to,
    document_ids,
    inputs,
    key_table,
    learned,
    learned_gated,
    learned_key_table,
    means,
    ramps,
    same_document,
    slow_on_a_gpu,
    slow_on_kernels,
    thinned,
    wavy,
)


@pytest.mark.usefixtures("either_forward")
def test_remainders_and_quotients_round_down(backend, device):
    def mask(b, h, q_idx, kv_idx):
        return torch.where(h == 0, (q_idx - kv_idx) % 3 == 1, (q_idx - kv_idx) // 4 == -1)

    out, lse = ww.attention(*ramps(device, 8, 8, heads=2), mask=mask, return_lse=True, backend=backend)
    assert out[0, 0, :, 0].tolist() == close_to([3.5, 2.5])
    assert lse[0, :, 0].exp().tolist() == close_to([2, 4])


def test_rows_past_the_end_may_overflow(backend, device):
    relative = lambda score, b, h, q_idx, kv_idx: score + (q_idx - kv_idx)  # noqa: E731
    assert_right(*inputs(device, q_len=129, heads=(1, 1)), causal=True, score_mod=relative, backend=backend)


def test_what_a_mod_yields_at_a_hidden_position_never_matters(backend, device):
    # Above the diagonal the value and both derivatives are NaN or infinite; so too past the last row and key.
    def make(gain):
        return lambda score, b, h, q_idx, kv_idx: (
            score * gain[h, kv_idx] * torch.rsqrt(q_idx - kv_idx + 1) + torch.log(70.0 - q_idx)
        )

    score_mod = Capturing(make, (learned(device, 2, 70),))
    assert_right(*inputs(device, q_len=70), causal=True, score_mod=score_mod, backend=backend)


@thinned("hider", ["function", "tensor", "spans", "bias", "padding"], gpu=[], interpreter=["function", "bias"])
def test_nan_from_a_mod_under_every_other_kind_of_mask(backend, device, ints, hider):
    def make(gain):
        return lambda score, b, h, q_idx, kv_idx: score * gain[kv_idx % 8] * torch.sqrt((39.5 - kv_idx) / 40)

    shown = torch.arange(70, device=device) < 40
    options = {
        "function": {"mask": lambda b, h, q_idx, kv_idx: kv_idx < 40},
        "tensor": {"mask": shown},
        "spans": {"mask": ww.KeySpans(ints([[0] * 20]), ints([[70] * 20]), shown[None])},
        "bias": {"bias": torch.where(shown, 0, torch.finfo(torch.float32).min)},
        "padding": {"kv_seqs": ww.Sequences(lengths=ints([40]))},
    }[hider]
    q, k, v = inputs(device, q_len=20, kv_len=70)
    assert_right(q, k, v, score_mod=Capturing(make, (learned(device, 8),)), backend=backend, **options)


@pytest.mark.parametrize("stand_in", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_whole_leading_tiles_hidden_by_a_large_negative_score(backend, device, stand_in):
    table = torch.randn(1, 150, device=device)
    table[:, :128] = stand_in
    q, k, v = inputs(device, q_len=20, kv_len=150, heads=(1, 1))
    assert not assert_right(q, k, v, score_mod=Capturing(key_table, (table.requires_grad_(),)), backend=backend)[4][
        :, :128
    ].any()


@slow_on_a_gpu
def test_a_mod_may_hide_keys_and_whole_rows_with_minus_infinity(backend, device):
    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where((kv_idx >= 128) & (q_idx != 7), score, -math.inf)

    q, k, v = inputs(device, q_len=20, kv_len=150)
    assert assert_right(q, k, v, score_mod=score_mod, through_lse=True, backend=backend)[1][..., 7].isneginf().all()


@slow_on_a_gpu
def test_nan_at_a_visible_position_is_not_hidden(backend, device):
    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where((q_idx == 3) & (kv_idx == 5), math.nan, score)

    out = ww.attention(*inputs(device), score_mod=score_mod, backend=backend)
    assert out.isnan().all(-1).all(-1)[0].tolist() == [i == 3 for i in range(33)]


@slow_on_kernels
@pytest.mark.parametrize(
    "score_mod",
    [
        lambda score, b, h, q_idx, kv_idx: score,
        lambda score, b, h, q_idx, kv_idx: -score,
        lambda score, b, h, q_idx, kv_idx: kv_idx % 3,
        lambda score, b, h, q_idx, kv_idx: h * 0.5,
    ],
    ids=["identity", "negation", "keys alone", "heads alone"],
)
def test_mods_that_leave_arguments_out(backend, device, score_mod):
    q, k, v = inputs(device)
    tied = lambda score, *index: score_mod(score, *index) + 0 * score  # noqa: E731
    wanted = assert_right(q, k, v, dout=v, causal=True, score_mod=tied, backend="reference")
    for a, b in zip(run(q, k, v, v, causal=True, score_mod=score_mod, backend=backend), wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=4e-3 * b.abs().max().item())


@slow_on_a_gpu
def test_integers_have_64_bits(backend, device):
    def mask(b, h, q_idx, kv_idx):
        return (q_idx * 2**30 * 8 + kv_idx * 2**29 * 5) % 1000003 % 2 == 0

    assert_right(*inputs(device), mask=mask, backend=backend)


@slow_on_kernels
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_mods_get_the_sequences_number_the_query_head_and_plain_positions(backend, device, ints, align):
    seqs, kv_seqs = ww.Sequences(ints([0, 5, 5, 45])), ww.Sequences(lengths=ints([66, 3, 20]), starts=ints([30, 0, 5]))
    q, k, v = poison(*inputs(device, q_len=50, kv_len=100, heads=(4, 2), layout="thd"), seqs, kv_seqs)
    mask = lambda b, h, q_idx, kv_idx: (q_idx + 2 * kv_idx + b) % (h + 2) != 0  # noqa: E731
    options = {"layout": "thd", "seqs": seqs, "kv_seqs": kv_seqs, "align": align}
    assert_right(q, k, v, score_mod=wavy(0.5), mask=mask, backend=backend, **options)


def test_captured_values_are_read_anew_at_each_call(backend, device):
    ids = document_ids(device, 100, 30)
    mask, (q, k, v) = same_document(ids), ramps(device, 130, 130)
    assert means(ww.attention(q, k, v, mask=mask, backend=backend)) == close_to([49.5] * 100 + [114.5] * 30)
    ids.copy_(document_ids(device, 30, 100))
    assert means(ww.attention(q, k, v, mask=mask, backend=backend)) == close_to([14.5] * 30 + [79.5] * 100)


@slow_on_a_gpu
def test_captured_numbers_are_read_anew_at_each_call(backend, device):
    q, k, v = inputs(device, q_len=9, heads=(1, 1))
    score_mod = lambda score, b, h, q_idx, kv_idx: score * gain + kv_idx % period  # noqa: E731
    for gain, period in ((0.5, 3), (2.0, 3), (2.0, 2), (2, 2**40)):  # noqa: B007
        assert_right(q, k, v, score_mod=score_mod, backend=backend)


@thinned("heads", [(2, 2), (6, 2)], interpreter=[(2, 2)])
def test_the_gradient_of_a_captured_table(backend, device, heads):
    q, k, v = inputs(device, batch=2 if device == "cuda" else 1, q_len=70, heads=heads)
    assert_right(q, k, v, score_mod=learned_key_table(device, heads[0], 70), backend=backend)


def test_only_a_captured_table_needs_a_gradient(backend, device):
    q, k, v = inputs(device)
    source = learned(device, 33, 2)
    ww.attention(q, k, v, score_mod=key_table((source * 2).T), backend=backend).backward(v)
    wanted = run(q, k, v, v, score_mod=Capturing(key_table, ((source * 2).T,)), backend=backend)[5]
    torch.testing.assert_close(source.grad, 2 * wanted.T)


@thinned("frozen", [0, 1], gpu=[], interpreter=[0])
def test_one_of_two_captured_tensors_is_frozen(backend, device, frozen):
    score_mod = learned_gated(device, 2)
    score_mod.tensors[frozen].requires_grad_(False)
    assert len(assert_right(*inputs(device, q_len=70), score_mod=score_mod, backend=backend)) == 6


@slow_on_a_gpu
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda x: lambda score, b, h, q_idx, kv_idx: score * x, ()),
        (lambda x: lambda score, b, h, q_idx, kv_idx: score * x[b, h], (2, 2)),
        (lambda x: lambda score, b, h, q_idx, kv_idx: score * x[q_idx], (35,)),
        (lambda x: lambda score, b, h, q_idx, kv_idx: score + x[q_idx] * x[kv_idx], (35,)),
        (lambda x: lambda score, b, h, q_idx, kv_idx: score + x[q_idx - kv_idx], (69,)),
        (lambda x: lambda score, b, h, q_idx, kv_idx: score + x[b, h, q_idx, kv_idx], (2, 2, 35, 35)),
    ],
    ids=["scalar", "per head", "per query", "read twice", "negative indices", "per score"],
)
def test_gradients_for_each_way_to_index(backend, device, make, shape):
    q, k, v = inputs(device, batch=2, q_len=35, heads=(2, 1))
    assert_right(q, k, v, score_mod=Capturing(make, (learned(device, *shape),)), through_lse=True, backend=backend)


@slow_on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_captured_tensor_keeps_its_dtype_in_its_gradient(backend, device, dtype):
    score_mod = Capturing(key_table, (learned(device, 2, 33, dtype=dtype),))
    assert assert_right(*inputs(device), score_mod=score_mod, backend=backend)[5].dtype == dtype


def test_computed_indices_wrap_if_negative_and_are_clamped_beyond_that(backend, device):
    def wild(table):
        return lambda score, b, h, q_idx, kv_idx: score + table[h + 2**40, kv_idx - 30]

    def tame(table):
        return lambda score, b, h, q_idx, kv_idx: score + table[0, (kv_idx - 30).clamp(-10, 9)]

    # The table lies inside NaN, so a read past either end would show.
    table = torch.full((3, 200), math.nan, device=device)[1:2, 100:110].normal_().requires_grad_()
    q, k, v = inputs(device, q_len=20, kv_len=70)
    got = run(q, k, v, q, score_mod=Capturing(wild, (table,)), backend=backend)
    wanted = assert_right(q, k, v, dout=q, score_mod=Capturing(tame, (table,)), backend="reference")
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=4e-3 * b.abs().max().item())


def test_a_captured_tensor_changed_before_the_backward_is_refused(device):
    q, k, v = inputs(device)
    table = torch.randn(2, 33, device=device)
    out = ww.attention(q.requires_grad_(), k, v, score_mod=key_table(table), backend="reference")
    table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_backward_uses_the_numbers_of_its_own_forward(backend, device):
    q, k, v = inputs(device, q_len=20)
    attend = lambda amount: ww.attention(q.requires_grad_(), k, v, score_mod=wavy(amount), backend=backend)  # noqa: E731
    wanted = [torch.autograd.grad(attend(amount), q, v)[0] for amount in (0.1, 0.9)]
    got = [torch.autograd.grad(out, q, v)[0] for out in (attend(0.1), attend(0.9))]
    assert all(map(torch.equal, got, wanted))
    assert not torch.equal(*got)
