"""The launches of the decode kernels, and how many workers share the keys."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from warpwave.attn import operands
from warpwave.attn.operands import Divisor, Sizes, Spec, Strides, cdiv
from warpwave.attn.plan import Plan
from warpwave.attn.portable.decode import merge_pieces, portable_decode
from warpwave.attn.portable.launches import compiler_options, fitted
from warpwave.attn.problem import Problem
from warpwave.attn.tiles.pages import Store, StoreSpec
from warpwave.attn.tiles.shares import CUT_WIDTH, Sharing
from warpwave.attn.tiles.variation import varied
from warpwave.attn.tuning import Tiles
from warpwave.layers.layout import Axes, axes
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

_SHORT = 256  # keys. Up to here a second launch costs more than sharing them out saves.
_INVARIANT_PIECES, _INVARIANT_KEYS = 32, 512  # Under `deterministic`: at most this many pieces, of at least this many.


@dataclasses.dataclass(frozen=True)
class DecodeSpec(StoreSpec, Spec):
    q_unit: int = 0  # as `cache_unit`
    scan: int = 0  # requests whose lengths are read at once; up to 32 take no barrier
    packed: bool = False
    cached: bool = False  # whether the lengths are those of `cached_attention`, which count the left padding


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
    in_units = operands.strides_of(problem, problem.q, q_strides)
    spec = DecodeSpec(
        **vars(common),
        **fields,
        q_unit=common.unit if in_units else 0,
        packed=problem.packed,
        cached=store.added is not None,
        scan=32 if problem.sequences <= 64 else 256,
    )
    sharing, sizes = share_out(problem, tiles, target, splits, spec), operands.sizes_of(problem)
    q = Axes(*in_units, 1) if in_units else axes(layout, q_strides, no_batch=0)
    values = (q, out_strides, operands.span_strides(problem), paging, numbers, sizes, sharing)
    options = compiler_options(tiles, target) | spec.options()
    decode = Launch(portable_decode, sharing.workers * sharing.tiles.value * problem.k.head, values, spec, options)
    entries = sharing.requests if sharing.by_request else sharing.workers
    merge = None
    if sharing.each != 1 and sharing.workers != 1:
        # By the card and not by `sharing`, which follows the length: a growing cache must not compile anew.
        pieces = splits or tiles.resident * target.units // (problem.k.head * problem.sequences)
        many = problem.options.deterministic or pieces > 8
        merge = _merge(problem, spec, entries, many, (out_strides, sizes, sharing))
    if (most := max(decode.grid, merge.grid if merge else 0, sharing.entries_at // spec.v_width)) > 2**30:
        raise NotImplementedError(f"this call has {most} tiles; the limit is 2**30")
    return Launches(decode, merge, sharing.entries_at + entries * CUT_WIDTH.value)


def _merge(
    problem: Problem, decode: DecodeSpec, entries: int, many: bool, values: tuple[Strides, Sizes, Sharing]
) -> Launch:
    """A program is one warp. Many pieces are merged by many programs, a few columns each."""
    sharing = values[2]
    pieces = 64 if many else 8
    columns = min(1024 // pieces, decode.v_width)
    names = ("v_dim", "v_width", "unit", "additive", "scaled", "unbounded", "sinks", "early")
    unused: dict[str, Any] = {"stages": 1, "qk_dim": 0, "qk_width": 0, "left": False, "right": False, "wide": False}
    spec = DecodeSpec(columns, pieces, **unused, **{name: getattr(decode, name) for name in names})
    grid = entries * problem.k.head * sharing.rows.value * cdiv(spec.v_dim, columns)
    return Launch(merge_pieces, grid, values, spec, {"num_warps": 1, "num_stages": 1} | spec.options())


def share_out(problem: Problem, tiles: Tiles, target: Target, splits: int | None, spec: DecodeSpec) -> Sharing:
    """Nothing here depends on a length, so one graph serves them all."""
    requests, k, options = problem.sequences, problem.k, problem.options
    rows = problem.decoded_rows
    q_tiles = cdiv(rows, tiles.block_q)
    seen = (
        k.row if options.left is None or options.right is None else max(options.left + options.right + problem.q.row, 1)
    )
    blocks = min(cdiv(k.row, tiles.block_kv), cdiv(seen, tiles.block_kv) + 1)
    workers = min(_filling(tiles.resident * target.units, q_tiles * k.head), requests * blocks)
    workers = _aligned(workers, requests)
    short = min(k.row, seen) <= _SHORT or (problem.packed and k.row <= requests * tiles.block_kv)
    each, least = 0, 1
    if splits is not None:
        each = splits
    elif options.deterministic and spec.cached:  # Then a request's pieces depend on its own length alone.
        least = cdiv(_INVARIANT_KEYS, tiles.block_kv)
        each = min(_INVARIANT_PIECES, cdiv(blocks, least))
    elif short or (requests + problem.packed * problem.q.row * q_tiles) * blocks > 2**30:
        each = 1
    elif requests == 1:
        each = workers
    workers = each * requests or workers
    ways = 1 if each else 2
    pieces = 0 if each == 1 else workers * ways * k.head * rows * (spec.v_width + 4)
    by_request = int(each > 0 or requests <= workers)
    return Sharing(
        requests,
        workers,
        each,
        least,
        Divisor.of(k.head),
        Divisor.of(q_tiles),
        Divisor.of(rows),
        ways,
        by_request,
        pieces,
    )


def _filling(places: int, each: int) -> int:
    """Workers of `each` programs that nearly fill the GPU's places, or else a few times as many places."""
    counts = [(times * places // each, times * places) for times in range(1, 5)]
    return max(next((n for n, room in counts if 8 * n * each >= 7 * room), counts[-1][0]), 1)


def _aligned(workers: int, requests: int) -> int:
    """A few workers fewer, if requests of one length then end where shares do: each start costs a trip to memory."""
    fewer = workers // requests * requests or cdiv(requests, cdiv(requests, workers))
    return fewer if 8 * fewer >= 7 * workers else workers
