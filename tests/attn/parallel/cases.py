"""Whole calls, and how a ring's results for one are judged."""

import math

import torch

import warpwave as ww
from tests.attn import oracle


class Case:
    """Random inputs, with NaN in any padding. `options` are those of `ww.attention`."""

    def __init__(self, device, length, *, batch=1, heads=(4, 2), dims=(32, 32), dtype=torch.float16, **options):
        self.layout = layout = options.get("layout", "bshd")
        self.axis, through_lse = layout.index("t" if layout == "thd" else "s"), options.pop("through_lse", False)
        self.options, self.learned = options, oracle.learned_in(options)
        qkv = oracle.random_qkv(device, batch=batch, q_len=length, heads=heads, dims=dims, dtype=dtype, layout=layout)
        self.qkv = oracle.poison(*qkv, options.get("seqs"), layout=layout)
        self.padding = oracle.padding_of(options.get("seqs"), qkv[0], layout)
        self.dout = torch.randn(*qkv[0].shape[:-1], dims[1]).to(qkv[0]).masked_fill(self.padding, math.nan)
        rows = (batch, heads[0], length)[layout == "thd" :]
        self.dlse = torch.randn(rows).to(qkv[0]).float() if through_lse else None

    def run(self, attend, shard=lambda x, dim: x, convert=lambda x: x):
        """[out, lse, dq, dk, dv], then the gradients of sinks and slopes. `attend` returns (out, lse)."""

        def call(q, k, v, *learned):
            return attend(q, k, v, **oracle.with_learned(self.options, learned))

        tensors = [convert(shard(x, self.axis)) for x in (*self.qkv, self.dout)]
        dlse = None if self.dlse is None else shard(self.dlse, -1)
        return oracle.with_gradients(call, *tensors, dlse, map(convert, self.learned.values()))

    def axes(self):
        """Of the tokens, in the first five results."""
        return self.axis, -1, self.axis, self.axis, self.axis

    def assert_right(self, got):
        """By the accuracy rule against float64, and in float32 also against `ww.attention` in one process."""
        dtype, names = self.qkv[0].dtype, (*oracle.NAMES, *self.learned)
        exact, in_dtype = self.run(oracle.eager, convert=torch.Tensor.double), self.run(oracle.eager)
        for results in zip(names, got, exact, in_dtype, strict=True):
            oracle.assert_within_contract(*results, dtype)
        assert not any(x.masked_select(self.padding).any() for x in (got[0], *got[2:5]))
        if dtype == torch.float32:
            alone = self.run(
                lambda *qkv, **options: ww.attention(*qkv, **options, return_lse=True, backend="reference")
            )
            torch.testing.assert_close(list(got), alone, rtol=2e-5, atol=2e-5)


def documents(device, *lengths):
    return ww.Sequences(torch.tensor([0, *lengths], device=device).cumsum(0))


def learned(device, heads, size=1.0):
    return (torch.rand(heads) * size).to(device).requires_grad_()


def rotary(device, positions, pairs, interleaved=False):
    angles = torch.arange(positions)[:, None] * 100 ** -torch.linspace(0, 1, pairs)
    return ww.Rotary(angles.cos().to(device), angles.sin().to(device), interleaved)
