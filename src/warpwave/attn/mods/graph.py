"""The form of every mod: a graph of scalar operations on booleans, integers and floats. Holds no torch types.

A traced mod travels as text, which a `torch.library` op can carry: steps joined by ";", the last being the result.
A step is an operation and the numbers of the earlier steps it reads, such as "q_idx;kv_idx;int 0;add 0 2;le 1 3".

    score, b, h, q_idx, kv_idx    the mod's arguments
    int N, float N                the Nth of the mod's Python numbers, which are operands and never part of the code
    true, false, literal N        what is part of the code
    load N i j ...                an element of the mod's Nth tensor, with one index for each axis
    `UNARY`, `BINARY`, where      as in PyTorch, with its promotion; floordiv and mod round down

Integers behave as int64, and floats as float32.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

KINDS = ("bool", "int", "float")
ARGUMENTS = ("score", "b", "h", "q_idx", "kv_idx")
FUNCTIONS = ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf")
ROUNDINGS = ("as_float16", "as_bfloat16")
"""To the nearest value of that type. The result is float32 again."""
UNARY = (*FUNCTIONS, *ROUNDINGS, "as_bool", "as_int", "as_float", "neg", "abs", "floor", "ceil", "not", "detach")
COMPARISONS = ("lt", "le", "eq", "ne")
BITWISE = ("and", "or", "xor")
BINARY = (*COMPARISONS, *BITWISE, "shl", "shr", "add", "sub", "mul", "div", "floordiv", "mod", "pow", "min", "max")

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", **{op: op for op in BITWISE}}


class Mod(NamedTuple):
    """A traced function, and the values that it captured."""

    text: str
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    tensors: tuple[Any, ...]


class Node(NamedTuple):
    op: str
    kind: str
    args: tuple[int, ...] = ()  # earlier nodes; unlike in the text, they have been brought to one kind
    value: Any = None  # of a literal; for a number or a load, its slot


def kind_of(dtype: str) -> str:
    return "bool" if dtype == "bool" else "int" if "int" in dtype else "float"


class Graph:
    """Nodes, each after those it reads, and none twice. Methods take and return their numbers."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def __getitem__(self, number: int) -> Node:
        return self.nodes[number]

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def argument(self, name: str) -> int:
        return self.add(Node(name, "float" if name == "score" else "int"))

    def literal(self, value: bool | int | float) -> int:
        return self.add(Node("literal", type(value).__name__, (), value))

    def number(self, kind: str, slot: int) -> int:
        return self.add(Node("number", kind, (), slot))

    def load(self, slot: int, dtype: str, indices: Iterable[int]) -> int:
        return self.add(Node("load", kind_of(dtype), tuple(self.cast(i, "int") for i in indices), slot))

    def cast(self, x: int, kind: str) -> int:
        if self[x].kind == kind:
            return x
        if self[x].op == "literal":
            return self.literal({"bool": bool, "int": int, "float": float}[kind](self[x].value))
        return self.add(Node(f"as_{kind}", kind, (x,)))

    def apply(self, op: str, *args: int) -> int:
        """The operation, on arguments promoted as PyTorch would."""
        condition = (self.cast(args[0], "bool"),) if op == "where" else ()
        args = args[len(condition) :]
        kind = max((self[x].kind for x in args), key=KINDS.index)
        if op.removeprefix("as_") in KINDS:
            return self.cast(args[0], op.removeprefix("as_"))
        if op in ("floor", "ceil", "detach") and kind != "float":
            return args[0]
        if op in (*FUNCTIONS, *ROUNDINGS, "div"):
            kind = "float"
        elif kind == "bool" and op not in ("not", "where"):
            op, kind = (_ON_BOOLS[op], kind) if op in _ON_BOOLS else (op, "int")
        args = tuple(self.cast(x, kind) for x in args)
        if op == "pow" and kind == "int":
            return self._whole_power(*args)
        return self.add(Node(op, "bool" if op in COMPARISONS else kind, (*condition, *args)))

    def parse(
        self, text: str, score: int, slots: tuple[int, int, int], dtypes: Sequence[str], q_idx: int | None = None
    ) -> int:
        """Add a traced mod, fed with `score` and `q_idx`. `slots` is where its ints, floats and tensors begin."""
        steps: list[int] = []
        for step in text.split(";"):
            op, *words = step.split()
            numbers = [int(word) for word in words]
            if op == "q_idx" and q_idx is not None:
                node = q_idx
            elif op in ARGUMENTS:
                node = score if op == "score" else self.argument(op)
            elif op in ("true", "false", "literal"):
                node = self.literal(numbers[0] if numbers else op == "true")
            elif op in ("int", "float"):
                node = self.number(op, slots[op == "float"] + numbers[0])
            elif op == "load":
                slot = slots[2] + numbers[0]
                node = self.load(slot, dtypes[slot], (steps[n] for n in numbers[1:]))
            else:
                node = self.apply(op, *(steps[n] for n in numbers))
            steps.append(node)
        return steps[-1]

    def needed(self, roots: Iterable[int]) -> list[int]:
        """These nodes and all that they read, in order."""
        found = set(roots)
        for number in range(max(found, default=-1), -1, -1):
            if number in found:
                found.update(self[number].args)
        return sorted(found)

    def reads(self, root: int) -> set[str]:
        """The operations and arguments that a node depends on."""
        return {self[number].op for number in self.needed([root])}

    def _whole_power(self, base: int, exponent: int) -> int:
        zero, one = self.literal(0), self.literal(1)
        vanishes = self.apply("and", self.apply("lt", exponent, zero), self.apply("ne", self.apply("abs", base), one))
        result = self.apply("where", vanishes, zero, one)
        result = self.apply("where", self.apply("eq", base, zero), self.apply("eq", exponent, zero), result)
        for bit in range(6):
            taken = self.apply("and", exponent, self.literal(1 << bit))
            result, base = (
                self.apply("mul", result, self.apply("where", taken, base, one)),
                self.apply("mul", base, base),
            )
        return result
