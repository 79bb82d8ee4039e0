"""From a program to `triton.jit` functions, which the kernels of both backends inline."""

import functools
import hashlib
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpwave.attn.mods import arithmetic
from warpwave.attn.mods.program import Program
from warpwave.attn.mods.writer import Writer
from warpwave.attn.problem import Problem
from warpwave.attn.variant import Array, Extent
from warpwave.runtime.launch import contiguous_strides
from warpwave.runtime.source import define
from warpwave.runtime.target import Target

_OF_A_MASK = "b, h, q_idx, kv_idx, tensors, numbers"
_OF_A_SCORE = f"{_OF_A_MASK}, s, diagonal, gap, steps"  # s is not scaled yet. For the last two see `variation.Site`.


class Code(NamedTuple):
    function: Any = None
    numbers: tuple[int | float, ...] | None = None  # its operands


def score_code(problem: Problem, target: Target) -> Code:
    """Takes the products of queries and keys. Returns the new scores, and their derivative by the scaled products."""
    program = problem.program
    if program.score is None:
        return Code()
    writer = _writer(problem, target)
    if term := program.linear_term():  # The scores stay unscaled, and the term costs one multiply-add.
        factor = "1.0" if term.factor is None else writer[term.factor].name
        scaled = writer.let(f"{factor} * {writer.operand(term.sign / problem.scale)}")
        score = writer.let(f"s + {scaled} * {writer[term.distance].name}")
    else:
        score = writer.let(f"tl.broadcast({writer[program.score].name}, s)[0]")
    slope = score if program.slope is None else writer[program.slope].name
    return _code("score", _OF_A_SCORE, writer, f"return {score}, {slope}")


def mask_code(program: Program, extras: Sequence[Array], extent: Extent) -> Code:
    """Returns whether each query may see each key."""
    if program.mask is None:
        return Code()
    writer = Writer(program, extras, extent)
    seen = writer[program.mask]
    return _code("mask", _OF_A_MASK, writer, f"return {seen.name if seen.varies else f'q_idx * 0 + {seen.name} != 0'}")


def scatter_code(problem: Problem, target: Target) -> Code:
    """Adds to `gradients` what `ds`, the gradient of a tile of new scores, queries by keys, gives the extras."""
    program, summed = problem.program, problem.summed_gradients()
    if not program.partials:
        return Code()
    writer = _writer(problem, target)
    for load, partial in program.partials.items():
        node = program.graph[load]
        terms = writer.let(f"tl.where(ds == 0, 0.0, ds * {writer[partial].name})")
        for axis, argument in ((1, "kv_idx"), (0, "q_idx")):
            if argument not in writer[load].varies:
                terms = writer.let(f"tl.sum({terms}, {axis}, keep_dims=True)")
        offset, inside = writer.address(node, contiguous_strides(problem.extras[node.value].shape))
        at = writer.let(f"gradients[{node.value}]{offset} + tl.zeros({terms}.shape, tl.int32)")
        wanted = " & ".join([f"({terms} != 0)", *inside])
        atomic = f"tl.atomic_add({at}, {terms}, mask={wanted}, sem='relaxed')"
        writer.lines.append(atomic if node.value in summed else f"tl.store({at}, {terms}, mask={wanted})")
    return _code("scatter", f"{_OF_A_SCORE}, ds, gradients", writer, "")


def _writer(problem: Problem, target: Target) -> Writer:
    quick = target.takes_ptx and problem.dtype != "float32"
    return Writer(problem.program, problem.extras, problem.largest_extent, problem.scale, quick)


def _code(name: str, parameters: str, writer: Writer, last: str) -> Code:
    body = "".join(f"    {line}\n" for line in (*writer.lines, last) if line)
    return Code(_jit(name, f"({parameters}):\n{body}"), tuple(writer.numbers) or None)


@functools.cache
def _jit(name: str, rest: str) -> Any:
    # Triton's disk cache knows a function inside a constexpr by its name alone, so the name is a digest of the code.
    called = inspect.getsource(arithmetic) + inspect.getsource(arithmetic.tanh.fn)
    name += "_" + hashlib.sha256((rest + called).encode()).hexdigest()[:24]
    names = {"__name__": __name__, "tl": tl, "arithmetic": arithmetic}
    return triton.jit(define(name, f"def {name}{rest}", f"<warpwave {name}>", names))
