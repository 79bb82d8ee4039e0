"""What flash-attention computes, one sequence at a time and wholly in the inputs' dtype."""

import math
from itertools import accumulate

import torch

from tests.attn.oracle import assert_within_contract


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def integers(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def totals(device, lengths):
    return integers(device, [0, *accumulate(lengths)])


def scores(q, k, longest, slopes=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """(heads, queries, keys). `longest` is the most keys that the call allows a sequence."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    s = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    behind, (left, right) = i + len(k) - len(q) - j, window_size
    right = 0 if causal else right
    if softcap > 0:
        s = softcap * torch.tanh(s / softcap)
    if slopes is not None:
        plainly_causal = right == 0 and not 0 <= left < longest
        s = s + (slopes[:, None, None] * (j if plainly_causal else -behind.abs())).to(s.dtype)
    return s.masked_fill((behind > left) & (left >= 0) | (-behind > right) & (right >= 0), -math.inf)


def attend(q, k, v, longest, slopes=None, factor=1, **options):
    """(out, lse) of one sequence. `factor` multiplies the weights, as dropout does."""
    s = scores(q, k, longest, slopes, **options)
    blind = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(blind, 0)
    p = (s.softmax(-1).masked_fill(blind, 0) * factor).to(q.dtype)
    out = torch.einsum("hqk,khd->qhd", p, v.repeat_interleave(q.shape[1] // v.shape[1], dim=1))
    return out, s.logsumexp(-1).masked_fill(blind[..., 0], math.inf)


def each(qs, ks, vs, longest, alibi_slopes=None, factors=None, **options):
    """The outputs and the LSEs of several sequences."""
    count = len(qs)
    slopes = [None] * count if alibi_slopes is None else alibi_slopes.expand(count, -1)
    cases = zip(qs, ks, vs, [longest] * count, slopes, factors or [1] * count, strict=True)
    return zip(*(attend(*case, **options) for case in cases), strict=True)


def batched(q, k, v, longest=None, **options):
    return tuple(map(torch.stack, each(q, k, v, longest or k.shape[1], **options)))


def packed(q, k, v, q_lengths, kv_lengths, **options):
    outs, lses = each(q.split(q_lengths), k.split(kv_lengths), v.split(kv_lengths), max(kv_lengths), **options)
    return torch.cat(outs), torch.cat(lses, dim=1)


def turn(x, cos, sin, positions, interleaved):
    """As complex numbers. `positions` has the shape of x without its heads and dim."""
    pairs = cos.shape[1]
    channel = torch.arange(pairs, device=x.device)
    real, imaginary = (2 * channel, 2 * channel + 1) if interleaved else (channel, channel + pairs)
    unit = torch.complex(cos.double(), sin.double())[positions.long()][..., None, :]
    z = torch.complex(x[..., real].double(), x[..., imaginary].double()) * unit
    return x.index_copy(-1, torch.cat([real, imaginary]), torch.cat([z.real, z.imag], -1).to(x.dtype))


def tables(device, positions, pairs, dtype=torch.float32):
    angle = torch.rand(positions, pairs) * 2 * math.pi
    return angle.cos().to(device, dtype), angle.sin().to(device, dtype)


def assert_same(ours, maths, *inputs, gradients=True):
    """Both map the inputs to (out, lse). Compares those, and the gradients of the inputs, by the contract's bounds."""
    dout = None

    def results(function, dtype):
        nonlocal dout
        leaves = [x.detach().to(dtype).requires_grad_(gradients) for x in inputs]
        out, lse = function(*leaves)[:2]
        dout = torch.randn_like(out) if dout is None else dout
        return out, lse, *(torch.autograd.grad(out, leaves, dout.to(dtype)) if gradients else ())

    dtype = inputs[0].dtype
    names = ["out", "lse", "dq", "dk", "dv"]
    for found in zip(names, results(ours, dtype), results(maths, torch.float64), results(maths, dtype), strict=False):
        assert_within_contract(*found, dtype)


def random_options(rng, device, batch, heads):
    slopes = torch.rand(rng.choice([(heads,), (batch, heads)])).to(device) / 2
    return {
        "softmax_scale": rng.choice([None, 0.4]),
        "causal": rng.random() < 0.5,
        "window_size": rng.choice([(-1, -1), (-1, -1), (-1, 0), (3, -1), (4, 2), (-2, 3), (1000, 0), (1000, 1000)]),
        "softcap": rng.choice([0.0, 0.0, -1.0, 2.0]),
        "alibi_slopes": rng.choice([None, slopes]),
    }
