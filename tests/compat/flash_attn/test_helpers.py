"""`layers.rotary` and `bert_padding`."""

import pytest
import torch
from torch.testing import assert_close

from tests.compat.flash_attn.maths import integers, randn, tables, totals, turn
from warpwave.compat.flash_attn import bert_padding
from warpwave.compat.flash_attn.layers import rotary
from warpwave.compat.flash_attn.ops.triton.rotary import apply_rotary


def floats(device, *shape):
    return randn(device, *shape, dtype=torch.float32)


def assert_turns(ours, expected, x, inplace):
    """With gradients, from a leaf, and without."""
    leaf, twin, plain, dout = x.clone().requires_grad_(), x.clone().requires_grad_(), x.clone(), torch.randn_like(x)
    out, wanted, result = ours(leaf), expected(twin), ours(plain)
    assert_close((out, result), (wanted, wanted))
    assert_close(*(torch.autograd.grad(y, z, dout) for y, z in ((out, leaf), (wanted, twin))))
    assert_close((leaf, plain), (wanted if inplace else x,) * 2)
    assert (result is plain) == inplace


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [0, 5, [7, 0, 3]])
@pytest.mark.parametrize("lengths", [None, [4, 0, 6]])
def test_each_sequence_counts_from_its_offset(lengths, offsets, interleaved, inplace, device, on_reference):
    firsts = offsets if isinstance(offsets, list) else [offsets] * 3
    rows = [first + torch.arange(n, device=device) for first, n in zip(firsts, lengths or [6] * 3, strict=True)]
    positions = torch.cat(rows) if lengths else torch.stack(rows)
    cos, sin = tables(device, 13, 3)
    offsets = integers(device, offsets) if isinstance(offsets, list) else offsets
    packing = (totals(device, lengths), 6) if lengths else ()
    assert_turns(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets, *packing),
        lambda x: turn(x, cos, sin, positions, interleaved),
        floats(device, *positions.shape, 2, 8),
        inplace,
    )


@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize("heads", [None, 4])
def test_qkv_is_turned_in_place(heads, own_tables, backend, device):
    of_q, positions = tables(device, 9, 16), torch.arange(2, 7, device=device)[None]
    of_k = tables(device, 9, 16) if own_tables else ()

    def expected(x):
        q, k, v = x.flatten(2, -2).split([heads or 2, 2, 2], dim=2)
        turned = turn(q, *of_q, positions, False), turn(k, *(of_k or of_q), positions, False)
        return torch.cat([*turned, v], dim=2).view(x.shape)

    x = floats(device, 2, 5, *((8,) if heads else (3, 2)), 64)
    assert_turns(
        lambda x: rotary.apply_rotary_emb_qkv_(x, *of_q, *of_k, seqlen_offsets=2, num_heads_q=heads), expected, x, True
    )


@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_module_turns_views_of_one_projection(scale_base, compiled, device, on_reference):
    module = rotary.RotaryEmbedding(6, 100, True, scale_base, device)
    positions, channel = torch.arange(8, device=device), torch.arange(0, 6, 2, device=device).double()
    angle = positions[:, None] * 100 ** (-channel / 6)
    decay = ((channel + 2.4) / 8.4) ** ((positions[:, None] - 4) / scale_base) if scale_base else 1

    def expected(x):
        q, k, v = (2 * x).unbind(2)
        q, k = (turn(y, angle.cos() * z, angle.sin() * z, positions[3:], True) for y, z in ((q, decay), (k, 1 / decay)))
        return torch.stack([q, k, v], dim=2)

    def apart(x):
        x = 2 * x
        q, kv = module(x[:, :, 0], x[:, :, 1:], seqlen_offset=3)
        return torch.cat([q[:, :, None], kv], dim=2)

    def together(x):
        return module(2 * x, seqlen_offset=integers(device, [3, 3]))

    torch.compiler.reset()
    for function in (apart, together):
        function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
        x, dout = floats(device, 2, 5, 3, 2, 8).requires_grad_(), floats(device, 2, 5, 3, 2, 8)
        assert_close(*((out, torch.autograd.grad(out, x, dout)) for out in (function(x), expected(x))))
    assert not module.state_dict()


def test_tables_are_exact_in_a_converted_module_and_outlive_inference_mode(device, on_reference):
    module, x = rotary.RotaryEmbedding(8).to(device, torch.bfloat16), floats(device, 1, 2, 3, 1, 8)
    with torch.inference_mode():
        far = module(x.clone(), seqlen_offset=3000)
    assert_close(far, rotary.RotaryEmbedding(8, device=device)(x.clone(), seqlen_offset=3000))
    module(x.requires_grad_()).sum().backward()
    assert x.grad.all()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_form(interleaved, device):
    x, (cos, sin) = floats(device, 2, 5, 2, 8), tables(device, 10, 3)
    for at in (torch.arange(5, device=device), torch.arange(10, device=device).view(2, 5)):
        assert_close(
            rotary.apply_rotary_emb_torch(x, cos[at], sin[at], interleaved), turn(x, cos, sin, at, interleaved)
        )


def test_a_position_past_the_tables_is_left_as_it_is(device, on_reference):
    x = floats(device, 1, 4, 2, 8)
    out = rotary.apply_rotary_emb(x, *tables(device, 6, 4), seqlen_offsets=integers(device, [4]))
    assert (out == x).flatten(2).all(2).tolist() == [[False, False, True, True]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, t: rotary.apply_rotary_emb(x, t, t, seqlen_offsets=2), "seqlen_offsets is 2"),
        (lambda x, t: rotary.apply_rotary_emb(x, t, t, seqlen_offsets=integers("cpu", [0])), r"must be \(2,\)"),
        (lambda x, t: rotary.apply_rotary_emb(x[0], t, t), "x has shape"),
        (lambda x, t: rotary.apply_rotary_emb(x[0], t, t, False, True, 2, totals("cpu", [5]), 5), "need 7 positions"),
        (lambda x, t: rotary.apply_rotary_emb_qkv_(x, t, t), "num_heads_q is None"),
        (lambda x, t: rotary.apply_rotary_emb_kv_(x, t, t), "kv has shape"),
        (lambda x, t: rotary.RotaryEmbedding(8)(x, seqlen_offset=integers("cpu", [0, 0])), "needs max_seqlen"),
    ],
)
def test_bad_input_is_named(call, message, on_reference):
    with pytest.raises(ValueError, match=message):
        call(floats("cpu", 2, 5, 3, 8), torch.ones(6, 4))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpadding_and_padding_again(dtype, device):
    x = floats(device, 3, 4, 2, 5).requires_grad_()
    mask = integers(device, [[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]]).to(dtype)
    unused = integers(device, [[0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]).to(dtype)
    tokens, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask)
    assert_close((tokens, cu_seqlens, used), (x[mask.bool()], totals(device, [2, 0, 3]), integers(device, [2, 0, 3])))
    assert (indices.tolist(), longest, type(longest)) == ([1, 2, 8, 10, 11], 3, int)
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
    _, *rest = bert_padding.unpad_input(x, mask, unused)
    assert [torch.as_tensor(y).tolist() for y in rest] == [[1, 2, 3, 8, 9, 10, 11], [0, 3, 3, 7], 4, [2, 0, 3]]


def test_rows_of_several_sequences(device):
    x, lengths = floats(device, 2, 4, 5), integers(device, [[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], 4)
    assert_close((tokens, cu_seqlens), (torch.cat([x[0, :3], x[1]]), totals(device, [1, 2, 4])))


def test_both_results_of_the_residual_form_pass_gradients(device):
    x = floats(device, 3, 1).requires_grad_()
    rows, whole = bert_padding.index_first_axis_residual(x, torch.tensor([2], device=device))
    (2 * rows.sum() + whole.sum()).backward()
    assert x.grad.tolist() == [[1], [1], [3]]


@pytest.mark.parametrize("conjugate", [False, True])
def test_the_bare_kernel_turns_a_view_either_way_unseen_by_autograd(conjugate, device, on_reference):
    qkv, (cos, sin) = floats(device, 7, 3, 2, 8), tables(device, 6, 4)
    qk, values = qkv[:, :2].view(7, 4, 8), qkv[:, 2].clone()
    expected = turn(qk, cos, -sin if conjugate else sin, integers(device, [2, 3, 4, 2, 3, 4, 5]), False)
    rest = (cos, sin, 2, totals(device, [3, 4]), 4, False)
    new = apply_rotary(qk.clone().requires_grad_(), *rest, False, conjugate)
    assert not new.requires_grad
    assert apply_rotary(qk, *rest, True, conjugate) is qk
    assert_close((new, qk, qkv[:, 2]), (expected, expected, values))
