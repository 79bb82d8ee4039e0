"""Validating a call and putting it in one form. Works on shapes and dtypes alone."""

import dataclasses
import math
from typing import Any, NamedTuple

from warpwave.attn.mods.limits import limits_of, validate_limits
from warpwave.attn.mods.program import Program, compose
from warpwave.attn.variant import PLAIN, Array, Extent, Variant, validate_extras
from warpwave.layers.layout import Axes, axes

LAYOUTS = ("bshd", "bhsd", "sbhd", "thd")
DTYPES = ("float16", "bfloat16", "float32")
MAX_DIM = 512
MAX_ROWS = 2**28
"""Keeps every sum of a position, a diagonal and a window inside 32 bits."""

_AXIS_NAMES = {"b": "batch", "s": "length", "h": "heads", "d": "dim", "t": "tokens"}
INDEX_DTYPES = ("int32", "int64")
_NO_PROGRAM = compose(PLAIN, ())
_FLAG_DTYPES = ("bool", "uint8", "int8", "int16", *INDEX_DTYPES)


class Options(NamedTuple):
    """The arguments that are not tensors. Causal is a window whose right bound is 0."""

    layout: str = "bshd"
    left: int | None = None
    right: int | None = None
    bottom_right: bool = True
    scale: float | None = None  # positive
    deterministic: bool = False
    backend: str | None = None
    q_offset: int = 0  # Positions of the first query and key, when each is a piece of a longer sequence.
    kv_offset: int = 0
    inference: bool = False  # whether no gradient of q, k or v will be asked for
    variant: Variant = PLAIN


class Indices(NamedTuple):
    """The tensors, or `Array`s, of `seqs`, `kv_seqs` and `KeySpans`; None where absent."""

    q_cu_seqlens: Any = None
    q_lengths: Any = None
    q_starts: Any = None
    kv_cu_seqlens: Any = None
    kv_lengths: Any = None
    kv_starts: Any = None
    first: Any = None
    end: Any = None
    valid: Any = None


NO_INDICES = Indices()
_INDEX_NAMES = Indices(
    *(f"{owner}.{name}" for owner in ("seqs", "kv_seqs") for name in ("cu_seqlens", "lengths", "starts")),
    *(f"mask.{name}" for name in ("first", "end", "valid")),
)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A valid call."""

    q: Axes
    k: Axes
    v: Axes
    dtype: str
    sequences: int
    indices: Indices
    options: Options
    extras: tuple[Array, ...]
    program: Program

    @property
    def variant(self) -> Variant:
        return self.options.variant

    @property
    def extent(self) -> Extent:
        ragged = (any(x is not None for x in self.indices[i : i + 2]) for i in (0, 3))
        lengths = (None if unknown else x.row for x, unknown in zip((self.q, self.k), ragged, strict=True))
        return Extent(self.sequences, self.q.head, *lengths)

    @property
    def largest_extent(self) -> Extent:
        return Extent(self.sequences, self.q.head, self.q.row, self.k.row)

    @property
    def packed(self) -> bool:
        return self.options.layout == "thd"

    @property
    def out(self) -> Axes:
        return self.q._replace(dim=self.v.dim)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.q.dim) if self.options.scale is None else self.options.scale

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.q.head, self.q.row) if self.packed else (self.q.batch, self.q.head, self.q.row)

    @property
    def empty(self) -> bool:
        """Whether there is no score to compute."""
        return 0 in (*self.q, *self.k, self.sequences)

    @property
    def decoded_rows(self) -> int:
        """Of a sequence in the decode kernel: a kv head's group at each query. A packed one should have one query."""
        return self.q.head // max(self.k.head, 1) * (1 if self.packed else self.q.row)

    def longest(self, argument: str) -> int:
        """What no sequence of a valid call exceeds, for "q_idx" or "kv_idx"."""
        side, limits = int(argument == "kv_idx"), limits_of(self.program, self.variant, self.extras)
        promised = [length for length in self.variant.max_lengths[side : side + 1] if length]
        return min(
            (self.q.row, self.k.row)[side], *promised, *(x.size for x in limits if x.argument == argument), MAX_ROWS
        )

    def summed_gradients(self) -> list[int]:
        """The slots whose gradient has elements that several scores add to."""
        graph, summed = self.program.graph, []
        for slot in sorted({graph[load].value for load in self.program.partials}):
            load, *others = (graph[load] for load in self.program.partials if graph[load].value == slot)
            apart = {graph[i].op for i, size in zip(load.args, self.extras[slot].shape, strict=True) if size != 1}
            if others or any(size != 1 and name not in apart for name, size in self.largest_extent._asdict().items()):
                summed.append(slot)
        return summed

    def laid_out(self, shape: Axes) -> tuple[int, ...]:
        """`shape` in the caller's order of axes."""
        return shape[1:] if self.packed else tuple(shape["bshd".index(axis)] for axis in self.options.layout)


def validate(
    q: Array, k: Array, v: Array, indices: Indices, options: Options, extras: tuple[Array, ...] = ()
) -> Problem:
    """Raise ValueError, naming the argument, unless these make a call."""
    layout = options.layout
    for name, x in (("q", q), ("k", k), ("v", v)):
        if len(x.shape) != len(layout):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but layout {layout!r} means {_spelt(layout)}")
        if x.dtype not in DTYPES:
            raise ValueError(f"{name} has dtype {x.dtype}; it must be one of {', '.join(DTYPES)}")
        if x.dtype != q.dtype:
            raise ValueError(f"q has dtype {q.dtype} but {name} has {x.dtype}; convert them, or use torch.autocast")
    for name, x in (("k", k), ("v", v), *zip(_INDEX_NAMES, indices, strict=True)):
        if x is not None and x.device != q.device:
            raise ValueError(f"q is on device {q.device} but {name} is on {x.device}")
    q_axes, k_axes, v_axes = (axes(layout, x.shape) for x in (q, k, v))
    if mismatch := _mismatch(q_axes, k_axes, v_axes):
        shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        raise ValueError(f"{mismatch}; layout {layout!r} reads {shapes} as {_spelt(layout)}")
    for name, shape in (("q", q_axes), ("v", v_axes)):
        if shape.dim > MAX_DIM:
            raise NotImplementedError(f"{name} has head dim {shape.dim}; the limit is {MAX_DIM}")
    sequences = _count_sequences(indices, q_axes.batch, layout)
    problem = Problem(q_axes, k_axes, v_axes, q.dtype, sequences, indices, options, extras, _NO_PROGRAM)
    _validate_spans(problem)
    if options.variant != PLAIN:
        validate_extras(options.variant, extras, problem.extent, q.device)
        problem = dataclasses.replace(problem, program=compose(options.variant, extras))
        if not problem.empty:
            validate_limits(problem.program, options.variant, extras, problem.extent)
    return problem


def _spelt(layout: str) -> str:
    return f"[{', '.join(_AXIS_NAMES[axis] for axis in layout)}]"


def _mismatch(q: Axes, k: Axes, v: Axes) -> str | None:
    if q.batch != k.batch or q.batch != v.batch:
        return "q, k and v must have the same batch size"
    if k.row != v.row:
        return "k and v must have the same length"
    if k.head != v.head:
        return "k and v must have the same number of heads"
    if q.dim != k.dim:
        return "q and k must have the same head dim"
    if q.dim == 0 or v.dim == 0:
        return "a head dim cannot be 0"
    if q.head % k.head if k.head != 0 else q.head != 0:
        return f"q has {q.head} heads, which must be a multiple of the {k.head} heads of k"
    return None


def _count_sequences(indices: Indices, batch: int, layout: str) -> int:
    for name, x in zip(_INDEX_NAMES[:6], indices[:6], strict=True):
        if x is not None and (len(x.shape) != 1 or x.dtype not in INDEX_DTYPES):
            raise ValueError(f"{name} must be a 1-D int32 or int64 tensor, not {x.dtype} of shape {tuple(x.shape)}")
    count = None if layout == "thd" else batch
    for owner, (cu_seqlens, lengths, starts) in (("seqs", indices[:3]), ("kv_seqs", indices[3:6])):
        if cu_seqlens is None and lengths is None:
            if layout == "thd":
                raise ValueError("layout 'thd' needs seqs=ww.Sequences(...) to tell where each sequence lies")
            continue
        own = lengths.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        if own < 0:
            raise ValueError(f"{owner}.cu_seqlens is empty; it has one entry more than there are sequences")
        if count is not None and own != count:
            other = "seqs has" if layout == "thd" else f"in layout {layout!r} each takes a batch row, and q has"
            raise ValueError(f"{owner} describes {own} sequences, but {other} {count}")
        if starts is not None and starts.shape[0] != own and not (layout == "thd" and starts.shape[0] == own + 1):
            raise ValueError(f"{owner}.starts has {starts.shape[0]} entries for {own} sequences")
        count = own
    assert count is not None
    return count


def _validate_spans(problem: Problem) -> None:
    indices = problem.indices
    queries, keys = (problem.q.row, indices[:2], "queries"), (problem.k.row, indices[3:5], "keys")
    for name, x, dtypes, (rows, lengths, what) in (
        ("mask.first", indices.first, INDEX_DTYPES, queries),
        ("mask.end", indices.end, INDEX_DTYPES, queries),
        ("mask.valid", indices.valid, _FLAG_DTYPES, keys),
    ):
        if x is None:
            continue
        if x.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {x.dtype}; it must be one of {', '.join(dtypes)}")
        # With Sequences a mask need only be as wide as the longest of them, which `checks` looks at.
        any_width = any(given is not None for given in lengths)
        if len(x.shape) != 2 or x.shape[0] not in (1, problem.sequences) or not (any_width or x.shape[1] == rows):
            wanted = f"({problem.sequences}, {'longest' if any_width else rows})"
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {wanted}, sequences by {what}")
    if indices.first is not None and indices.first.shape[1] != indices.end.shape[1]:
        raise ValueError(f"mask.first has shape {tuple(indices.first.shape)} but mask.end {tuple(indices.end.shape)}")
