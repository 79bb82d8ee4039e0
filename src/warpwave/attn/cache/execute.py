"""From tensors to results: validating and planning once for each signature, then appending and attending."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import execute
from warpwave.attn.cache import reference
from warpwave.attn.cache.checks import check_values
from warpwave.attn.cache.problem import CacheProblem, Setting, Tensors, validate_cached
from warpwave.attn.plan import Decode, Plan
from warpwave.attn.problem import Indices, Options
from warpwave.layers.rotary.checks import check_tables
from warpwave.layers.rows import may_read_values
from warpwave.runtime import backends, queues

Runner = Callable[[Tensors, Sequence[Tensor], bool], tuple[Tensor, Tensor]]
FEW_QUERIES = 32
_SMALL_GATHER = 1 << 27  # elements


def run(
    x: Tensors, setting: Setting, options: Options, extras: Sequence[Tensor], with_lse: bool
) -> tuple[Tensor, Tensor]:
    """The second result means nothing unless `with_lse`."""
    signatures = tuple([y if y is None else (y.shape, y.stride(), y.dtype, y.device) for y in (*x, *extras)])
    aligned = (x.k_cache.data_ptr() % 16 == 0, x.v_cache.data_ptr() % 16 == 0)  # Kernels are compiled for these.
    problem, runner = _prepare(signatures, setting, options, backends.setting(), aligned)
    if may_read_values(x.q.device):
        check_values(problem, x)
    if x.first is not None and problem.spans_by_position:
        x = _with_spans_by_query(problem, x)
    return runner(x, [y.resolve_neg() for y in extras], with_lse)


def _with_spans_by_query(problem: CacheProblem, x: Tensors) -> Tensors:
    positions = reference.extents(problem, x)[1][:, None] + torch.arange(-x.q.shape[1], 0, device=x.q.device)
    rows = positions.clamp_(0, x.first.shape[1] - 1)
    first, end = (y.expand(len(rows), -1).gather(1, rows) for y in (x.first, x.end))
    return x._replace(first=first, end=end)


def describe(x: Tensors, setting: Setting, options: Options, extras: Sequence[Tensor]) -> CacheProblem:
    """Validate without planning. Serves fake tensors with symbolic shapes too."""
    arrays = Tensors(*(y if y is None else execute.array(y) for y in x))
    return validate_cached(arrays, setting, options, tuple(map(execute.array, extras)))


@queues.cached
def _prepare(
    signatures: tuple[Any, ...], setting: Setting, options: Options, limit: object, aligned: object
) -> tuple[CacheProblem, Runner]:
    arrays: list[Any] = [y if y is None else execute.array_of(y) for y in signatures]
    count = len(Tensors._fields)
    problem = validate_cached(Tensors(*arrays[:count]), setting, options, tuple(arrays[count:]))
    given = Tensors(*signatures[:count])
    device = given.q[3]
    if given.cos is not None:
        tables: list[Any] = [_Table(*given.cos), _Table(*given.sin)]
        check_tables(tables[0], tables[1], problem.attention.q.dim, device)
    plan = plan_for(problem, device)
    execute.warn_if_fallen_back(plan, options)
    if plan.backend == "reference" or problem.attention.empty or problem.pool.batch == 0:
        return problem, functools.partial(_in_torch, problem)
    from warpwave.attn.cache.fused import Cached  # Needs Triton.

    return problem, Cached(problem, plan, device).run


class _Table:
    """As much of a tensor as `check_tables` looks at."""

    def __init__(self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.ndim, self.dtype, self.device = shape, len(shape), dtype, device


def plan_for(problem: CacheProblem, device: torch.device) -> Plan:
    """The decode kernel, or for a long chunk the forward of training. Under `deterministic` the batch has no say."""
    q, k, options = problem.attention.q, problem.attention.k, problem.attention.options
    decode = q.row <= FEW_QUERIES or problem.setting.splits is not None
    if not options.deterministic:
        units, slots = queues.queue_of(device).target.units, k.batch * k.row
        idle = 2 * q.batch * q.head * -(-q.row // 128) < units and k.row >= 8 * q.row
        wasteful = slots > 2 * problem.pool.batch * problem.pool.row and slots * k.head * k.dim > _SMALL_GATHER
        decode = decode or idle or wasteful
    return execute.plan_for(
        problem.attention, device, Decode(decode, problem.float8 is not None, problem.arrays.page_table is not None)
    )


def indices_of(problem: CacheProblem, x: Tensors) -> Indices:
    """The requests as `Sequences` of keys."""
    starts, counts = reference.extents(problem, x)
    return Indices(kv_lengths=counts, kv_starts=starts, first=x.first, end=x.end, valid=x.valid)


@torch.no_grad()
def _in_torch(problem: CacheProblem, x: Tensors, extras: Sequence[Tensor], with_lse: bool) -> tuple[Tensor, Tensor]:
    q = reference.append(problem, x)
    k, v = (x.k_cache, x.v_cache) if problem.attention.empty else reference.gather(problem, x)
    return reference.attend(problem.attention, q, k, v, indices_of(problem, x), extras)
