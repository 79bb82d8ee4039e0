"""What the kernels are given for a `Variant`, and how they call its emitted functions."""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpwave.attn import operands
from warpwave.attn.chance import Rate
from warpwave.attn.mods import emit
from warpwave.attn.operands import Sizes, Spec
from warpwave.attn.problem import Problem
from warpwave.attn.tiles import scores, sequence, softmax
from warpwave.attn.tiles.scores import Spans
from warpwave.attn.tiles.sequence import Tile
from warpwave.runtime.target import Target


class Extras(NamedTuple):
    """Buffers, each None if absent."""

    sinks: Any
    seed: Any
    lists: Any
    tensors: Any  # by slot, those that emitted code reads
    gradients: Any  # by slot


class Numbers(NamedTuple):
    """Operands, each None if absent."""

    score: Any
    mask: Any
    scatter: Any
    rate: Any
    listing: Any


class Variation(NamedTuple):
    """Both are None for plain attention."""

    extras: Extras
    numbers: Any  # a `Numbers`


def varied(
    problem: Problem, target: Target, spec: Spec, *, of_keys: bool, scatter: bool = False
) -> tuple[Spec, Numbers | None]:
    """`spec` with the problem's variant, and the operands that go with it."""
    program, variant = problem.program, problem.variant
    if not operands.has_extras(problem):
        return spec, None
    score, mask = emit.score_code(problem, target), emit.mask_code(program, problem.extras, problem.largest_extent)
    gradients = emit.scatter_code(problem, target) if scatter else emit.Code()
    spec = dataclasses.replace(
        spec,
        score=score.function,
        mask=mask.function,
        scatter=gradients.function,
        sloped=program.slope is not None,
        additive=program.additive(),
        scaled=program.scales_scores(),
        unbounded=program.scales_scores() and not program.capped(),
        dropout=variant.dropout > 0,
        ptx=target.takes_ptx,
        sinks=variant.slot("sinks") is not None,
    )
    rate = Rate.of(variant.dropout) if variant.dropout else None
    listing = None if program.mask is None else operands.listing_of(problem, spec.block_q, spec.block_kv, of_keys)
    return spec, Numbers(score.numbers, mask.numbers, gradients.numbers, rate, listing)


class Site(NamedTuple):
    """Where a tile of scores lies. The positions broadcast against each other, either way round."""

    tile: Tile
    head: tl.tensor
    q_idx: tl.tensor
    kv_idx: tl.tensor
    gap: tl.tensor  # kv_idx - q_idx is this integer plus `steps`
    steps: tl.tensor  # float32


@triton.jit
def site_of(tile: Tile, head: tl.tensor, q_idx: tl.tensor, kv_idx: tl.tensor) -> Site:
    return Site(tile, head, q_idx, kv_idx, kv_idx - q_idx, tl.cast(-0.0, tl.float32))  # Adding -0 takes no instruction.


@triton.jit
def modified(
    s: tl.tensor, site: Site, variation: Variation, sizes: Sizes, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores for `softmax`, and a derivative that means something if `SPEC.sloped`."""
    if SPEC.score is None:
        return s, s
    else:
        rest = (s, sequence.diagonal(site.tile, sizes), site.gap, site.steps)
        tensors, numbers = variation.extras.tensors, variation.numbers.score
        return SPEC.score(site.tile.sequence, site.head, site.q_idx, site.kv_idx, tensors, numbers, *rest)


@triton.jit
def addend(zeros: tl.tensor, site: Site, variation: Variation, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    """What an additive mod adds, to products that are not scaled yet."""
    term, _slope = modified(zeros, site, variation, sizes, SPEC)
    return term * (1 / sizes.scale) if SPEC.scaled else term


@triton.jit
def allowed(seen: tl.tensor, site: Site, variation: Variation, SPEC: tl.constexpr) -> tl.tensor:
    """`seen`, less what the mask function hides."""
    if SPEC.mask is not None:
        b, tensors = site.tile.sequence, variation.extras.tensors
        seen = seen & SPEC.mask(b, site.head, site.q_idx, site.kv_idx, tensors, variation.numbers.mask)
    return seen


@triton.jit
def seen_from_keys(site: Site, spans: Spans, variation: Variation, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    """Which scores count in dk and dv."""
    first, end = scores.bounds(site.q_idx, site.tile, spans, sizes, SPEC)
    if SPEC.score is not None:  # Queries past the end add nothing, unless a mod makes their weights overflow.
        end = tl.where(site.q_idx < site.tile.q_len, end, 0)
    return allowed(scores.visible(first, end, site.kv_idx, site.tile, spans, SPEC), site, variation, SPEC)


@triton.jit
def weights(
    s: tl.tensor,
    lse_log2: tl.tensor,
    site: Site,
    variation: Variation,
    sizes: Sizes,
    DTYPE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The softmax again, and the same times the mod's derivative, for `softmax.score_gradient`. Neither is masked."""
    s, slope = modified(s, site, variation, sizes, SPEC)
    p = softmax.weights(s, lse_log2, sizes.scale_log2, DTYPE, SPEC.unbounded)
    if not SPEC.sloped:
        return p, p
    elif SPEC.unbounded:  # Where such a mod gives -inf, its derivative may be anything.
        return p, tl.where(p == 0, 0.0, p * slope)
    else:
        return p, p * slope


@triton.jit
def scatter(s: tl.tensor, ds: tl.tensor, site: Site, variation: Variation, sizes: Sizes, SPEC: tl.constexpr) -> None:
    """Add to the gradients of the extras. `ds` is that of the modified scores, queries by keys."""
    extras, ds = variation.extras, tl.where(site.q_idx < site.tile.q_len, ds, 0.0)
    rest = (s, sequence.diagonal(site.tile, sizes), site.gap, site.steps, ds)
    tensors, numbers = extras.tensors, variation.numbers.scatter
    SPEC.scatter(site.tile.sequence, site.head, site.q_idx, site.kv_idx, tensors, numbers, *rest, extras.gradients)


@triton.jit
def finish(
    state: softmax.Softmax, head: tl.tensor, variation: Variation, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`softmax.finish`, with the head's sink and dropout's factor."""
    norm, lse = softmax.finish(state, SPEC.unbounded)
    if SPEC.sinks:
        norm, lse = softmax.with_sink(norm, lse, tl.load(variation.extras.sinks + head).to(tl.float32))
    return rescaled(norm, variation, SPEC), lse


@triton.jit
def rescaled(x: tl.tensor, variation: Variation, SPEC: tl.constexpr) -> tl.tensor:
    """Makes up for what dropout takes."""
    return x * variation.numbers.rate.rescale if SPEC.dropout else x
