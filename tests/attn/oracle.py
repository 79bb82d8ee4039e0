"""Dense attention, one sequence at a time, and the accuracy rule that every backend answers to."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import warpwave as ww

NAMES = ("out", "lse", "dq", "dk", "dv")


class Capturing(NamedTuple):
    """Stands for the score_mod `make(*tensors)`, so that each run can differentiate its own copy of the tensors."""

    make: Callable
    tensors: tuple


class Blocks(NamedTuple):
    """Stands for `ww.block_mask` of these arguments, whose function the oracle calls."""

    function: Callable
    batch: int | None
    heads: int | None
    q_len: int
    kv_len: int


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


def diagonal(q_len, kv_len, align):
    return kv_len - q_len if align == "bottom_right" else 0


def visibility(number, q_len, kv_len, device, causal=False, align="bottom_right", window=None, mask=None):
    """(Lq, Lk), under the masks that every head shares. `mask` is a `KeySpans`."""
    i, j = torch.arange(q_len, device=device)[:, None], torch.arange(kv_len, device=device)
    distance = j - i - diagonal(q_len, kv_len, align)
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


def part_for(number, x, scores):
    """What one sequence takes of a tensor that broadcasts to (B, H, Lq, Lk), as (Lq, H, Lk) like its `scores`."""
    x = x[(None,) * (4 - x.ndim)]
    return x[number % len(x), :, : scores.shape[0], : scores.shape[2]].transpose(0, 1).expand_as(scores)


def rotated(x, first, rotary):
    """(L, H, D) rows whose positions count up from `first`. A negative one turns the other way."""
    positions = torch.arange(first, first + len(x), device=x.device)
    cos, sin = (table[positions.abs(), None].to(x.dtype) for table in (rotary.cos, rotary.sin))
    sin = torch.where(positions[:, None, None] < 0, -sin, sin)
    half = cos.shape[-1]
    if rotary.interleaved:
        a, b = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        a, b = x[..., :half], x[..., half : 2 * half]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if rotary.interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., 2 * half :]], dim=-1)


def masked_scores(
    number, q, k, scale, *, rotary=None, softcap=None, alibi=None, bias=None, score_mod=None, mask=None, **band
):
    """(Lq, H, Lk) for one sequence, -inf where hidden."""
    offset = diagonal(len(q), len(k), band.get("align", "bottom_right"))
    if rotary is not None and len(k):  # With no keys, the first query lies one row past the tables.
        q, k = rotated(q, offset, rotary), rotated(k, 0, rotary)
    s = torch.einsum("qhd,khd->qhk", q, k) * scale
    b = torch.full((), number, device=s.device)
    i, h, j = torch.meshgrid(*(torch.arange(size, device=s.device) for size in s.shape), indexing="ij")

    spans = mask if isinstance(mask, ww.KeySpans) else None
    seen = visibility(number, len(q), len(k), s.device, mask=spans, **band)[:, None].expand_as(s)
    if isinstance(mask, torch.Tensor):
        seen = seen & part_for(number, mask, s)
    elif mask is not spans:
        seen = seen & (mask.function if isinstance(mask, Blocks) else mask)(b, h, i, j)

    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if alibi is not None:
        slopes = alibi if alibi.ndim == 1 else alibi[number % len(alibi)]
        s = s - (slopes.double()[h] * (j - i - offset).abs()).to(s.dtype)
    if bias is not None:
        bias = part_for(number, bias, s)
        seen = seen & (bias != torch.finfo(bias.dtype).min)
        s = (s + bias).to(s.dtype)
    if score_mod is not None:
        # Visible scores alone, or a NaN at a hidden one would reach the gradients as 0 * NaN.
        s = s.masked_scatter(seen, score_mod(s[seen], b, h[seen], i[seen], j[seen]).to(s.dtype))
    return s.masked_fill(~seen, -math.inf)


def eager(q, k, v, *, layout="bshd", scale=None, seqs=None, kv_seqs=None, sinks=None, dropout=0.0, kept=None, **rest):
    """(out, lse), wholly in the inputs' dtype. `kept` is the (B, H, Lq, Lk) mask of dropout."""
    queries, keys = extents(seqs, q, layout), extents(kv_seqs or seqs, k, layout)
    q, k, v = (to_bshd(x, layout) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q.new_zeros(*q.shape[:3], v.shape[-1]) + sum(x[:0].sum() for x in (q, k, v))
    lse = q.new_full(q.shape[:3], -math.inf) + q[:0].sum()
    for number, (rows, columns) in enumerate(zip(queries, keys, strict=True)):
        s = masked_scores(number, q[rows], k[columns], scale, **rest)
        kv_len = s.shape[2]
        if sinks is not None:
            s = torch.cat([s, sinks.to(s.dtype)[:, None].expand(len(s), -1, 1)], dim=-1)
        blind = s.isneginf().all(-1, keepdim=True)
        s = s.masked_fill(blind, 0)
        p = s.softmax(-1).masked_fill(blind, 0)[..., :kv_len]
        if dropout:
            p = p * part_for(number, kept, p) / (1 - dropout)
        out[rows] = torch.einsum("qhk,khd->qhd", p, v[columns])
        lse[rows] = s.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return from_bshd(out, layout), lse[0].T if layout == "thd" else lse.mT


def kept_by_dropout(device, shape, dropout, seed, backend="reference", dim=256):
    """The (B, H, Lq, Lk) mask that follows `torch.manual_seed(seed)`. With q = 0 and one-hot values, out shows it."""
    batch, heads, q_len, kv_len = shape
    q, k = (torch.zeros(batch, n, heads, dim, device=device, dtype=torch.float16) for n in (q_len, kv_len))
    pieces = []
    for first in range(0, kv_len, dim):
        one_hot = torch.arange(kv_len, device=device)[:, None] == torch.arange(first, first + dim, device=device)
        torch.manual_seed(seed)
        pieces.append(ww.attention(q, k, k + one_hot[:, None], dropout=dropout, backend=backend) != 0)
    return torch.cat(pieces, dim=-1)[..., :kv_len].transpose(1, 2)


def with_gradients(attend, q, k, v, dout, dlse=None, learned=()):
    """[out, lse, dq, dk, dv], then the gradients of `learned`, which `attend` takes after v."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, *learned)]
    out, lse = attend(*leaves)
    outputs, grads = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse.to(lse.dtype)])
    return [out.detach(), lse.detach(), *torch.autograd.grad(outputs, leaves, grads)]


def learned_in(options):
    """The sinks, bias, slopes and captured tensors that require gradients, by the names of those."""
    mod = options.get("score_mod")
    named = {f"d{name}": options.get(name) for name in ("sinks", "bias", "alibi")}
    named |= {f"dcaptured{i}": x for i, x in enumerate(mod.tensors if isinstance(mod, Capturing) else ())}
    return {name: x for name, x in named.items() if x is not None and x.requires_grad}


def with_learned(options, tensors):
    """The options, with `tensors` in the place of those of `learned_in`."""
    new = dict(zip(learned_in(options), tensors, strict=True))
    options = {name: new.get(f"d{name}", value) for name, value in options.items()}
    if isinstance(mod := options.get("score_mod"), Capturing):
        options["score_mod"] = mod.make(*(new.get(f"dcaptured{i}", x) for i, x in enumerate(mod.tensors)))
    return options


def run(q, k, v, dout, dlse=None, **options):
    """`with_gradients` of `ww.attention`."""
    if isinstance(options.get("mask"), Blocks):
        options["mask"] = ww.block_mask(*options["mask"], device=q.device)

    def attend(q, k, v, *learned):
        return ww.attention(q, k, v, return_lse=True, **with_learned(options, learned))

    return with_gradients(attend, q, k, v, dout, dlse, learned_in(options).values())


def in_float64(x):
    """The lowest number of a dtype, which masks as a bias, stays the lowest."""
    return x.double().masked_fill(x == torch.finfo(x.dtype).min, torch.finfo(torch.float64).min)


def largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def assert_within_contract(name, got, exact, in_dtype, dtype=None):
    """Twice eager's error (three times for gradients) plus one epsilon; in float32, 2e-5 of the largest value.

    `dtype` is that of q, which matters for a result that is kept in a finer one.
    """
    assert got.shape == exact.shape, name
    assert got.dtype == (torch.float32 if name == "lse" else in_dtype.dtype), name
    finite = exact.isfinite()
    assert torch.equal(got[~finite].double(), exact[~finite]), f"{name} is not -inf where it should be"
    got, exact, in_dtype = got[finite], exact[finite], in_dtype[finite]
    eps = max(torch.finfo(x).eps for x in (in_dtype.dtype, dtype or in_dtype.dtype))
    if eps == torch.finfo(torch.float32).eps:
        allowed = 2e-5 * largest(exact)
    else:
        times = 2 if name in ("out", "lse") else 3
        allowed = times * largest(in_dtype - exact) + eps * largest(exact)
    if name in ("dq", "dk") and largest(exact) == 0:
        # Every query sees one key. The gradient is then the difference of two equal float32 sums, added in two orders.
        allowed = 2e-5
    assert math.isfinite(allowed), f"eager's own {name} is not finite, so it sets no bound"
    assert largest(got - exact) <= allowed, f"{name} is off by {largest(got - exact):.3g}; {allowed:.3g} is allowed"


def assert_right(q, k, v, *, backend, dout=None, through_lse=False, deterministic=False, **options):
    """Compare the output, the LSE and all gradients with float64. Padding in dout is NaN, and must be 0 in results.

    `mask` may be a `Blocks`, and `score_mod` a `Capturing`. Returns what `run` does.
    """
    layout, seqs = options.get("layout", "bshd"), options.get("seqs")
    q_padding, kv_padding = padding_of(seqs, q, layout), padding_of(options.get("kv_seqs", seqs), k, layout)
    if dout is None:
        dout = torch.randn(*q.shape[:-1], v.shape[-1]).to(q).masked_fill(q_padding, math.nan)
    rows = to_bshd(q, layout)[..., 0].mT.shape[layout == "thd" :]
    dlse = torch.randn(rows).to(q).float() if through_lse else None

    kept = None
    if options.get("dropout"):
        queries, keys = extents(seqs, q, layout), extents(options.get("kv_seqs", seqs), k, layout)
        longest = (max(at.stop - at.start for _, at in places) for places in (queries, keys))
        seed = torch.randint(2**31, ()).item()
        kept = kept_by_dropout(q.device, (len(queries), q.shape[layout.index("h")], *longest), options["dropout"], seed)
        torch.manual_seed(seed)

    def oracle(q, k, v, *learned):
        return eager(q, k, v, kept=kept, **with_learned(options, learned))

    learned = learned_in(options)
    got = run(q, k, v, dout, dlse, backend=backend, deterministic=deterministic, **options)
    in_dtype = with_gradients(oracle, q, k, v, dout, dlse, learned.values())
    exact = with_gradients(oracle, *(x.double() for x in (q, k, v, dout)), dlse, map(in_float64, learned.values()))
    for results in zip((*NAMES, *learned), got, exact, in_dtype, strict=True):
        assert_within_contract(*results, q.dtype)
    for x, padding in zip(got[:1] + got[2:5], (q_padding, q_padding, kv_padding, kv_padding), strict=True):
        assert x.is_contiguous()
        assert not x.masked_select(padding).any()
    return got


def poison(q, k, v, seqs, kv_seqs=None, layout="thd"):
    """The same tensors with NaN in their padding."""
    owners = (seqs, kv_seqs or seqs, kv_seqs or seqs)
    return [x.masked_fill(padding_of(owner, x, layout), math.nan) for x, owner in zip((q, k, v), owners, strict=True)]
