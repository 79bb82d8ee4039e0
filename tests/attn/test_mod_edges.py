"""Mods at the edges of their arithmetic, where a kernel could part from PyTorch or leave a tensor."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Capturing, assert_right
from tests.attn.variants import inputs, learned, memory_used, slow_on_a_gpu


def test_an_index_made_by_dividing_by_zero_stays_inside_its_table(backend, device):
    around = torch.full((200,), math.nan, device=device)
    around[100:140] = torch.randn(40)
    table = around[100:140]

    def score_mod(divisor):
        return lambda s, b, h, i, j: s + table[(j - i) % divisor(j)]

    q, k, v = inputs(device, q_len=40)
    got = ww.attention(q, k, v, score_mod=score_mod(lambda j: j), backend=backend)
    by_one = ww.attention(q, k, v, score_mod=score_mod(lambda j: j.clamp(min=1)), backend="reference")
    torch.testing.assert_close(got, by_one, atol=2e-3, rtol=2e-3)


def test_a_mod_that_hides_by_minus_infinity_has_finite_gradients(backend, device):
    shown = (torch.rand(70, 70) < 0.7).fill_diagonal_(True).to(device)
    q, k, v = (x.requires_grad_() for x in inputs(device, q_len=70))
    hiding = {"score_mod": lambda s, b, h, i, j: torch.log((s / 2).exp() * shown[i, j]), "backend": backend}
    masked = {"score_mod": lambda s, b, h, i, j: s / 2, "mask": shown, "backend": "reference"}
    dout = torch.randn_like(q)
    got, want = (torch.autograd.grad(ww.attention(q, k, v, **x), (q, k, v), dout) for x in (hiding, masked))
    torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)


def test_the_lowest_int32_and_shifts_past_64_bits(backend, device):
    ids = torch.tensor([-(2**31), 3], dtype=torch.int32, device=device).repeat(40)

    def mask(b, h, i, j):
        lowest = ids[j].long()
        negated = (lowest.abs() > 5).int() + (-lowest > 5).int() + (lowest // -1 > 5).int() + (0 - lowest > 5).int()
        return (negated + ((1 << j) == 0).int() + ((i - 9) >> j)) % 5 < 2

    assert_right(*inputs(device, q_len=80), mask=mask, backend=backend)


@slow_on_a_gpu
def test_a_long_chain_of_sums(backend, device):
    def make(gain):
        def score_mod(s, b, h, i, j):
            distance = i - j
            for _ in range(210):
                distance = distance + 1
            return s + gain[h] * torch.sin(distance.float())

        return score_mod

    assert_right(*inputs(device, q_len=20), score_mod=Capturing(make, (learned(device, 2),)), backend=backend)


@pytest.mark.real_buffers
@pytest.mark.gpu
@pytest.mark.parametrize("given", ["tensor", "max_length"])
def test_lists_of_blocks_follow_the_longest_sequence_and_not_the_total(kernel_backend, device, given):
    count, length = 4096, 128
    q = torch.zeros(count * length, 2, 64, dtype=torch.float16, device=device)
    lengths = torch.full((count,), length, device=device)
    seqs = ww.Sequences(lengths=lengths, max_length=length if given == "max_length" else None)
    mask = torch.ones(length, length, dtype=torch.bool, device=device) if given == "tensor" else ww.masks.chunks(48)
    options = {"layout": "thd", "seqs": seqs, "mask": mask, "backend": kernel_backend}
    assert memory_used(device, lambda: ww.attention(q, q, q, **options)) < 1.1 * q.nbytes


@pytest.mark.parametrize(
    ("options", "message"), [({"softcap": 1e39}, "softcap is"), ({"bias": torch.eye(8).to_sparse()}, "bias has layout")]
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ww.attention(*inputs("cpu", q_len=8), **options)
