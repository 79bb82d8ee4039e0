"""Writing the nodes of a graph as lines of Triton. No value and no length reaches the text: they become operands."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from warpwave.attn.mods.graph import BITWISE, COMPARISONS, Node
from warpwave.attn.mods.program import Program
from warpwave.attn.operands import Divisor
from warpwave.attn.variant import Array, Extent

_INT32, _INT64 = 2**31 - 1, 2**63 - 1
_LARGEST = {"uint8": 255, "int8": 128, "int16": 2**15, "int32": _INT32}
_OVERHANG = 256  # Mods also run on the part of a tile that lies past the end.
_TYPES = {"bool": "tl.int1", "float": "tl.float32"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True))
_FLOAT_FORMS = {
    **{op: f"tl.{op}({{0}})" for op in ("exp", "exp2", "log", "log2", "rsqrt", "sin", "cos", "erf", "floor", "ceil")},
    "as_float16": "{0}.to(tl.float16).to(tl.float32)",
    "as_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
    "abs": "tl.abs({0})",
    "neg": "{0} * -1.0",  # Triton's minus subtracts from 0, which costs an instruction.
    "detach": "{0}",
    "sqrt": "tl.sqrt_rn({0})",
    "log1p": "arithmetic.log1p({0})",
    "pow": "arithmetic.power({0}, {1})",
    "mod": "arithmetic.remainder({0}, {1})",
    "floordiv": "tl.floor(({0} - arithmetic.remainder({0}, {1})) / {1} + 0.5)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}


class Line(NamedTuple):
    """q * q_idx + kv * kv_idx + rest"""

    q: int
    kv: int
    rest: str = "0"  # a scalar


class Value(NamedTuple):
    """A variable of the emitted code."""

    name: str
    varies: frozenset[str] = frozenset()  # with "q_idx", "kv_idx" and "score"
    most: int = 0  # An integer's magnitude is at most this, and it takes 64 bits only if it must.
    natural: bool = False  # whether an integer is never negative, whatever the operands
    factors: tuple[str, str] | None = None  # a tile and a scalar whose product it is
    line: Line | None = None  # that an int32 equals

    def at_width(self, most: int) -> str:
        return f"{self.name}.to(tl.int64)" if self.most <= _INT32 < most else self.name


class Address(NamedTuple):
    offset: str  # terms to add to a pointer one at a time, which lets the last be a constant of the instruction
    inside: list[str]  # conditions


class Writer:
    """The body of one function, whose parameters `emit` lists. That of a mask has no `scale`."""

    def __init__(
        self, program: Program, extras: Sequence[Array], extent: Extent, scale: float | None = None, quick: bool = False
    ) -> None:
        self.lines: list[str] = []
        self.numbers: list[int | float] = []
        self._program, self._extras, self._scale, self._quick = program, extras, scale, quick
        self._most = {name: (size or 0) + _OVERHANG for name, size in extent._asdict().items()}
        self._most["diagonal"] = self._most["q_idx"] + self._most["kv_idx"]
        self._values: dict[int, Value] = {}

    def __getitem__(self, root: int) -> Value:
        for number in self._program.graph.needed([root]):
            if number not in self._values:
                self._values[number] = self._write(self._program.graph[number])
        return self._values[root]

    def let(self, expression: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def operand(self, value: int | float) -> str:
        self.numbers.append(value)
        return self.let(f"tl.cast(numbers[{len(self.numbers) - 1}], {_type_of(value)})")

    def address(self, load: Node, strides: Sequence[int]) -> Address:
        """Whatever the indices, this lies inside the tensor where its conditions hold."""
        shape = self._extras[load.value].shape
        most = sum((size + _OVERHANG) * stride for size, stride in zip(shape, strides, strict=True) if size > 1)
        if most > _INT32:  # The overhang's offsets may wrap, since they are not used.
            most = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        terms, inside = [], []
        for axis, (number, size, stride) in enumerate(zip(load.args, shape, strides, strict=True)):
            node, index = self._program.graph[number], self[number]
            if node.op == "literal" and node.value == 0:
                continue
            if node.op in ("q_idx", "kv_idx"):
                inside.append(f"({index.name} < {self.operand(size)})")
            elif node.op not in ("b", "h"):  # Those two have been checked on the host.
                index = self._clamped(index, size)
            contiguous = axis == len(shape) - 1 and node.op not in ("b", "h") and (stride == 1 or size == 1)
            step = "" if contiguous else f" * {self.operand(stride * (size > 1))}"
            terms.append((len(index.varies), index.at_width(most) + step))
        return Address("".join(f" + {term}" for _, term in sorted(terms, key=lambda term: term[0])), inside)

    def _clamped(self, index: Value, size: int) -> Value:
        name, count = index.name, self.operand(size)
        if not index.natural:
            name = self.let(f"tl.where({name} < 0, {name} + {count}, {name})")
        name = self.let(f"tl.maximum(tl.minimum({name}, {count} - 1), 0).to({_type_of(size)})")
        return index._replace(name=name, most=size)

    def _write(self, node: Node) -> Value:
        op, args = node.op, [self._values[x] for x in node.args]
        varies = _union(x.varies for x in args)
        if op == "score":
            assert self._scale is not None
            return self._product("s", self.operand(self._scale))
        if op in ("q_idx", "kv_idx"):
            return Value(op, frozenset({op}), self._most[op], True, line=Line(int(op == "q_idx"), int(op == "kv_idx")))
        if op in self._most:
            return Value(op, varies, self._most[op], op != "diagonal")
        if op == "literal":
            text = f"float('{node.value}')" if node.kind == "float" else repr(node.value)
            name = self.let(f"tl.cast({text}, {_type_of(node.value)})")
            return Value(name, varies, abs(node.value), node.value >= 0) if node.kind == "int" else Value(name)
        if op == "number":
            if node.kind == "float":
                return Value(self.operand(self._program.floats[node.value]))
            number = self._program.ints[node.value]
            return Value(self.operand(number), most=max(abs(number), 2))  # So that 0 and 1 give the usual code.
        if op == "load":
            return self._load(node, varies)
        if node.kind == "int":
            return self._integer(node, args, varies)
        if op == "as_bool":
            return Value(self.let(f"{args[0].name} != 0"), varies)
        if op == "not":
            return Value(self.let(f"{args[0].name} == 0"), varies)
        if op in ("mul", "div") and (product := self._rescaled(op, *args)):
            return product
        return Value(self.let(self._expression(node, args)), varies)

    def _expression(self, node: Node, args: list[Value]) -> str:
        op, names = node.op, [x.name for x in args]
        if op in _INFIX:
            return f"{names[0]} {_INFIX[op]} {names[1]}"
        if op == "where":
            return f"tl.where({', '.join(names)})"
        if op == "as_float":
            source = self._program.graph[node.args[0]]
            if source.op == "abs":  # On a float it is free.
                return f"tl.abs({self._as_float(self._values[source.args[0]])})"
            return self._as_float(args[0])
        if op == "tanh":
            return f"arithmetic.{'quick_' if self._quick and 'score' in args[0].varies else ''}tanh({names[0]})"
        if op == "div":
            if "score" in args[0].varies and "score" not in args[1].varies:
                return f"{names[0]} * (1.0 / {names[1]})"
            return f"{names[0]} / {names[1]}" if "score" in args[1].varies else f"arithmetic.divide({', '.join(names)})"
        return _FLOAT_FORMS[op].format(*names)

    def _as_float(self, x: Value) -> str:
        """The kernels have a cheaper way to the distance from a diagonal."""
        if self._scale is None or x.line is None or x.line[:2] not in ((-1, 1), (1, -1)):
            return f"{x.name}.to(tl.float32)"
        if x.line.kv == 1:
            return f"(gap + ({x.line.rest})).to(tl.float32) + steps"
        return f"({x.line.rest} - gap).to(tl.float32) - steps"

    def _product(self, tile: str, scalar: str) -> Value:
        return Value(self.let(f"{tile} * {scalar}"), frozenset({"q_idx", "kv_idx", "score"}), factors=(tile, scalar))

    def _rescaled(self, op: str, x: Value, y: Value) -> Value | None:
        """Scalars that multiply the scores one after another are multiplied first."""
        if op == "mul" and not x.varies:
            x, y = y, x
        if "score" not in x.varies or y.varies:
            return None
        tile, scalar = x.factors or (x.name, "1.0")
        return self._product(tile, self.let(f"{scalar} {'*' if op == 'mul' else '/'} {y.name}"))

    def _load(self, node: Node, varies: frozenset[str]) -> Value:
        tensor = self._extras[node.value]
        offset, inside = self.address(node, tensor.strides)
        masking = f", mask={' & '.join(inside)}, other=0" if inside else ""
        loaded = f"tl.load(tensors[{node.value}]{offset}{masking})"
        if node.kind != "int":
            return Value(self.let(loaded + (" != 0" if node.kind == "bool" else ".to(tl.float32)")), varies)
        most = _LARGEST.get(tensor.dtype, _INT64)
        return Value(self.let(f"{loaded}.to({_type_of(most)})"), varies, most, tensor.dtype == "uint8")

    def _integer(self, node: Node, args: list[Value], varies: frozenset[str]) -> Value:
        op = node.op
        if op == "as_int":
            from_bool = self._program.graph[node.args[0]].kind == "bool"
            most = 1 if from_bool else _INT64
            return Value(self.let(f"{args[0].name}.to({_type_of(most)})"), varies, most, from_bool)
        values = args[op == "where" :]
        most, natural = _range(op, values[0], values[-1])
        width = max(most, *(x.most for x in values))
        x, y = values[0].at_width(width), values[-1].at_width(width)
        if op in ("floordiv", "mod"):
            y = self.let(f"tl.where({y} == 0, 1, {y})")  # Positions that are masked, or past the end, may divide by 0.
            quotient = self._quotient(node, values[0], x, y, width)
            expression = quotient if op == "floordiv" else f"{x} - {quotient} * {y}"
        elif op in _INFIX:
            expression = f"{x} {_INFIX[op]} {y}"
        else:
            last = 31 if width <= _INT32 else 63
            beyond = f"({y} < 0) | ({y} > {last})"
            bits = f"tl.where({beyond}, {last}, {y})"
            forms = {"neg": f"-{x}", "abs": f"tl.abs({x})", "not": f"-1 - {x}"}
            forms["shl"] = f"tl.where({beyond}, 0, {x} << {bits})"
            forms |= {"shr": f"{x} >> {bits}", "min": f"tl.minimum({x}, {y})", "max": f"tl.maximum({x}, {y})"}
            expression = f"tl.where({args[0].name}, {x}, {y})" if op == "where" else forms[op]
        if most <= _INT32 < width:
            expression = f"({expression}).to(tl.int32)"
        line = _line(op, args) if varies and width <= _INT32 else None
        line = line and line._replace(rest=self.let(line.rest))
        return Value(self.let(expression), varies, most, natural, line=line)

    def _quotient(self, node: Node, dividend: Value, x: str, y: str, width: int) -> str:
        divisor = self._program.graph[node.args[1]]
        if divisor.op == "number" and width <= _INT32 and (value := self._program.ints[divisor.value]) > 0:
            factor, shift = map(self.operand, Divisor.of(value)[1:])
            return f"arithmetic.floor_divide_by({x}, {factor}, {shift}, {not dividend.natural})"
        return f"arithmetic.floor_divide({x}, {y})"


def _line(op: str, args: list[Value]) -> Line | None:
    lines = [x.line if x.varies else Line(0, 0, x.name) for x in args]
    first, last = Line(0, 0) if op == "neg" else lines[0], lines[-1]
    if op not in ("add", "sub", "neg") or first is None or last is None:
        return None
    sign = 1 if op == "add" else -1
    return Line(first.q + sign * last.q, first.kv + sign * last.kv, f"({first.rest} {'+-'[sign < 0]} {last.rest})")


def _range(op: str, x: Value, y: Value) -> tuple[int, bool]:
    """`Value.most` and `Value.natural` of an operation on integers."""
    both, negated = x.natural and y.natural, x.most + 1  # A type's lowest value is one further out than `most`.
    if op in BITWISE:
        most = 1 << max(x.most, y.most).bit_length()
        return min(most - (most == 2**31), _INT64), both or (op == "and" and (x.natural or y.natural))
    most, natural = {
        "add": (x.most + y.most, both),
        "sub": (max(x.most, y.most) if both else negated + y.most, False),
        "mul": (x.most * y.most + (not (x.natural or y.natural)), both),
        "floordiv": (x.most if y.natural else negated, both),
        "mod": (y.most, y.natural),
        "shl": (x.most << min(y.most, 63), x.natural),
        "shr": (x.most, x.natural),
        "neg": (negated, False),
        "abs": (negated, True),
        "not": (x.most if x.most == _INT32 else negated, False),
        "max": (max(x.most, y.most), x.natural or y.natural),
    }.get(op, (max(x.most, y.most), both))
    return min(most, _INT64), natural and most <= _INT64  # What may overflow may turn negative.


def _type_of(value: bool | int | float) -> str:
    if type(value) is int:
        return "tl.int32" if abs(value) <= _INT32 else "tl.int64"
    return _TYPES[type(value).__name__]


def _union(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*sets)
