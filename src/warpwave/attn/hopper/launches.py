"""The launches of the hopper backend. Each kernel's signature lists its buffers."""

import dataclasses
import math
from typing import Any

from warpwave.attn import operands
from warpwave.attn.hopper import pieces, tuning
from warpwave.attn.hopper.backward import DQ_COLUMNS, hopper_backward
from warpwave.attn.hopper.bookends import hopper_begin_backward, hopper_finish_backward
from warpwave.attn.hopper.copies import SLAB, Planes, describe
from warpwave.attn.hopper.forward import hopper_forward
from warpwave.attn.operands import Divisor, Spec, Strides
from warpwave.attn.plan import Plan
from warpwave.attn.problem import Problem
from warpwave.attn.tiles.variation import varied
from warpwave.attn.tuning import Tiles
from warpwave.runtime.launch import Box, Launch
from warpwave.runtime.pipeline import GROUP_ROWS

_ROWS = GROUP_ROWS.value
_BEGIN_TILES = Tiles(32, 32, 4, 1)
_FINISH_BLOCK = 2048


def forward(problem: Problem, plan: Plan, inputs: tuple[Strides, ...]) -> Launch:
    """`inputs` holds the strides of q, k and v. After the output, the buffers go on with `tails`."""
    slab, spec = SLAB.value, _spec(problem, plan.tiles["forward"])
    spec = dataclasses.replace(spec, k_tail=problem.k.dim % slab, v_tail=problem.v.dim % slab)
    if spec.v_dim % 128 == 96:  # One product of 128 columns is quicker here than one of 64 and one of 32.
        spec = dataclasses.replace(spec, v_dim=spec.v_width)
    qk, v = pieces.columns(spec.qk_width), pieces.columns(spec.v_width)
    out = 64 if spec.qk_width == 192 else v  # What shared memory has room for.
    tensors = (
        describe(problem.q, inputs[0], _ROWS, qk),
        describe(problem.k, inputs[1], spec.block_kv, slab if spec.k_tail else qk),
        describe(problem.v, inputs[2], spec.block_kv, slab if spec.v_tail else v),
        describe(problem.out, operands.new_strides(problem, problem.out), _ROWS, out),
    )
    launch = _launch(hopper_forward, problem, plan, spec, tensors, warpgroups=3)
    narrow = (launch.boxes[1]._replace(columns=spec.k_tail), launch.boxes[2]._replace(columns=spec.v_tail))
    return dataclasses.replace(launch, boxes=launch.boxes + narrow) if spec.k_tail or spec.v_tail else launch


def tails(spec: Spec, k: Any, v: Any) -> tuple[Any, ...]:
    """The forward takes k and v once more where it copies their last columns apart."""
    return (k, v) if spec.k_tail or spec.v_tail else (None, None)


def begin_backward(problem: Problem, plan: Plan, dout: Strides) -> Launch:
    q = problem.q
    strides = (operands.new_strides(problem, problem.out), dout, operands.new_strides(problem, q))
    spec = dataclasses.replace(operands.spec_of(problem, _BEGIN_TILES, strides), left=False, right=False)
    spec = dataclasses.replace(spec, score=None if problem.program.score is None else True)  # only whether there is one
    tiles = operands.cdiv(q.row, spec.block_q)
    values = (strides, q.row, Divisor.of(q.head), Divisor.of(tiles))
    return Launch(hopper_begin_backward, q.batch * q.head * tiles, values, spec, {"num_warps": _BEGIN_TILES.warps})


def dkdv(problem: Problem, plan: Plan, inputs: tuple[Strides, ...], splits: int) -> Launch:
    """The backward with None for `dq_sum`."""
    return backward(problem, plan, inputs, splits, with_dq=False)


def backward(problem: Problem, plan: Plan, inputs: tuple[Strides, ...], splits: int, with_dq: bool = True) -> Launch:
    """`inputs` holds the strides of q, k, v and dout."""
    spec = _spec(problem, plan.tiles["backward"])
    dk, dv = operands.split_heads(problem, splits)
    qk, v = pieces.columns(spec.qk_width), pieces.columns(spec.v_width)
    tensors = (
        describe(problem.q, inputs[0], spec.block_q, qk),
        describe(problem.k, inputs[1], spec.block_kv, qk),
        describe(problem.v, inputs[2], spec.block_kv, v),
        describe(problem.out, inputs[3], spec.block_q, v),
        describe(dk, operands.new_strides(problem, dk), _ROWS, qk),
        describe(dv, operands.new_strides(problem, dv), _ROWS, v),
        describe(problem.q, operands.new_strides(problem, problem.q), _ROWS, DQ_COLUMNS.value, bits=32),
    )
    return _launch(hopper_backward, problem, plan, spec, tensors[: 6 + with_dq], warpgroups=3 + with_dq, splits=splits)


def finish_backward(problem: Problem, plan: Plan) -> Launch:
    size = math.prod(problem.q)
    grid = operands.cdiv(size, _FINISH_BLOCK)
    return Launch(hopper_finish_backward, grid, (size // 8, problem.scale), _FINISH_BLOCK, {"num_warps": 4})


def _spec(problem: Problem, tiles: Tiles) -> Spec:
    """A head dim is padded with zeros, so the products know it only to the next multiple of 16."""
    spec = operands.spec_of(problem, tiles, (Strides(0, 0, 0),))
    qk, v = (16 * operands.cdiv(dim, 16) for dim in (spec.qk_dim, spec.v_dim))
    return dataclasses.replace(spec, qk_dim=qk, qk_width=tuning.width(qk), v_dim=v, v_width=tuning.width(v))


def _launch(
    kernel: Any,
    problem: Problem,
    plan: Plan,
    spec: Spec,
    tensors: tuple[tuple[Box, Planes], ...],
    warpgroups: int,
    splits: int = 0,
) -> Launch:
    spec, numbers = varied(problem, plan.target, spec, of_keys=splits > 0)
    sweep = operands.pass_of(problem, plan.target, spec, splits=splits, persistent=True)
    boxes, planes = zip(*tensors, strict=True)
    values = (planes, operands.span_strides(problem), numbers, operands.sizes_of(problem), sweep.order)
    options = {"num_warps": 4, "maxnreg": 512 // warpgroups // 8 * 8}
    return Launch(kernel, sweep.grid, values, spec, options, boxes)
