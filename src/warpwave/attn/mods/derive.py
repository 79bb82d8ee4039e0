"""Derivatives of a graph, in forward mode, as more nodes of the same graph."""

import math

from warpwave.attn.mods.graph import ROUNDINGS, Graph

_FLAT = ("floor", "ceil", "floordiv", "detach", "as_float", "load")
_UNBOUNDED = ("sqrt", "rsqrt", "log", "log2", "log1p", "exp", "exp2", "pow", "div")


def derive(graph: Graph, root: int, by: int) -> int | None:
    """d root / d by, or None where it is 0 everywhere."""
    tangents = {by: graph.literal(1.0)}
    for number in graph.needed([root]):
        node = graph[number]
        if number == by or node.kind != "float" or node.op in _FLAT or not any(x in tangents for x in node.args):
            continue
        if node.op in ("where", "min", "max"):
            tangents[number] = _chosen(graph, number, tangents)
            continue
        terms = [_chain(graph, number, i, tangents[x]) for i, x in enumerate(node.args) if x in tangents]
        tangents[number] = terms[0] if len(terms) == 1 else graph.apply("add", *terms)
    return tangents.get(root)


def _chosen(graph: Graph, number: int, tangents: dict[int, int]) -> int:
    """Selecting, unlike multiplying by 0, lets no NaN out of the branch not taken."""
    op, _, args, _ = graph[number]
    first, second = (tangents.get(x, graph.literal(0.0)) for x in args[-2:])
    if first == second:
        return first
    if op == "where":
        return graph.apply("where", args[0], first, second)
    lesser, greater = args if op == "min" else args[::-1]
    tie = graph.apply("mul", graph.apply("add", first, second), graph.literal(0.5))
    otherwise = graph.apply("where", graph.apply("eq", *args), tie, second)
    return graph.apply("where", graph.apply("lt", lesser, greater), first, otherwise)


def _chain(graph: Graph, number: int, index: int, tangent: int) -> int:
    one, zero, partial = graph.literal(1.0), graph.literal(0.0), _partial(graph, number, index)
    if one in (tangent, partial):
        return partial if tangent == one else tangent
    product = graph.apply("mul", tangent, partial)
    if graph[number].op in _UNBOUNDED and "where" in graph.reads(tangent):  # Such as sqrt(relu(x)) below 0.
        return graph.apply("where", graph.apply("eq", tangent, zero), zero, product)
    return product


def _partial(graph: Graph, out: int, index: int) -> int:
    """The derivative of one node by its argument at `index`."""
    op, _, args, _ = graph[out]
    f, c, x, y = graph.apply, graph.literal, args[0], args[-1]
    if op in ("add", *ROUNDINGS) or (op in ("sub", "mod") and index == 0):
        return c(1.0)
    match op, index:
        case "sub" | "neg", _:
            return c(-1.0)
        case "mul", _:
            return args[1 - index]
        case "div", 0:
            return f("div", c(1.0), y)
        case "div", 1:
            return f("neg", f("div", out, y))
        case "mod", 1:
            return f("neg", f("floordiv", x, y))
        case "pow", 0:
            return f("where", f("eq", y, c(0.0)), c(0.0), f("mul", y, f("pow", x, f("sub", y, c(1.0)))))
        case "pow", 1:
            return f("where", f("eq", x, c(0.0)), c(0.0), f("mul", out, f("log", x)))
        case "abs", _:
            return f("where", f("lt", x, c(0.0)), c(-1.0), f("lt", c(0.0), x))
        case "exp", _:
            return out
        case "exp2", _:
            return f("mul", out, c(math.log(2)))
        case "log", _:
            return f("div", c(1.0), x)
        case "log2", _:
            return f("div", c(1 / math.log(2)), x)
        case "log1p", _:
            return f("div", c(1.0), f("add", x, c(1.0)))
        case "sqrt", _:
            return f("div", c(0.5), out)
        case "rsqrt", _:
            return f("div", f("mul", out, c(-0.5)), x)
        case "sin", _:
            return f("cos", x)
        case "cos", _:
            return f("neg", f("sin", x))
        case "tanh", _:
            return f("sub", c(1.0), f("mul", out, out))
        case "erf", _:
            return f("mul", f("exp", f("neg", f("mul", x, x))), c(2 / math.sqrt(math.pi)))
    raise AssertionError(f"{op} has no derivative")
