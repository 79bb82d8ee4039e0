"""Dense attention, one sequence at a time, and the accuracy rule that every backend answers to."""

import math

import torch

import warpwave as ww

NAMES = ("out", "lse", "dq", "dk", "dv")


def to_bshd(x, layout):
    return x[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])


def from_bshd(x, layout):
    return x[0] if layout == "thd" else x.permute(["bshd".index(axis) for axis in layout]).contiguous()


def random_qkv(
    device, *, batch=1, q_len=33, kv_len=None, heads=(2, 2), dims=(32, 32), dtype=torch.float16, layout="bshd"
):
    kv_len = q_len if kv_len is None else kv_len
    shapes = ((q_len, heads[0], dims[0]), (kv_len, heads[1], dims[0]), (kv_len, heads[1], dims[1]))
    return [from_bshd(torch.randn(batch, *shape).to(device, dtype), layout) for shape in shapes]


def ramp(device, q_len, kv_len, *, batch=1, heads=1, dim=32, dtype=torch.float16):
    """q = 0 and v[j] = j, so a row's output is the mean index of the keys it sees."""
    q = torch.zeros(batch, q_len, heads, dim, device=device, dtype=dtype)
    k = torch.randn(batch, kv_len, heads, dim, device=device, dtype=dtype)
    return q, k, torch.arange(kv_len, device=device, dtype=dtype)[:, None, None].expand_as(k).contiguous()


def extents(seqs, x, layout):
    """(batch row, slice of rows) for each sequence."""
    batch, rows = to_bshd(x, layout).shape[:2]
    if seqs is None:
        return [(b, slice(0, rows)) for b in range(batch)]
    lengths = (seqs.lengths if seqs.cu_seqlens is None else seqs.cu_seqlens.diff()).tolist()
    packed = layout == "thd"
    starts = [sum(lengths[:i]) * packed for i in range(len(lengths))] if seqs.starts is None else seqs.starts.tolist()
    return [(0 if packed else i, slice(starts[i], starts[i] + n)) for i, n in enumerate(lengths)]


def padding_of(seqs, x, layout):
    """True where `x` is padding; broadcasts against it."""
    padding = torch.ones(*to_bshd(x, layout).shape[:2], 1, 1, dtype=torch.bool, device=x.device)
    for place in extents(seqs, x, layout):
        padding[place] = False
    return from_bshd(padding, layout)


def visibility(number, q_len, kv_len, device, causal=False, align="bottom_right", window=None, mask=None):
    i, j = torch.arange(q_len, device=device)[:, None], torch.arange(kv_len, device=device)
    distance = j - i - (kv_len - q_len if align == "bottom_right" else 0)
    left, right = window or (None, None)
    seen = distance <= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        seen &= distance >= -left
    if right is not None:
        seen &= distance <= right
    if mask is not None:
        seen &= j >= mask.first[number % len(mask.first), :q_len, None]
        seen &= j < mask.end[number % len(mask.end), :q_len, None]
        if mask.valid is not None:
            seen &= mask.valid[number % len(mask.valid), :kv_len] != 0
    return seen


def eager(q, k, v, *, layout="bshd", scale=None, seqs=None, kv_seqs=None, **masking):
    """(out, lse), wholly in the inputs' dtype."""
    queries, keys = extents(seqs, q, layout), extents(kv_seqs or seqs, k, layout)
    q, k, v = (to_bshd(x, layout) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q.new_zeros(*q.shape[:3], v.shape[-1]) + sum(x[:0].sum() for x in (q, k, v))
    lse = q.new_full(q.shape[:3], -math.inf) + q[:0].sum()
    for number, (rows, columns) in enumerate(zip(queries, keys, strict=True)):
        s = torch.einsum("qhd,khd->qhk", q[rows], k[columns]) * scale
        seen = visibility(number, s.shape[0], s.shape[2], q.device, **masking)[:, None]
        blind = ~seen.any(-1, keepdim=True)
        s = s.masked_fill(~seen, -math.inf).masked_fill(blind, 0)
        out[rows] = torch.einsum("qhk,khd->qhd", s.softmax(-1).masked_fill(blind, 0), v[columns])
        lse[rows] = s.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return from_bshd(out, layout), lse[0].T if layout == "thd" else lse.mT


def with_gradients(attend, q, k, v, dout, dlse=None):
    """[out, lse, dq, dk, dv]."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attend(*leaves)
    outputs, grads = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse.to(lse.dtype)])
    return [out.detach(), lse.detach(), *torch.autograd.grad(outputs, leaves, grads)]


def largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def assert_within_contract(name, got, exact, in_dtype):
    """Twice eager's error (three times for gradients) plus one epsilon; in float32, 2e-5 of the largest value."""
    assert got.shape == exact.shape, name
    assert got.dtype == (torch.float32 if name == "lse" else in_dtype.dtype), name
    finite = exact.isfinite()
    assert torch.equal(got[~finite].double(), exact[~finite]), f"{name} is not -inf where it should be"
    got, exact, in_dtype = got[finite], exact[finite], in_dtype[finite]
    if in_dtype.dtype == torch.float32:
        allowed = 2e-5 * largest(exact)
    else:
        times = 2 if name in ("out", "lse") else 3
        allowed = times * largest(in_dtype - exact) + torch.finfo(in_dtype.dtype).eps * largest(exact)
    if name in ("dq", "dk") and largest(exact) == 0:
        # Every query sees one key. The gradient is then the difference of two equal float32 sums, added in two orders.
        allowed = 2e-5
    assert largest(got - exact) <= allowed, f"{name} is off by {largest(got - exact):.3g}; {allowed:.3g} is allowed"


def assert_right(q, k, v, *, backend, dout=None, through_lse=False, **options):
    """Compare the output, the LSE and all gradients with float64. Padding in dout is NaN, and must be 0 in results."""
    layout, seqs = options.get("layout", "bshd"), options.get("seqs")
    q_padding, kv_padding = padding_of(seqs, q, layout), padding_of(options.get("kv_seqs", seqs), k, layout)
    if dout is None:
        dout = torch.randn(*q.shape[:-1], v.shape[-1]).to(q).masked_fill(q_padding, math.nan)
    rows = to_bshd(q, layout)[..., 0].mT.shape[layout == "thd" :]
    dlse = torch.randn(rows).to(q).float() if through_lse else None

    got = with_gradients(lambda *x: ww.attention(*x, return_lse=True, backend=backend, **options), q, k, v, dout, dlse)
    in_dtype = with_gradients(lambda *x: eager(*x, **options), q, k, v, dout, dlse)
    exact = with_gradients(lambda *x: eager(*x, **options), *(x.double() for x in (q, k, v, dout)), dlse)
    for results in zip(NAMES, got, exact, in_dtype, strict=True):
        assert_within_contract(*results)
    for x, padding in zip(got[:1] + got[2:], (q_padding, q_padding, kv_padding, kv_padding), strict=True):
        assert x.is_contiguous()
        assert not x.masked_select(padding).any()
    return got


def poison(q, k, v, seqs, kv_seqs=None, layout="thd"):
    """The same tensors with NaN in their padding."""
    owners = (seqs, kv_seqs or seqs, kv_seqs or seqs)
    return [x.masked_fill(padding_of(owner, x, layout), math.nan) for x, owner in zip((q, k, v), owners, strict=True)]
