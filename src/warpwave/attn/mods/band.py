"""Recognising a mask that is a band of diagonals, such as `q_idx >= kv_idx`. Kernels run those as a window."""

import dataclasses
import math
from typing import NamedTuple

from warpwave.attn.mods.program import Program
from warpwave.attn.problem import MAX_ROWS, Problem


class Band(NamedTuple):
    """lo <= kv_idx - q_idx <= hi. Either may be infinite."""

    lo: float
    hi: float


class _Line(NamedTuple):
    q: int
    kv: int
    constant: int

    def plus(self, other: "_Line", times: int) -> "_Line":
        return _Line(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


_ALL, _NONE = Band(-math.inf, math.inf), Band(math.inf, -math.inf)
_ZERO = _Line(0, 0, 0)


def as_window(problem: Problem) -> Problem:
    """The same problem, with a mask that is a band made part of its window if the two can share a diagonal."""
    options, extent = problem.options, problem.extent
    if problem.program.mask is None or (band := band_of(problem.program)) is None:
        return problem
    diagonal, bottom_right = options.q_offset - options.kv_offset, options.bottom_right
    if bottom_right and extent.q_idx is not None and extent.kv_idx is not None:
        diagonal += extent.kv_idx - extent.q_idx
    elif options.left is options.right is problem.variant.slot("alibi") is None:
        bottom_right = False
    elif bottom_right:
        return problem
    left, right = _nearer(options.left, diagonal - band.lo), _nearer(options.right, band.hi - diagonal)
    options = options._replace(left=left, right=right, bottom_right=bottom_right)
    return dataclasses.replace(problem, options=options, program=problem.program._replace(mask=None))


def _nearer(bound: int | None, other: float) -> int | None:
    if other == math.inf:
        return bound
    other = int(min(max(other, -2 * MAX_ROWS), 2 * MAX_ROWS))
    return other if bound is None else min(bound, other)


def band_of(program: Program) -> Band | None:
    """The band that the program's mask equals, if it is one, and is not empty."""
    assert program.mask is not None
    lines: dict[int, _Line] = {}
    bands: dict[int, Band] = {}
    for number in program.graph.needed([program.mask]):
        if program.graph[number].kind == "int" and (line := _line(program, number, lines)):
            lines[number] = line
        if program.graph[number].kind == "bool" and (band := _band(program, number, lines, bands)):
            bands[number] = band
    band = bands.get(program.mask)
    return band if band and band.lo <= band.hi else None


def _line(program: Program, number: int, lines: dict[int, _Line]) -> _Line | None:
    op, _, args, value = program.graph[number]
    if op in ("q_idx", "kv_idx"):
        return _Line(int(op == "q_idx"), int(op == "kv_idx"), 0)
    if op in ("number", "literal"):
        return _Line(0, 0, value if op == "literal" else program.ints[value])
    if op not in ("add", "sub", "neg") or not all(x in lines for x in args):
        return None
    return (_ZERO if op == "neg" else lines[args[0]]).plus(lines[args[-1]], 1 if op == "add" else -1)


def _band(program: Program, number: int, lines: dict[int, _Line], bands: dict[int, Band]) -> Band | None:
    op, _, args, value = program.graph[number]
    if op == "literal":
        return _ALL if value else _NONE
    if op in ("lt", "le", "eq") and args[1] in lines:
        left, right = program.graph[args[0]], lines[args[1]]
        if op != "eq" and left.op == "abs" and left.args[0] in lines and right.q == right.kv == 0:
            radius = right.constant - (op == "lt")
            return _where_between(lines[left.args[0]], -radius, radius)
        if args[0] in lines:
            return _where_between(lines[args[0]].plus(right, -1), 0 if op == "eq" else -math.inf, -(op == "lt"))
    if op not in ("and", "or", "not") or not all(x in bands for x in args):
        return None
    first, last = bands[args[0]], bands[args[-1]]
    if op == "and":
        return Band(max(first.lo, last.lo), min(first.hi, last.hi))
    if op == "not":
        if first in (_ALL, _NONE):
            return _NONE if first == _ALL else _ALL
        below, above = Band(-math.inf, first.lo - 1), Band(first.hi + 1, math.inf)
        return above if first.lo == -math.inf else below if first.hi == math.inf else None
    if first.lo > first.hi or last.lo > last.hi:
        return last if first.lo > first.hi else first
    touching = max(first.lo, last.lo) <= min(first.hi, last.hi) + 1
    return Band(min(first.lo, last.lo), max(first.hi, last.hi)) if touching else None


def _where_between(line: _Line, lo: float, hi: float) -> Band | None:
    if (line.q, line.kv) == (-1, 1):
        return Band(lo - line.constant, hi - line.constant)
    return Band(line.constant - hi, line.constant - lo) if (line.q, line.kv) == (1, -1) else None
