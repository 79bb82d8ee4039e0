"""The launches of the decode kernels, and how many workers share the keys."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from warpwave.attn import operands
from warpwave.attn.operands import Divisor, Spec, cdiv
from warpwave.attn.plan import Plan
from warpwave.attn.portable.decode import merge_pieces, portable_decode
from warpwave.attn.portable.launches import compiler_options, fitted
from warpwave.attn.problem import Problem
from warpwave.attn.tiles.pages import Store, StoreSpec
from warpwave.attn.tiles.shares import CUT_WIDTH, Sharing
from warpwave.attn.tiles.variation import varied
from warpwave.attn.tuning import Tiles
from warpwave.layers.layout import axes
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

_SHORT = 256  # keys. Up to here a second launch costs more than sharing them out saves.
_INVARIANT_PIECES, _INVARIANT_KEYS = 32, 512  # Under `deterministic`: at most this many pieces, of at least this many.


@dataclasses.dataclass(frozen=True)
class DecodeSpec(StoreSpec, Spec):
    packed: bool = False
    cached: bool = False  # whether the lengths are those of `cached_attention`, which count the left padding
    early: bool = False  # whether a launch may start while the one before it ends


class Launches(NamedTuple):
    decode: Launch
    merge: Launch | None  # if a request can be cut
    scratch: int  # float32 elements


def launches(problem: Problem, plan: Plan, q_strides: Sequence[int], store: Store, splits: int | None) -> Launches:
    tiles, target, layout = plan.tiles["decode"], plan.target, problem.options.layout
    out_strides = operands.new_strides(problem, problem.out)
    common = fitted(operands.spec_of(problem, tiles, [out_strides]), tiles, target)
    common, numbers = varied(problem, target, dataclasses.replace(common, wide=False), of_keys=False)
    fields, paging = store.lowered(layout, target)
    early = target.takes_ptx and int(target.arch[2:]) >= 90
    spec = DecodeSpec(**vars(common), **fields, packed=problem.packed, cached=store.added is not None, early=early)
    sharing, sizes = share_out(problem, tiles, target, splits, spec.v_width), operands.sizes_of(problem)
    entries = sharing.requests if sharing.by_request else sharing.workers

    values = (axes(layout, q_strides, no_batch=0), out_strides, operands.span_strides(problem), paging, numbers)
    grid, more = sharing.workers * sharing.tiles.value * problem.k.head, {"launch_pdl": True} if early else {}
    if max(grid, entries * problem.k.head * sharing.rows * cdiv(spec.v_dim, 32)) > 2**30:
        raise NotImplementedError(f"this call has {grid} tiles, which with their merges pass the limit of 2**30")
    options = compiler_options(tiles, target) | more | ({"maxnreg": tiles.registers} if tiles.registers else {})
    decode = Launch(portable_decode, grid, (*values, sizes, sharing), spec, options)
    scratch = sharing.entries_at + entries * CUT_WIDTH.value
    if sharing.each == 1 or sharing.workers == 1:
        return Launches(decode, None, scratch)

    # Many pieces are merged by many programs, a few columns each.
    columns = min(32 if (sharing.each or sharing.workers // sharing.requests) > 32 else 128, spec.v_width)
    plain = {
        name: getattr(spec, name) for name in ("v_dim", "v_width", "unit", "additive", "scaled", "unbounded", "sinks")
    }
    merging = DecodeSpec(
        columns, 4096 // columns, 1, qk_dim=0, qk_width=0, left=False, right=False, wide=False, early=early, **plain
    )
    grid = entries * problem.k.head * sharing.rows * cdiv(spec.v_dim, columns)
    merge = Launch(merge_pieces, grid, (out_strides, sizes, sharing), merging, {"num_warps": 4, "num_stages": 1} | more)
    return Launches(decode, merge, scratch)


def share_out(problem: Problem, tiles: Tiles, target: Target, splits: int | None, v_width: int) -> Sharing:
    """Nothing here depends on a length, so one graph serves them all."""
    requests, k, options = problem.sequences, problem.k, problem.options
    rows = problem.decoded_rows
    q_tiles = cdiv(rows, tiles.block_q)
    seen = k.row if options.left is None or options.right is None else options.left + options.right + problem.q.row
    blocks = min(cdiv(k.row, tiles.block_kv), cdiv(seen, tiles.block_kv) + 1)
    workers = min(max(tiles.resident * target.units // (q_tiles * k.head), 1), requests * blocks)
    each, least = 0, 1
    if splits is not None:
        each = splits
    elif options.deterministic:  # Then a request's pieces depend on its own length alone.
        least = cdiv(_INVARIANT_KEYS, tiles.block_kv)
        each = min(_INVARIANT_PIECES, cdiv(blocks, least))
    elif min(k.row, seen) <= _SHORT or requests * blocks > 2**30:
        each = 1
    elif requests == 1:
        each = workers
    workers = each * requests or workers
    ways = 1 if each else 2
    pieces = 0 if each == 1 else workers * ways * k.head * rows * (v_width + 4)
    by_request = int(each > 0 or requests <= workers)
    return Sharing(
        requests, workers, each, least, Divisor.of(k.head), Divisor.of(q_tiles), rows, ways, by_request, pieces
    )
