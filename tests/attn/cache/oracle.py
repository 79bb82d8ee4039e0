"""Calls on a cache with NaN in every slot that must not matter, and what they should write and return.

On a GPU each dtype, head dim and option set costs a compile, so most tests keep the defaults of `cached_call`.
"""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Blocks, assert_within_contract, eager, rotated

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
CACHES = ("k_cache", "v_cache")

without_hopper = pytest.mark.parametrize("backend", ["reference", "portable"], indirect=True)
"""For what concerns the decode kernel or the append alone."""


def sampled(name, values, quick):
    """As `without_hopper`, with each value. The kernels take those outside `quick` among the slow tests."""
    cases = [
        pytest.param(backend, x, marks=() if backend == "reference" or x in quick else pytest.mark.slow)
        for backend in ("reference", "portable")
        for x in values
    ]
    return pytest.mark.parametrize(("backend", name), cases, indirect=["backend"], ids=str)


def cached_call(
    device,
    counts,
    *,
    queries=1,
    added=0,
    heads=(4, 2),
    dims=(64, 64),
    dtype=torch.float16,
    stored=None,
    starts=None,
    page=None,
    capacity=None,
    ramp=False,
    **options,
):
    """The arguments of a call after which request b has `counts[b]` tokens, the last `added` of them new.

    Pages are shuffled. With `ramp`, q = 0 and v[j] = j, so an output is the mean position of the keys seen.
    """
    batch, counts = len(counts), torch.tensor(counts, dtype=torch.int32)
    firsts = torch.tensor(starts or [0] * batch, dtype=torch.int32)
    ends = firsts + counts
    capacity = max(ends.tolist(), default=0) + 5 if capacity is None else capacity
    capacity += -capacity % (page or 1)
    slot = torch.arange(capacity)
    left = (options.get("window") or (None,))[0]
    oldest = firsts if left is None else firsts.maximum(ends - queries - left)
    written = (slot >= oldest[:, None]) & (slot < ends[:, None] - added)

    q = torch.randn(batch, queries, heads[0], dims[0]) * (not ramp)
    k, v = (torch.randn(batch, capacity, heads[1], dim) for dim in dims)
    if ramp:
        v = (slot - firsts[:, None])[:, :, None, None].float().expand_as(v)
    call = {"q": q.to(dtype), "lengths": ends - added}
    if added:
        new = (torch.arange(batch)[:, None], ends[:, None] - added + torch.arange(added))
        call |= {"k": k[new].to(dtype), "v": v[new].to(dtype)}
    k, v = (x.masked_fill(~written[:, :, None, None], math.nan) for x in (k, v))
    if page:
        needed = (slot >= oldest.minimum(ends - added)[:, None]) & (slot < ends[:, None])
        needed = needed.view(batch, capacity // page, page).any(-1)
        count = int(needed.sum())
        ids = torch.randperm(count + 2)[:count]
        call["page_table"] = torch.full(needed.shape, -1, dtype=torch.int32).masked_scatter(needed, ids.int())
        k, v = (
            torch.full((count + 2, page, *x.shape[2:]), math.nan).index_copy(0, ids, x.unflatten(1, (-1, page))[needed])
            for x in (k, v)
        )
    call |= {"k_cache": k.to(stored or dtype), "v_cache": v.to(stored or dtype)}
    if starts is not None:
        call["starts"] = firsts
    return {name: x.to(device) for name, x in call.items()} | options


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def copied(call):
    return call | {name: call[name].clone() for name in CACHES}


def places(call, number, first, end):
    """The index into a cache of these slots of a request."""
    slot = torch.arange(first, max(first, end), device=call["q"].device)
    if call.get("page_table") is None:
        return torch.full_like(slot, number), slot
    size = call["k_cache"].shape[1]
    return call["page_table"][number].long()[slot // size], slot % size


def scale_of(call, name):
    given = call.get(f"{name}_scale")
    return torch.as_tensor(1.0 if given is None else given, device=call["q"].device).float().reshape(-1, 1)


def quantised(x, scale, dtype):
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).cpu().to(dtype).to(x.device)


def extents(call):
    """(first slot, slots in use before the call, slots in use after it) for each request."""
    added = call["k"].shape[1] if "k" in call else 0
    lengths = call["lengths"].tolist()
    starts = call["starts"].tolist() if "starts" in call else [0] * len(lengths)
    return [(start, length, length + added) for start, length in zip(starts, lengths, strict=True)]


def assert_appended(before, after):
    """The new tokens are in their slots, keys turned, and no other bit has changed."""
    for name in "kv":
        cache, scale = after[f"{name}_cache"], scale_of(after, name)
        wanted = bits(before[f"{name}_cache"]).clone()
        for number, (start, length, end) in enumerate(extents(before) if name in before else ()):
            new, at = before[name][number].detach(), places(before, number, length, end)
            if name == "v" or before.get("rotary") is None:
                wanted[at] = bits(quantised(new, scale, cache.dtype) if cache.dtype in FLOAT8 else new)
                continue
            wanted[at], real = bits(cache)[at], slice(max(start - length, 0), None)
            exact = rotated(new.double()[real], max(length - start, 0), before["rotary"])
            found = wanted[at].view(cache.dtype).double()[real] * scale
            kind, steps = torch.finfo(cache.dtype), 1 + (cache.dtype != new.dtype)
            step = max(kind.eps, 1e-6) * (exact.abs() + kind.smallest_normal * scale) * steps
            assert ((found - exact).abs() <= step + 1e-6).all(), "a key is not turned by its position"
        assert torch.equal(bits(cache), wanted), f"{name}_cache"


def expected(call, dtype):
    """(out, lse) wholly in `dtype`, from the caches as the call has left them."""
    q, bounds = call["q"].detach().to(dtype).clone(), extents(call)
    counts = torch.tensor([end - start for start, _, end in bounds], dtype=torch.int64, device=q.device)
    queries, left = q.shape[1], (call.get("window") or (None,))[0]
    dense = []
    for name in "kv":
        cache = call[f"{name}_cache"].detach()
        dense.append(q.new_zeros(len(q), max(counts.tolist(), default=0), *cache.shape[2:]))
        for number, (start, _, end) in enumerate(bounds):
            oldest = start if left is None else max(start, end - queries - left)
            found = bits(cache)[places(call, number, oldest, end)].view(cache.dtype)
            dense[-1][number, oldest - start : end - start] = found.double() * scale_of(call, name)
    for number, count in enumerate(counts.tolist()):
        if call.get("rotary") is not None and count:
            q[number] = rotated(q[number], count - queries, call["rotary"])

    options = {name: call[name] for name in ("window", "scale", "alibi", "softcap", "sinks", "mask") if name in call}
    mask, score_mod, shift = call.get("mask"), call.get("score_mod"), counts - queries
    if callable(mask := mask.function if isinstance(mask, Blocks) else mask):
        options["mask"] = lambda b, h, i, j: mask(b, h, i + shift[b], j)
    if score_mod is not None:
        options["score_mod"] = lambda s, b, h, i, j: score_mod(s, b, h, i + shift[b], j)
    with torch.no_grad():
        out, lse = eager(q, *dense, kv_seqs=ww.Sequences(lengths=counts), causal=call.get("causal", True), **options)
    for number, count in enumerate(counts.tolist() if "starts" in call else ()):  # Queries in the left padding.
        out[number, : max(queries - count, 0)], lse[number, :, : max(queries - count, 0)] = 0, -torch.inf
    return out, lse


def assert_results_right(results, call):
    exact, in_dtype = expected(call, torch.float64), expected(call, call["q"].dtype)
    for compared in zip(("out", "lse"), results, exact, in_dtype, strict=True):
        assert_within_contract(*compared, call["q"].dtype)


def assert_cached_right(call, backend, attend=ww.cached_attention, **meaning):
    """Make the call, and check all that it writes and returns. `meaning` replaces arguments for the oracle alone."""
    before, given = copied(call), dict(call)
    if isinstance(call.get("mask"), Blocks):
        given["mask"] = ww.block_mask(*call["mask"], device=call["q"].device)
    others = {name: x.clone() for name, x in call.items() if torch.is_tensor(x) and name not in CACHES}
    results = attend(**given, return_lse=True, backend=backend)
    for name, x in others.items():
        assert same_bits(x.detach(), call[name].detach()), f"{name} was changed"
    assert all(x.is_contiguous() and not x.requires_grad for x in results)
    assert_appended(before, call)
    assert_results_right(results, call | meaning)
    return results


def assert_counts_each_key_once(call, backend):
    """For a ramp with one query: the LSE gives the number of keys seen, and the output their mean position."""
    out, lse = ww.cached_attention(**call, return_lse=True, backend=backend)
    counts = torch.tensor([end - start for start, _, end in extents(call)], dtype=torch.float64)
    seen = counts.clamp(max=call["window"][0] + 1) if "window" in call else counts
    mean = torch.where(counts > 0, counts - (seen + 1) / 2, 0)
    torch.testing.assert_close(lse.cpu().double().exp(), seen[:, None, None].expand(lse.shape), rtol=1e-5, atol=0)
    eps = torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.cpu().double(), mean[:, None, None, None].expand(out.shape), rtol=eps, atol=0)
