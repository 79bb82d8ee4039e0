"""One graph for all that a call does to its scores: the built-in options, then the user's functions."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warpwave.attn.mods.derive import derive
from warpwave.attn.mods.graph import ARGUMENTS, Graph
from warpwave.attn.variant import Array, Variant

_IN_A_DISTANCE = {"q_idx", "kv_idx", "diagonal", "number", "add", "sub", "neg", "abs", "as_float"}
_LOWEST = {"float16": -65504.0, "bfloat16": -(2 - 2**-7) * 2.0**127, "float32": -(2 - 2**-23) * 2.0**127}


class LinearTerm(NamedTuple):
    """score + sign * factor * distance, as in ALiBi."""

    sign: float
    factor: int | None  # the same throughout a tile; None for 1
    distance: int  # a sum of positions


class Program(NamedTuple):
    """Nodes of `graph`, whose loads read the call's extras. Beside a mod's arguments it may read "diagonal"."""

    graph: Graph
    score: int | None  # None if the scores stay as they are
    slope: int | None  # d score / d its input; None if that is 1
    partials: dict[int, int]  # d score / d each load from a tensor that wants a gradient
    mask: int | None
    ints: tuple[int, ...]
    floats: tuple[float, ...]

    def loads(self) -> Iterator[int]:
        roots = (root for root in (self.score, self.mask) if root is not None)
        return (number for number in self.graph.needed(roots) if self.graph[number].op == "load")

    def loads_tiles(self) -> bool:
        """Whether some tensor is indexed by queries and keys at once."""
        return self.loads_by_score() or any({"q_idx", "kv_idx"} <= self.graph.reads(load) for load in self.loads())

    def loads_by_score(self) -> bool:
        return any("score" in self.graph.reads(load) for load in self.loads())

    def indexed_axes(self) -> Iterator[tuple[int, int, str]]:
        """(slot, axis, argument) wherever a tensor is indexed by a bare argument, such as `table[h]`."""
        for load in map(self.graph.__getitem__, self.loads()):
            indices = (self.graph[index].op for index in load.args)
            yield from ((load.value, axis, op) for axis, op in enumerate(indices) if op in ARGUMENTS)

    def linear_term(self) -> LinearTerm | None:
        """Such a term is finite and changes gently, so the kernels may treat the sum as they do plain scores."""
        if self.score is None or self.graph[self.score].op not in ("add", "sub"):
            return None
        graph, (op, _, (given, term), _) = self.graph, self.graph[self.score]
        if op == "add" and graph[term].op == "score":
            given, term = term, given
        if graph[given].op != "score":
            return None
        sign = 1.0 if op == "add" else -1.0
        if _is_distance(graph, term):
            return LinearTerm(sign, None, term)
        for factor, distance in (graph[term].args, graph[term].args[::-1]) if graph[term].op == "mul" else ():
            if _is_distance(graph, distance) and not graph.reads(factor) & {"score", "q_idx", "kv_idx"}:
                return LinearTerm(sign, factor, distance)
        return None

    def additive(self) -> bool:
        """Whether the new score is the old plus something that does not depend on it."""
        return self.score is not None and _only_adds(self.graph, self.score)

    def scales_scores(self) -> bool:
        """Whether emitted code returns scaled scores, and not products that the softmax is still to scale."""
        return self.score is not None and self.linear_term() is None

    def capped(self) -> bool:
        """Whether the last step is c * tanh(...), which leaves no huge score to stand for a mask."""
        if self.score is None or self.graph[self.score].op != "mul":
            return False
        factors = [
            self.graph.reads(x) <= {"number", "as_float"} or self.graph[x].op for x in self.graph[self.score].args
        ]
        return set(factors) == {True, "tanh"}


def compose(variant: Variant, extras: Sequence[Array]) -> Program:
    graph, floats = Graph(), [*variant.score_floats, *variant.mask_floats]
    f, dtypes = graph.apply, [x.dtype for x in extras]
    given = score = graph.argument("score")

    def number(value: float) -> int:
        floats.append(value)
        return graph.number("float", len(floats) - 1)

    def broadcast(slot: int, arguments: Sequence[str]) -> int:
        """A shared value is read once. Along the batch a stride of 0 serves, so that a batch of 1 compiles nothing."""
        shape, strides, dtype, _ = extras[slot]
        indices = []
        for name, size, stride in zip(arguments[len(arguments) - len(shape) :], shape, strides, strict=True):
            shared = name != "b" and (size == 1 or (stride == 0 and slot not in variant.gradients))
            indices.append(graph.literal(0) if shared else graph.argument(name))
        return graph.load(slot, dtype, indices)

    position = None
    if (slot := variant.slot("shift")) is not None:
        position = f("add", graph.argument("q_idx"), broadcast(slot, ("b",)))
    if variant.softcap is not None:
        cap = number(variant.softcap)
        score = f("mul", f("tanh", f("div", score, cap)), cap)
    if (slot := variant.slot("alibi")) is not None:
        distance = f("sub", f("add", graph.argument("q_idx"), graph.argument("diagonal")), graph.argument("kv_idx"))
        score = f("sub", score, f("mul", broadcast(slot, ("b", "h")), f("abs", f("as_float", distance))))
    hidden = None
    if (slot := variant.slot("bias")) is not None:
        bias = broadcast(slot, ARGUMENTS[1:])
        score, hidden = f("add", score, bias), f("le", bias, number(_LOWEST.get(dtypes[slot], -math.inf)))
    if variant.score_mod is not None:
        slots = (0, 0, variant.slot("score_mod") or 0)
        score = f("as_float", graph.parse(variant.score_mod, score, slots, dtypes, position))
    if hidden is not None:
        score = f("where", hidden, graph.literal(-math.inf), score)

    mask = None
    if (slot := variant.slot("mask")) is not None:
        mask = broadcast(slot, ARGUMENTS[1:])
    elif variant.mask is not None:
        slots = (len(variant.score_ints), len(variant.score_floats), variant.slot("mask_fn") or 0)
        mask = f("as_bool", graph.parse(variant.mask, given, slots, dtypes, position))

    slope: int | None = derive(graph, score, given)
    if slope is None:
        slope = graph.literal(0.0)
    elif slope == graph.literal(1.0) or _only_adds(graph, score):
        slope = None  # Where a score is made -inf its weight is 0 already.
    wanted = (n for n in graph.needed([score]) if graph[n].op == "load" and graph[n].value in variant.gradients)
    partials = {load: partial for load in wanted if (partial := derive(graph, score, load)) is not None}
    ints = (*variant.score_ints, *variant.mask_ints)
    return Program(graph, None if score == given else score, slope, partials, mask, ints, tuple(floats))


def _is_distance(graph: Graph, root: int) -> bool:
    whole = all(graph[number].kind == "int" for number in graph.needed([root]) if graph[number].op == "number")
    return whole and graph.reads(root) <= _IN_A_DISTANCE


def _only_adds(graph: Graph, root: int) -> bool:
    found = set()
    for number in graph.needed([root]):
        op, _, args, _ = graph[number]
        fixed = ["score" not in graph.reads(x) for x in args]
        plus = op in ("add", "sub") and args[0] in found and fixed[1]
        plus |= op == "add" and fixed[0] and args[1] in found
        chosen = op == "where" and fixed[0] and all(x in found or graph[x].value == -math.inf for x in args[1:])
        if op == "score" or plus or chosen:
            found.add(number)
    return root in found
