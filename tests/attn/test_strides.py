"""Views, broadcasts and misaligned tensors."""

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, random_qkv


def shifted(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def every_other(x):
    return x.repeat_interleave(2, dim=-1)[..., ::2]


def odd_rows(x):
    return torch.nn.functional.pad(x, (0, 3))[..., :-3]


def dim_first(x):
    return x.mT.contiguous().mT


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def shifted_slice(x):
    return torch.nn.functional.pad(x, (1, 7))[..., 1:-7]


@pytest.mark.parametrize("view", [shifted, every_other, odd_rows, dim_first, heads_first, shifted_slice])
def test_any_view_after_a_plain_call_of_the_same_shape(backend, device, view):
    q, k, v = random_qkv(device, batch=2)
    dout = torch.randn_like(q)
    assert_right(q, k, v, dout=dout, backend=backend)
    assert_right(view(q), view(k), view(v), dout=view(dout), backend=backend)
    assert_right(q, view(k), v, dout=dout, backend=backend)


def test_slices_of_one_projection(backend, device):
    qkv = torch.randn(2, 70, 8, 32).to(device, torch.float16)
    assert_right(*qkv.split([4, 2, 2], dim=2), causal=True, backend=backend)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_broadcast_inputs_and_gradient(backend, device, axis):
    q, k, v = random_qkv(device, batch=2)
    k, v = (x.narrow(axis, 0, 1).expand_as(x) if axis != 1 or x is v else x for x in (k, v))
    dlse_too = axis == 1  # With equal values, dq and dk would otherwise be 0.
    assert_right(q, k, v, dout=q.new_ones(()).expand_as(q), through_lse=dlse_too, backend=backend)


def test_gradients_of_shared_keys_are_summed_over_the_batch(backend, device):
    q, k, v = random_qkv(device, batch=2)
    shared, copied = k[:1].clone().requires_grad_(), k[:1].repeat(2, 1, 1, 1).requires_grad_()
    for keys in (shared.expand_as(k), copied):
        ww.attention(q, keys, v, backend=backend).sum().backward()
    torch.testing.assert_close(shared.grad, copied.grad.sum(0, keepdim=True))


def test_inputs_are_left_alone(backend, device):
    inputs = random_qkv(device)
    before = [x.clone() for x in inputs]
    assert_right(*inputs, backend=backend)
    assert all(map(torch.equal, inputs, before))
