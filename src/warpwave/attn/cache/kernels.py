"""The kernels that move tokens into a cache and out of one. They serve every GPU."""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.attn.cache.problem import CacheProblem
from warpwave.attn.operands import cdiv, tile_width
from warpwave.attn.tiles import float8, pages
from warpwave.attn.tiles.pages import Paging, Store, StoreSpec
from warpwave.layers.layout import Axes
from warpwave.layers.rotary.portable import turn
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

_HEADS = tl.constexpr(8)  # that a program of the append takes
_SLOTS = tl.constexpr(32)  # that a program of the gather takes
_WIDEST_BLOCK = tl.constexpr(256)  # of keys, in any forward kernel


@dataclasses.dataclass(frozen=True)
class Spec(StoreSpec):
    qk_dim: int = 0
    v_dim: int = 0
    qk_width: int = 0
    v_width: int = 0
    pairs: int = 0  # that rotary turns
    interleaved: bool = False


class Tokens(NamedTuple):
    """The last tokens of every request: the queries, or the new keys and values."""

    length: int
    heads: int
    runs: int  # of heads


class Angles(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    strides: tl.tuple  # of both
    rows: tl.tensor


def _lowered(problem: CacheProblem, store: Store, target: Target, pairs: int = 0) -> tuple[Spec, Paging]:
    fields, paging = store.lowered("bshd", target)
    qk, v = problem.attention.q.dim, problem.attention.v.dim
    fields |= {"qk_dim": qk, "v_dim": v, "qk_width": tile_width(qk), "v_width": tile_width(v)}
    return Spec(**fields, pairs=pairs, interleaved=pairs > 0 and problem.setting.interleaved), paging


def append_launch(problem: CacheProblem, store: Store, target: Target) -> Launch:
    """The kernel's signature lists the buffers. `turned` is None without rotary, as are k and v with no new tokens."""
    x, q = problem.arrays, problem.attention.q
    spec, paging = _lowered(problem, store, target, 0 if x.cos is None else x.cos.shape[1])
    queries = Tokens(0 if x.cos is None else q.row, q.head, cdiv(q.head, _HEADS.value))
    new = Tokens(problem.added, problem.pool.head, cdiv(problem.pool.head, _HEADS.value))
    strides = tuple(Axes(0, 0, 0, 0) if y is None else Axes(*y.strides) for y in (x.q, x.k, x.v))
    angles = ((0, 0, 0, 0), 0) if x.cos is None else ((*x.cos.strides, *x.sin.strides), x.cos.shape[0])
    each = queries.length * queries.runs + new.length * new.runs
    values = (strides, queries, new, *angles, paging, problem.capacity, each)
    return Launch(append_tokens, q.batch * each, values, spec, {"num_warps": 4} | spec.options())


@triton.jit(do_not_specialize_on_alignment=range(3, 13))
def append_tokens(
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    turned: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    page_table: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    strides: tl.tuple,
    queries: Tokens,
    new: Tokens,
    angle_strides: tl.tuple,
    angle_rows: tl.tensor,
    paging: Paging,
    capacity: tl.tensor,
    each: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Turn some heads of one query, or write those of one new token."""
    if SPEC.early:
        gdc_wait()
        gdc_launch_dependents()
    request, number = tl.program_id(0) // each, tl.program_id(0) % each
    _start, count = pages.extent(lengths, starts, request, paging.added, capacity)
    angles = Angles(cos, sin, angle_strides, angle_rows)
    if number < queries.length * queries.runs:
        if turned is not None:
            token, head = number // queries.runs, number % queries.runs * _HEADS + tl.arange(0, _HEADS)
            x = _read(q, strides[0], request, token, head, queries, count, angles, SPEC.qk_dim, SPEC.qk_width, SPEC)
            row, column = (
                (request.to(tl.int64) * queries.length + token) * queries.heads + head,
                tl.arange(0, SPEC.qk_width),
            )
            wanted = (head < queries.heads)[:, None] & (column < SPEC.qk_dim)[None, :]
            tl.store(turned + row[:, None] * SPEC.qk_dim + column[None, :], x, mask=wanted)
    elif k is not None:
        number -= queries.length * queries.runs
        token, head = number // new.runs, number % new.runs * _HEADS + tl.arange(0, _HEADS)
        length = tl.load(lengths + request)
        slot, fits = length.to(tl.int32) + token, (length >= 0) & (length <= capacity - new.length)
        where = pages.places(page_table, request, pages.page_of(page_table, request, slot, fits, paging), slot, paging)
        if where.real:
            x = _read(k, strides[1], request, token, head, new, count, angles, SPEC.qk_dim, SPEC.qk_width, SPEC)
            _write(k_cache, paging.k_strides, where, head, new.heads, x, k_scale, paging.k_scale, SPEC.qk_dim, SPEC)
            y = _read(v, strides[2], request, token, head, new, count, angles, SPEC.v_dim, SPEC.v_width, SPEC, False)
            _write(v_cache, paging.v_strides, where, head, new.heads, y, v_scale, paging.v_scale, SPEC.v_dim, SPEC)


@triton.jit
def _read(
    x: tl.tensor,
    strides: Axes,
    request: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: Tokens,
    count: tl.tensor,
    angles: Angles,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPEC: tl.constexpr,
    TURNED: tl.constexpr = True,
) -> tl.tensor:
    """[heads, WIDTH] of one of the last tokens of a request that has `count`."""
    rows = x + request.to(tl.int64) * strides.batch + token.to(tl.int64) * strides.row
    rows += head[:, None].to(tl.int64) * strides.head
    column, real = tl.arange(0, WIDTH)[None, :], head[:, None] < tokens.heads
    found = tl.load(rows + column.to(tl.int64) * strides.dim, mask=real & (column < DIM), other=0.0)
    if TURNED and SPEC.pairs > 0:
        if SPEC.interleaved:
            leads, pair, other = column % 2 == 0, column // 2, column ^ 1
        else:
            leads, pair, other = column < SPEC.pairs, column % SPEC.pairs, (column + SPEC.pairs) % (2 * SPEC.pairs)
        turning, position = column < 2 * SPEC.pairs, count - tokens.length + token
        partner = tl.load(rows + other.to(tl.int64) * strides.dim, mask=real & turning, other=0.0)
        row, pair = tl.abs(position).to(tl.int64), pair.to(tl.int64)
        # Past the tables' end any number would pass for an answer.
        known, strides = turning & (row < angles.rows), angles.strides
        cos = tl.load(angles.cos + row * strides[0] + pair * strides[1], mask=known, other=float("nan"))
        sin = tl.load(angles.sin + row * strides[2] + pair * strides[3], mask=known, other=float("nan"))
        result, _ = turn(
            found, partner, cos.to(tl.float32), sin.to(tl.float32) * tl.where(leads != (position < 0), 1.0, -1.0)
        )
        found = tl.where(turning, result.to(found.dtype), found)
    return found


@triton.jit
def _write(
    cache: tl.tensor,
    strides: Axes,
    where: pages.Places,
    head: tl.tensor,
    heads: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    scale: pages.Scale,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    if SPEC.mantissa:
        divisor = pages.scale_of(scales, scale, tl.minimum(head, heads - 1))
        x = float8.narrowed(tl.div_rn(x.to(tl.float32), tl.broadcast_to(divisor[:, None], x.shape)), SPEC)
    wanted = (head[:, None] < heads) & (tl.arange(0, x.shape[1])[None, :] < DIM)
    tl.store(pages.pointers(cache, strides, where, head, x.shape[1], SPEC), x, mask=wanted)


def gather_launch(problem: CacheProblem, store: Store, target: Target) -> Launch:
    spec, paging = _lowered(problem, store, target)
    q, k, left = problem.attention.q, problem.attention.k, problem.attention.options.left
    seen = k.row if left is None else min(q.row + left, k.row)
    runs = cdiv(min(seen + _WIDEST_BLOCK.value, k.row), _SLOTS.value)
    return Launch(gather_pages, k.batch * runs * k.head, (paging, k.row, k.head, seen, runs), spec, {"num_warps": 4})


@triton.jit(do_not_specialize_on_alignment=range(4, 9))
def gather_pages(
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    page_table: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    paging: Paging,
    capacity: tl.tensor,
    heads: tl.tensor,
    seen: tl.tensor,
    runs: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Copy a run of one head's slots, counted from the request's end, into (batch, capacity, heads, dim).

    The last `seen` tokens are copied, and a block's worth before them are zeros. The rest is left unwritten.
    """
    head, run, request = tl.program_id(0) % heads, tl.program_id(0) // heads % runs, tl.program_id(0) // heads // runs
    start, count = pages.extent(lengths, starts, request, paging.added, capacity)
    if run * _SLOTS >= count:
        return
    position = count - (run + 1) * _SLOTS + tl.arange(0, _SLOTS)
    slot, wanted = start + tl.maximum(position, 0), position >= tl.maximum(count - seen, 0)
    where = pages.places(page_table, request, pages.page_of(page_table, request, slot, wanted, paging), slot, paging)
    row = (request.to(tl.int64) * capacity + slot) * heads + head
    k = pages.load(k_cache, paging.k_strides, where, head, SPEC.qk_dim, SPEC.qk_width, SPEC)
    v = pages.load(v_cache, paging.v_strides, where, head, SPEC.v_dim, SPEC.v_width, SPEC)
    if SPEC.mantissa:
        k = float8.widened(k, SPEC).to(tl.float32) * pages.scale_of(k_scale, paging.k_scale, head)
        v = float8.widened(v, SPEC).to(tl.float32) * pages.scale_of(v_scale, paging.v_scale, head)
    _store_rows(keys, row, position >= 0, k, SPEC.qk_dim)
    _store_rows(values, row, position >= 0, v, SPEC.v_dim)


@triton.jit
def _store_rows(result: tl.tensor, row: tl.tensor, real: tl.tensor, x: tl.tensor, DIM: tl.constexpr) -> None:
    column = tl.arange(0, x.shape[1])[None, :]
    tl.store(result + row[:, None] * DIM + column, x.to(result.dtype.element_ty), mask=real[:, None] & (column < DIM))
