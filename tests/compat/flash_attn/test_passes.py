"""The forward and the backward, called apart."""

import pytest
import torch
from torch.testing import assert_close

from tests.compat.flash_attn.maths import randn
from warpwave.compat.flash_attn import flash_attn_func
from warpwave.compat.flash_attn.flash_attn_interface import _wrapped_flash_attn_backward as backward
from warpwave.compat.flash_attn.flash_attn_interface import _wrapped_flash_attn_forward as forward


def assert_passes_match(device, dtype, lengths, dropout, causal, window, softcap, slopes):
    inputs = [randn(device, 2, length, 2, 64, dtype=dtype).requires_grad_() for length in (*lengths, lengths[1])]
    torch.manual_seed(0)
    wanted, wanted_lse, _ = flash_attn_func(*inputs, dropout, 0.2, causal, window, softcap, slopes, True, True)
    torch.manual_seed(0)
    options = (dropout, 0.2, causal, *window, softcap, slopes)
    out, lse, _, rng_state = forward(*inputs, *options, False)
    dout, grads = torch.randn_like(out), tuple(map(torch.empty_like, inputs))
    backward(dout, *inputs, out, lse, *grads, *options, True, rng_state)
    assert not out.requires_grad
    assert_close((out, lse, grads), (wanted, wanted_lse, torch.autograd.grad(wanted, inputs, dout)))


def test_the_passes_make_up_flash_attn_func(backend, device):
    assert_passes_match(device, torch.bfloat16, (40, 33), 0.0, True, (-1, -1), 0.0, None)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("causal", "window", "softcap"), [(True, (-1, -1), 0.0), (False, (3, 1), 2.0)])
def test_the_passes_agree_on_dropout_and_on_the_lse_of_alibi(dropout, causal, window, softcap, device, on_reference):
    assert_passes_match(device, torch.float32, (11, 8), dropout, causal, window, softcap, torch.rand(2).to(device))


def test_what_the_passes_cannot_honour_raises():
    q, options = torch.randn(1, 4, 1, 8), (False, -1, -1, 0.0, None, False)
    with pytest.raises(NotImplementedError, match="return_softmax"):
        forward(q, q, q, 0.1, 1.0, *options[:-1], True)
    with pytest.raises(NotImplementedError, match="softmax_scale"):
        forward(q, q, q, 0.0, -1.0, *options)
    with pytest.raises(ValueError, match="rng_state"):
        backward(q, q, q, q, q, torch.zeros(1, 1, 4), None, None, None, 0.1, 1.0, *options)
