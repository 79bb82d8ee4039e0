"""What the kernels are told about a problem: a `Spec` that shapes their code, and operands that do not."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from warpwave.attn.problem import Axes, Problem, axes
from warpwave.attn.tuning import Tiles
from warpwave.runtime.launch import contiguous_strides
from warpwave.runtime.target import Target

CELL = 64
"""A block mask knows of each square of this many queries and keys whether any score is `SEEN`, and any `HIDDEN`."""
SEEN, HIDDEN = 1, 2


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def tile_width(dim: int) -> int:
    """The width of a tile that holds `dim` values: a power of two, and no less than a matrix instruction's."""
    return max(16, 1 << (dim - 1).bit_length())


@dataclasses.dataclass(frozen=True)
class Spec:
    """The facts that change generated code. No length is among them."""

    block_q: int
    block_kv: int
    stages: int
    qk_dim: int
    v_dim: int
    qk_width: int  # of a tile
    v_width: int
    left: bool  # whether the window has this bound
    right: bool
    unit: int  # Strides count in this many elements, which tells the compiler how loads are aligned.
    wide: bool  # whether offsets inside a tile need 64 bits
    score: Any = None  # emitted functions: see `mods.emit`
    mask: Any = None
    scatter: Any = None
    sloped: bool = False  # whether the score function has a derivative other than 1
    additive: bool = False  # whether it only adds to the scores
    scaled: bool = False  # whether it scales the scores itself
    unbounded: bool = False  # whether it may then return something like -1e9 to stand for a mask
    dropout: bool = False
    sinks: bool = False
    ptx: bool = False  # whether NVIDIA's inline assembly may be used
    chunk: int = 0  # This and `twice` are as in `Tiles`.
    twice: bool = False
    threads: int = 0  # of a program on AMD; elsewhere 0
    pinned: bool = False  # whether products are held in their place in the code
    rounds: bool = False  # whether the GPU lacks an instruction that rounds to bfloat16
    k_tail: int = 0  # In hopper's forward: the head dim's columns past a multiple of 64, which are copied apart.
    v_tail: int = 0


class Divisor(NamedTuple):
    """n // value is n * factor >> shift for 0 <= n < 2**31, which spares a GPU its slow integer division."""

    value: int
    factor: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return cls(value, cdiv(1 << shift, value), shift)


class Sizes(NamedTuple):
    q_rows: int  # of the tensor; a sequence may have fewer
    kv_rows: int
    q_heads: int
    group: Divisor  # query heads for each kv head
    left: int
    right: int
    bottom_right: int
    shift: int  # of the diagonal, from the position offsets
    scale: float
    scale_log2: float  # from the scores that the softmax is given


class Strides(NamedTuple):
    """In `Spec.unit`s. The last axis is contiguous."""

    batch: int
    row: int
    head: int


class SpanStrides(NamedTuple):
    """Of one tensor of a `KeySpans`."""

    sequence: int
    position: int
    width: int


class Listing(NamedTuple):
    """The shape of the lists of blocks: one for each slot of the table and, if the mask reads it, each head."""

    slots: int
    head: int  # lists from one head to the next
    entries: int


class Order(NamedTuple):
    """The order in which programs take tiles. A lane is one head of one batch row, or of every sequence."""

    total: int  # tiles
    paired: int  # 1 if a program takes two at a time: a long causal tile, and a short one of the next lane
    tiles: Divisor  # in a lane
    section: Divisor  # lanes that advance together, longest tiles first
    heads: Divisor
    share: int  # query heads that a lane covers


class Pass(NamedTuple):
    """One sweep over tiles of queries, or of keys."""

    spec: Spec
    order: Order
    grid: int


def has_table(problem: Problem) -> bool:
    """Whether the tiles depend on values that only the device knows."""
    return any(x is not None for x in problem.indices) or problem.program.mask is not None


def has_extras(problem: Problem) -> bool:
    program, variant = problem.program, problem.variant
    return not (program.score is program.mask is variant.slot("sinks") is None and variant.dropout == 0)


def stride_unit(problem: Problem) -> int:
    return math.gcd(8, problem.q.dim, problem.v.dim)


def contiguous(problem: Problem, shape: Axes) -> tuple[int, ...]:
    """The strides of a new tensor in the caller's layout."""
    return contiguous_strides(problem.laid_out(shape))


def strides_of(problem: Problem, shape: Axes, given: Sequence[int] | None = None) -> Strides | None:
    """The strides of a tensor, contiguous if none are given; None if it must be copied to be read in vectors."""
    given = axes(problem.options.layout, given or contiguous(problem, shape), no_batch=0)
    *outer, last = (stride if size > 1 else 0 for stride, size in zip(given, shape, strict=True))
    unit = stride_unit(problem)
    if (shape.dim > 1 and last != 1) or any(stride % unit for stride in outer):
        return None
    return Strides(*(stride // unit for stride in outer))


def new_strides(problem: Problem, shape: Axes) -> Strides:
    strides = strides_of(problem, shape)
    assert strides is not None
    return strides


def sizes_of(problem: Problem) -> Sizes:
    q, k, options = problem.q, problem.k, problem.options
    group, shift = Divisor.of(q.head // k.head), options.q_offset - options.kv_offset
    window = (options.left or 0, options.right or 0, int(options.bottom_right), shift)
    left_to_scale = 1.0 if problem.program.scales_scores() else problem.scale
    return Sizes(q.row, k.row, q.head, group, *window, problem.scale, left_to_scale * math.log2(math.e))


def span_strides(problem: Problem) -> tuple[SpanStrides, ...]:
    return tuple(
        SpanStrides(0, 0, 0) if x is None else SpanStrides(x.strides[0] * (x.shape[0] > 1), x.strides[1], x.shape[1])
        for x in problem.indices[-3:]
    )


def spec_of(problem: Problem, tiles: Tiles, strides: Sequence[Strides]) -> Spec:
    dims, options, unit = (problem.q.dim, problem.v.dim), problem.options, stride_unit(problem)
    wide = max(x.row for x in strides) * unit * max(tiles.block_q, tiles.block_kv) >= 2**31
    window = (options.left is not None, options.right is not None)
    widths = (tile_width(dims[0]), tile_width(dims[1]))
    return Spec(tiles.block_q, tiles.block_kv, tiles.stages, *dims, *widths, *window, unit, wide)


def table_slots(problem: Problem, shape: Axes, block: int) -> int:
    """An upper bound on the tiles of all sequences, which depends on no length."""
    return shape.row // block + problem.sequences if problem.packed else shape.batch * cdiv(shape.row, block)


def listing_of(problem: Problem, block_q: int, block_kv: int, of_keys: bool) -> Listing:
    assert problem.program.mask is not None
    sides = ((problem.q, block_q), (problem.k, block_kv))
    own, (_, block) = sides[::-1] if of_keys else sides
    slots, by_head = table_slots(problem, *own), "h" in problem.program.graph.reads(problem.program.mask)
    return Listing(slots, slots * by_head, cdiv(problem.longest("q_idx" if of_keys else "kv_idx"), block) + 1)


def group_splits(problem: Problem, target: Target, block_kv: int) -> int:
    """Among how many programs the query heads of a group are shared out for dk and dv, so that they fill the GPU."""
    k = problem.k
    group, programs = problem.q.head // k.head, k.batch * k.head * cdiv(k.row, block_kv)
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= 3 * target.units), group)


def split_heads(problem: Problem, splits: int) -> tuple[Axes, Axes]:
    """The shapes of dk and dv while each kv head has `splits` partial sums."""
    heads = problem.k.head * splits
    return problem.k._replace(head=heads), problem.v._replace(head=heads)


def pass_of(problem: Problem, target: Target, spec: Spec, *, splits: int = 0, persistent: bool = False) -> Pass:
    """A sweep over the queries, or with `splits` over the keys. `persistent` programs take many tiles each."""
    q, k = problem.q, problem.k
    own, other, block, heads = (k, q, spec.block_kv, k.head * splits) if splits else (q, k, spec.block_q, q.head)
    tabled = has_table(problem)
    lanes, tiles = (heads, table_slots(problem, own, block)) if tabled else (q.batch * heads, cdiv(own.row, block))
    total = lanes * tiles
    if total > 2**30:
        raise NotImplementedError(f"this call has {total} tiles; the limit is 2**30")

    def ordered(*, paired: int = 0, section: int = 1, resident: bool = persistent) -> Pass:
        divisors = (Divisor.of(tiles), Divisor.of(section), Divisor.of(heads))
        grid = total >> paired
        return Pass(
            spec, Order(total, paired, *divisors, q.head // heads), min(grid, target.units) if resident else grid
        )

    if not (tabled or spec.left or spec.right):
        return ordered()
    if (
        persistent
        and not tabled
        and lanes % 2 == 0
        and total // 2 >= 0.9 * target.units * cdiv(total // 2, target.units)
    ):
        return ordered(paired=1)
    # Unequal tiles go to whichever program is free, longest first among as many lanes as half the L2 holds.
    # With no table there is no counter to claim them from, so each gets a program, and the hardware deals them out.
    lane_bytes = 2 * other.row * (q.dim + problem.v.dim) * other.head / heads
    most = min(max(int(target.l2_bytes / 2 / lane_bytes), 1), lanes, 256)
    return ordered(section=next(n for n in range(most, 0, -1) if lanes % n == 0), resident=persistent and tabled)
