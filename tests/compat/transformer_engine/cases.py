"""Calls of the module, and what they mean in plain maths, one sequence at a time."""

import dataclasses
import itertools
import random

import torch

from tests.attn.oracle import assert_within_contract
from warpwave.compat.transformer_engine import DotProductAttention

PADDING_TYPES = ["padding", "padding_causal", "padding_causal_bottom_right"]
MASK_TYPES = ["no_mask", "arbitrary", "causal", "causal_bottom_right", *PADDING_TYPES]
BIAS_TYPES = ["no_bias", "pre_scale_bias", "post_scale_bias", "alibi"]
SLOPES = {2: [2**-4, 2**-8], 4: [2**-2, 2**-4, 2**-6, 2**-8], 6: [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]}


@dataclasses.dataclass
class Case:
    layout: str = "sbhd"
    mask_type: str = "causal"
    q_lengths: tuple = (9, 9)
    kv_lengths: tuple = (9, 9)
    by_mask: bool = False  # padding is told by attention_mask, not cu_seqlens
    gap: int = 0  # rows after each packed sequence
    window: tuple | None = None
    corner: bool | None = None
    bias_type: str = "no_bias"
    own_slopes: bool = False
    softmax_type: str = "vanilla"
    softcap: float = 0.0
    scale: float | None = None
    heads: int = 4
    groups: int = 2
    dims: tuple = (64, 64)
    in_forward: bool = False  # settings go to forward, over the constructor's defaults


def random_case(seed):
    pick = random.Random(seed).choice
    layout = pick(["sbhd", "bshd", "thd"])
    mask_type = pick(PADDING_TYPES if layout == "thd" else MASK_TYPES)
    batch, ragged = pick([1, 2, 3]), mask_type in PADDING_TYPES

    def lengths():
        return tuple(pick(range(2, 14)) for _ in range(batch)) if ragged else (pick(range(2, 14)),) * batch

    q_lengths = lengths()
    return Case(
        layout,
        mask_type,
        q_lengths,
        pick([q_lengths, lengths()]),
        by_mask=ragged and pick([False, True]),
        gap=pick([0, 3]) if layout == "thd" else 0,
        window=pick([None, (pick(range(1, 5)), 0 if "causal" in mask_type else pick(range(4)))]),
        corner=pick([None, False, True]),
        bias_type=pick(BIAS_TYPES),
        own_slopes=pick([False, True]),
        softmax_type=pick(["vanilla", "off-by-one", "learnable"]),
        softcap=pick([0.0, 1.5]),
        scale=pick([None, 0.2]),
        heads=pick([4, 6]),
        groups=pick([1, 2]),
        dims=pick([(16, 16), (24, 8)]),
        in_forward=pick([False, True]),
    )


def starts(case, lengths):
    return [0, *itertools.accumulate(n + case.gap for n in lengths)]


def rows(case, x, b, lengths):
    if case.layout == "thd":
        return x[starts(case, lengths)[b] :][: lengths[b]]
    return (x[b] if case.layout == "bshd" else x[:, b])[: lengths[b]]


def build(case, device, dtype=torch.float32, **constructor):
    """The module, (q, k, v), and the other arguments of its call."""
    batch, scores = len(case.q_lengths), (max(case.q_lengths), max(case.kv_lengths))

    def tensor(lengths, heads, dim):
        lead = {"thd": [starts(case, lengths)[-1]], "bshd": [batch, max(lengths)], "sbhd": [max(lengths), batch]}
        return torch.randn(*lead[case.layout], heads, dim, device=device, dtype=dtype, requires_grad=True)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    settings = {
        "qkv_format": case.layout,
        "attn_mask_type": case.mask_type,
        "window_size": case.window,
        "bottom_right_diagonal": case.corner,
        "softcap": case.softcap,
    }
    call, constructor = (settings, constructor) if case.in_forward else ({}, settings | constructor)
    module = DotProductAttention(
        case.heads, case.dims, case.groups, softmax_scale=case.scale, softmax_type=case.softmax_type, **constructor
    )
    if case.softmax_type == "learnable":
        torch.nn.init.normal_(module.softmax_offset)
    sides = {"q": case.q_lengths, "kv": case.kv_lengths}
    if case.by_mask:
        masks = [(torch.arange(max(n), device=device) >= ints(n)[:, None])[:, None, None] for n in sides.values()]
        call["attention_mask"] = masks[0] if case.q_lengths == case.kv_lengths else tuple(masks)
    if case.layout == "thd" or (case.mask_type in PADDING_TYPES and not case.by_mask):
        for side, lengths in sides.items():
            call[f"cu_seqlens_{side}"] = ints([0, *itertools.accumulate(lengths)])
            call[f"max_seqlen_{side}"] = max(lengths)
            if case.gap:
                call[f"cu_seqlens_{side}_padded"] = ints(starts(case, lengths))
    if case.mask_type == "arbitrary":
        call["attention_mask"] = torch.rand(batch, 1, *scores, device=device) < 0.3
    call["core_attention_bias_type"] = case.bias_type
    if case.bias_type.endswith("scale_bias"):
        shape = (batch, case.heads, *scores)
        call["core_attention_bias"] = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    if case.bias_type == "alibi" and case.own_slopes:
        call["alibi_slopes"] = torch.rand(batch, case.heads, device=device)
    q = tensor(case.q_lengths, case.heads, case.dims[0])
    return module, (q, *(tensor(case.kv_lengths, case.groups, dim) for dim in case.dims)), call


def hidden_and_distance(case, call, b, device):
    q_len, kv_len = case.q_lengths[b], case.kv_lengths[b]
    top_left = "bottom_right" not in case.mask_type and ("causal" in case.mask_type or case.corner is False)
    behind = torch.arange(q_len, device=device)[:, None] - torch.arange(kv_len, device=device)
    behind = behind + (0 if top_left else kv_len - q_len)
    hidden = (behind < 0) & ("causal" in case.mask_type)
    if case.window:
        hidden = hidden | (behind > case.window[0]) | (-behind > case.window[1])
    if case.mask_type == "arbitrary":
        hidden = hidden | call["attention_mask"][b]
    return hidden, behind.abs()


def maths(case, call, q, k, v, bias, offset):
    out = q.new_zeros(*q.shape[:-2], case.heads * case.dims[1])
    for b, (q_len, kv_len) in enumerate(zip(case.q_lengths, case.kv_lengths, strict=True)):
        keys, values = (
            rows(case, x, b, case.kv_lengths).repeat_interleave(case.heads // case.groups, 1) for x in (k, v)
        )
        hidden, distance = hidden_and_distance(case, call, b, q.device)
        s = torch.einsum("qhd,khd->hqk", rows(case, q, b, case.q_lengths), keys)
        if case.bias_type == "pre_scale_bias":
            s = s + bias[b, :, :q_len, :kv_len]
        s = s * (case.scale or case.dims[0] ** -0.5)
        if case.softcap:
            s = case.softcap * torch.tanh(s / case.softcap)
        if case.bias_type == "post_scale_bias":
            s = s + bias[b, :, :q_len, :kv_len]
        if case.bias_type == "alibi":
            slopes = call["alibi_slopes"][b] if case.own_slopes else s.new_tensor(SLOPES[case.heads])
            s = s - slopes.to(s.dtype)[:, None, None] * distance
        # A column that carries no value: the sink, or one so low that only a row with no key chooses it.
        sink = {"vanilla": s.new_full((case.heads,), -1e4), "off-by-one": s.new_zeros(case.heads), "learnable": offset}
        column = sink[case.softmax_type].to(s.dtype)[:, None, None].expand(-1, q_len, 1)
        p = torch.cat([s.masked_fill(hidden, -torch.inf), column], -1).softmax(-1)[..., :-1]
        rows(case, out, b, case.q_lengths).copy_(torch.einsum("hqk,khd->qhd", p, values).flatten(1))
    return out


def assert_right(case, device, dtype=torch.float32, wrap=lambda module: module):
    module, qkv, call = build(case, device, dtype)
    given = (*qkv, call.get("core_attention_bias"), module.softmax_offset)
    names = [
        "out",
        *(name for name, x in zip(("dq", "dk", "dv", "dbias", "doffset"), given, strict=True) if x is not None),
    ]
    out = wrap(module)(*qkv, **call)
    dout = torch.randn_like(out)

    def results(out, inputs):
        return out, *torch.autograd.grad(out, [x for x in inputs if x is not None], dout.to(out.dtype))

    doubles = [x if x is None else x.detach().double().requires_grad_() for x in given]
    exact, eager = (results(maths(case, call, *inputs), inputs) for inputs in (doubles, given))
    for row in zip(names, results(out, given), exact, eager, strict=True):
        assert_within_contract(*row, dtype)
