"""Validating a call of `cached_attention`. Works on shapes and dtypes alone."""

import dataclasses
from typing import Any, NamedTuple

from warpwave.attn.problem import DTYPES, INDEX_DTYPES, Indices, Options, Problem, validate
from warpwave.attn.variant import Array
from warpwave.layers.layout import Axes

MAX_SPLITS = 1024


class Float8(NamedTuple):
    mantissa: int  # bits
    bias: int
    largest: float
    unsigned_zero: bool  # whether the bits of -0 are the one NaN


FLOAT8 = {
    "float8_e4m3fn": Float8(3, 7, 448.0, False),
    "float8_e5m2": Float8(2, 15, 57344.0, False),
    "float8_e4m3fnuz": Float8(3, 8, 240.0, True),
    "float8_e5m2fnuz": Float8(2, 16, 57344.0, True),
}


class Tensors(NamedTuple):
    """Those of a call, or their `Array`s; None where absent."""

    q: Any
    k_cache: Any
    v_cache: Any
    lengths: Any
    k: Any = None
    v: Any = None
    starts: Any = None
    page_table: Any = None
    k_scale: Any = None
    v_scale: Any = None
    cos: Any = None
    sin: Any = None
    first: Any = None  # These three are a `KeySpans`.
    end: Any = None
    valid: Any = None


class Setting(NamedTuple):
    """The arguments that are neither tensors nor `Options`."""

    k_factor: float = 1.0  # a scale that was given as a number
    v_factor: float = 1.0
    interleaved: bool = False
    splits: int | None = None


@dataclasses.dataclass(frozen=True)
class CacheProblem:
    """A valid call. `attention` sees each request's slots as a batch row, and the cache in the dtype of q."""

    attention: Problem
    arrays: Tensors
    setting: Setting

    @property
    def pool(self) -> Axes:
        """The shape of the keys' cache. A contiguous one is a page for each request."""
        return Axes(*self.arrays.k_cache.shape)

    @property
    def added(self) -> int:
        return 0 if self.arrays.k is None else self.arrays.k.shape[1]

    @property
    def capacity(self) -> int:
        return self.attention.k.row

    @property
    def spans_by_position(self) -> bool:
        """Whether a `KeySpans` has a row for each position. `attention` has one for each query in any case."""
        return self.arrays.first is not None and self.arrays.first.shape[1] != self.attention.q.row

    @property
    def float8(self) -> Float8 | None:
        return FLOAT8.get(self.arrays.k_cache.dtype)


def validate_cached(x: Tensors, setting: Setting, options: Options, extras: tuple[Array, ...]) -> CacheProblem:
    """Raise ValueError, naming the argument, unless these make a call."""
    for name, given in zip(Tensors._fields[:10], x, strict=False):
        if given is not None and given.device != x.q.device:
            raise ValueError(f"q is on device {x.q.device} but {name} is on {given.device}")
    _validate_caches(x)
    batch, heads = x.q.shape[0], x.k_cache.shape[2]
    for name, rank in (("lengths", 1), ("starts", 1), ("page_table", 2)):
        given, wanted = getattr(x, name), f"({batch},)" if rank == 1 else f"({batch}, pages)"
        if given is not None and given.dtype not in INDEX_DTYPES:
            raise ValueError(f"{name} has dtype {given.dtype}; it must be int32 or int64")
        if given is not None and (len(given.shape) != rank or given.shape[0] != batch):
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}; it must be {wanted}, since q has {batch} requests"
            )
    _validate_new_tokens(x)
    for name, given, factor in (("k_scale", x.k_scale, setting.k_factor), ("v_scale", x.v_scale, setting.v_factor)):
        if (given is not None or factor != 1) and x.k_cache.dtype not in FLOAT8:
            raise ValueError(f"{name} is for float8 caches, and these have dtype {x.k_cache.dtype}")
        if given is not None and (given.dtype not in (*DTYPES, "float64") or given.shape not in ((), (1,), (heads,))):
            raise ValueError(
                f"{name} has dtype {given.dtype} and shape {tuple(given.shape)}; it must be floats, () or ({heads},)"
            )
    capacity = x.k_cache.shape[1] * (1 if x.page_table is None else x.page_table.shape[1])
    k, v = (y._replace(shape=(batch, capacity, *y.shape[2:]), dtype=x.q.dtype) for y in (x.k_cache, x.v_cache))
    first, end = _spans_by_query(x)
    indices = Indices(kv_lengths=x.lengths, kv_starts=x.starts, first=first, end=end, valid=x.valid)
    return CacheProblem(validate(x.q, k, v, indices, options, extras), x, setting)


def _spans_by_query(x: Tensors) -> tuple[Any, Any]:
    """Spans with a row for each position, once the queries' rows are picked. Others stay, to be validated."""
    batch, queries = x.q.shape[:2]
    if x.first is None or len(x.first.shape) != 2 or x.first.shape[1] in (0, queries):
        return x.first, x.end
    if x.first.shape != x.end.shape or x.first.shape[0] not in (1, batch):
        raise ValueError(
            f"mask.first has shape {tuple(x.first.shape)} and mask.end {tuple(x.end.shape)}; "
            f"both must be ({batch}, queries or positions)"
        )
    first, end = (y._replace(shape=(batch, queries), strides=(queries, 1)) for y in (x.first, x.end))
    return first, end


def _validate_caches(x: Tensors) -> None:
    if len(x.q.shape) != 4:
        raise ValueError(f"q has shape {tuple(x.q.shape)}; it must be [batch, queries, heads, dim]")
    axes = "batch, capacity" if x.page_table is None else "pages, page size"
    for name, cache in (("k_cache", x.k_cache), ("v_cache", x.v_cache)):
        if len(cache.shape) != 4:
            raise ValueError(f"{name} has shape {tuple(cache.shape)}; it must be [{axes}, heads, dim]")
        if cache.dtype != x.q.dtype and cache.dtype not in FLOAT8:
            raise ValueError(f"q has dtype {x.q.dtype} but {name} has {cache.dtype}; it must be the same, or a float8")
    shapes = f"k_cache has shape {tuple(x.k_cache.shape)}"
    if x.k_cache.dtype != x.v_cache.dtype:
        raise ValueError(f"k_cache has dtype {x.k_cache.dtype} but v_cache has {x.v_cache.dtype}")
    if x.k_cache.shape[:3] != x.v_cache.shape[:3]:
        raise ValueError(f"{shapes} but v_cache {tuple(x.v_cache.shape)}; only their last axes may differ")
    if x.page_table is None and x.k_cache.shape[0] != x.q.shape[0]:
        raise ValueError(f"{shapes}, but q has {x.q.shape[0]} requests; a cache of pages needs page_table")
    heads, dim = x.k_cache.shape[2:]
    if dim != x.q.shape[3] or (x.q.shape[2] % heads if heads else x.q.shape[2]):
        raise ValueError(f"{shapes} and q {tuple(x.q.shape)}; q must have the same dim, and a multiple of the heads")


def _validate_new_tokens(x: Tensors) -> None:
    if (x.k is None) != (x.v is None):
        raise ValueError("k and v, the new tokens, go together; only one was given")
    for name, new, cache in (("k", x.k, x.k_cache), ("v", x.v, x.v_cache)) if x.k is not None else ():
        wanted = (x.q.shape[0], x.k.shape[1] if len(x.k.shape) == 4 else "tokens", *cache.shape[2:])
        if tuple(new.shape) != wanted:
            raise ValueError(f"{name} has shape {tuple(new.shape)}; it must be ({', '.join(map(str, wanted))})")
        if new.dtype != x.q.dtype:
            raise ValueError(f"q has dtype {x.q.dtype} but {name} has {new.dtype}; convert them, or use torch.autocast")
        if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.strides, strict=True)):
            raise ValueError(f"{name}_cache is expanded (a stride is 0), so it cannot be appended to; clone it")
