"""The order of launches in the forward and the backward, as in `attn/fused.py`. JAX's arrays are always contiguous."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from warpwave.attn import operands
from warpwave.attn.plan import Plan
from warpwave.attn.portable import launches as portable
from warpwave.attn.problem import Axes
from warpwave.attn.tiles.lists import lists_launch
from warpwave.attn.tiles.sequence import TABLE_WIDTH
from warpwave.attn.tiles.table import table_launch
from warpwave.attn.tiles.variation import Extras
from warpwave.attn.tuning import Tiles
from warpwave.compat.jax._call import Posed
from warpwave.compat.jax._launcher import Buffer, run


def forward(posed: Posed, plan: Plan) -> Sequence[Array]:
    problem = posed.problem
    out, lse = _buffer(posed, problem.out), Buffer(problem.lse_shape, "float32")
    schedule = _schedule(posed, plan, plan.tiles["forward"], (problem.out,), (out, None, lse))
    launch = _launches(plan).forward(problem, plan, _strides(posed)[:3])
    run(launch, plan.target, *posed.qkv, out, *_launches(plan).tails(launch.spec, *posed.qkv[1:]), lse, *schedule)
    return out.value, lse.value


def backward(posed: Posed, plan: Plan, out: Array, lse: Array, dout: Array) -> Sequence[Array]:
    problem, target, launches, strides = posed.problem, plan.target, _launches(plan), _strides(posed)
    tiles = plan.tiles["dkdv" if plan.backend == "portable" else "backward"]
    splits = operands.group_splits(problem, target, tiles.block_kv)
    partial = operands.split_heads(problem, splits)
    dq, dk, dv = (_buffer(posed, shape) for shape in (problem.q, *partial))
    inputs, statistics, sums = (*posed.qkv, dout), Buffer((*problem.lse_shape, 2), "float32"), _sums(posed)
    of_keys = _schedule(posed, plan, tiles, partial, (dk, dv, None), of_keys=True)

    if "dq" in plan.tiles:
        of_queries = _schedule(posed, plan, plan.tiles["dq"], (problem.q,), (dq, None, None), sums)
        run(portable.dq(problem, plan, strides), target, *inputs, out, dq, lse, None, statistics, *of_queries)
        dkdv, no_dq_sum = launches.dkdv(problem, plan, strides, splits), (None,) * (plan.backend == "hopper")
        for results in ((None, dv), (dk, None)) if plan.backend == "portable" and tiles.apart else ((dk, dv),):
            run(dkdv, target, *inputs, *results, *no_dq_sum, statistics.value, *of_keys)
    else:
        dq_sum = _buffer(posed, problem.q, "float32")
        run(launches.begin_backward(problem, plan, strides[3]), target, out, dout, dq_sum, lse, None, statistics)
        run(
            launches.backward(problem, plan, strides, splits),
            target,
            *inputs,
            dk,
            dv,
            dq_sum,
            statistics.value,
            *of_keys,
        )
        run(launches.finish_backward(problem, plan), target, dq_sum.value, dq)

    apart = (x.value.reshape(*x.shape[:-2], -1, splits, x.shape[-1]) for x in (dk, dv))
    joined = (x.sum(-2) if splits > 1 else x.squeeze(-2) for x in apart)
    return dq.value, *joined, *(x.value.astype(own.dtype) for x, own in zip(sums, posed.extras, strict=True) if x)


def _launches(plan: Plan) -> Any:
    return importlib.import_module(f"warpwave.attn.{plan.backend}.launches")


def _strides(posed: Posed) -> tuple[operands.Strides, ...]:
    problem = posed.problem
    return tuple(operands.new_strides(problem, shape) for shape in (problem.q, problem.k, problem.v, problem.out))


def _buffer(posed: Posed, shape: Axes, dtype: str | None = None) -> Buffer:
    return Buffer(posed.problem.laid_out(shape), dtype or posed.problem.dtype)


def _sums(posed: Posed) -> tuple[Buffer | None, ...]:
    """For each extra, where its gradient goes."""
    problem, sums = posed.problem, list[Buffer | None]()
    for slot, x in enumerate(posed.extras):
        dtype = "float32" if slot in problem.summed_gradients() else x.dtype.name
        sums.append(Buffer(x.shape, dtype, jnp.zeros(x.shape, dtype)) if slot in problem.variant.gradients else None)
    return tuple(sums)


def _schedule(
    posed: Posed,
    plan: Plan,
    tiles: Tiles,
    results: tuple[Axes, ...],
    to_clear: tuple[Buffer | None, ...],
    sums: tuple[Buffer | None, ...] | None = None,
    of_keys: bool = False,
) -> tuple[Any, ...]:
    """A kernel's last buffers, as `attn/scheduling.py` gives them. The table stays a `Buffer`: it holds a counter."""
    problem, table, lists = posed.problem, None, None
    if operands.has_table(problem):
        launch = table_launch(problem, tiles.block_kv if of_keys else tiles.block_q, results, of_keys=of_keys)
        table = Buffer((launch.grid, TABLE_WIDTH.value), "int32")
        run(launch, plan.target, table, *posed.indices, *to_clear)
    if table is not None and problem.program.mask is not None:
        launch = lists_launch(problem, tiles, of_keys=of_keys)
        entries = operands.listing_of(problem, tiles.block_q, tiles.block_kv, of_keys).entries
        run(launch, plan.target, made := Buffer((launch.grid, entries + 2), "int32"), table.value, None, posed.extras)
        lists = made.value
    extras = Extras(None, None, lists, posed.extras, sums if problem.program.partials else None)
    return table, None, None, None, extras if operands.has_extras(problem) else None
