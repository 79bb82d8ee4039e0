"""The launches of the portable backend. Each kernel's signature lists its buffers."""

import dataclasses
from typing import Any

from warpwave.attn import operands
from warpwave.attn.operands import Spec, Strides
from warpwave.attn.plan import Plan
from warpwave.attn.portable.backward import portable_dkdv, portable_dq
from warpwave.attn.portable.forward import portable_forward
from warpwave.attn.problem import Axes, Problem
from warpwave.attn.tiles.variation import varied
from warpwave.attn.tuning import Tiles
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target


def forward(problem: Problem, plan: Plan, inputs: tuple[Strides, ...]) -> Launch:
    """`inputs` holds the strides of q, k and v."""
    return _launch(portable_forward, "forward", problem, plan, inputs, (problem.out,))


def tails(spec: Spec, k: Any, v: Any) -> tuple[Any, ...]:
    """The forward's buffers between the output and the LSE. Only hopper has any."""
    return ()


def dq(problem: Problem, plan: Plan, inputs: tuple[Strides, ...]) -> Launch:
    """`inputs` holds the strides of q, k, v and dout."""
    return _launch(portable_dq, "dq", problem, plan, inputs, (problem.out, problem.q))


def dkdv(problem: Problem, plan: Plan, inputs: tuple[Strides, ...], splits: int) -> Launch:
    return _launch(portable_dkdv, "dkdv", problem, plan, inputs, operands.split_heads(problem, splits), splits)


def _launch(
    kernel: Any,
    name: str,
    problem: Problem,
    plan: Plan,
    inputs: tuple[Strides, ...],
    new: tuple[Axes, ...],
    splits: int = 0,
) -> Launch:
    tiles = plan.tiles[name]
    strides = (*inputs, *(operands.new_strides(problem, shape) for shape in new))
    spec = fitted(operands.spec_of(problem, tiles, strides), tiles, plan.target)
    spec, numbers = varied(problem, plan.target, spec, of_keys=splits > 0, scatter=name == "dq")
    sweep = operands.pass_of(problem, plan.target, spec, splits=splits)
    values = (strides, operands.span_strides(problem), numbers, operands.sizes_of(problem), sweep.order)
    return Launch(kernel, sweep.grid, values, sweep.spec, compiler_options(tiles, plan.target))


def compiler_options(tiles: Tiles, target: Target) -> dict[str, int]:
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if tiles.registers:
        options["maxnreg"] = tiles.registers
    if tiles.waves_per_eu:
        options["waves_per_eu"] = tiles.waves_per_eu
    if target.arch.startswith("gfx9") and 16 in (tiles.block_q, tiles.block_kv, tiles.mfma):
        options["matrix_instr_nonkdim"] = 16
    return options


def fitted(spec: Spec, tiles: Tiles, target: Target) -> Spec:
    """`spec` with the form of the products that the tiles ask for and the target needs."""
    chunk = tiles.chunk if tiles.chunk <= max(spec.qk_width, spec.v_width) else 0  # Narrower heads fit as they are.
    spec = dataclasses.replace(spec, chunk=chunk, twice=tiles.twice or chunk > 0)
    if target.vendor != "amd" or target.interpreted:
        return spec
    return dataclasses.replace(
        spec,
        threads=tiles.warps * target.wave_size,
        pinned=not target.arch.startswith("gfx9") and tiles.stages == 1,  # The pipeliner cannot move a side effect.
        rounds=not target.arch.startswith("gfx95"),
    )
