"""Running a program's graph in plain PyTorch, on index tensors that broadcast against each other."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpwave.attn.mods.graph import FUNCTIONS, Node
from warpwave.attn.mods.program import Program

_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}


def _divisor(x: Tensor) -> Tensor:
    """Positions that are masked, or padding, may divide by 0."""
    return x if x.is_floating_point() else x.masked_fill(x == 0, 1)


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*FUNCTIONS, "neg", "abs", "floor", "ceil", "where", "lt", "le", "eq", "ne")},
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "pow")},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("not", "and", "or", "xor")},
    "as_bool": Tensor.bool,
    "as_int": Tensor.long,
    "as_float": Tensor.float,
    "as_float16": lambda x: x.half().float(),
    "as_bfloat16": lambda x: x.bfloat16().float(),
    "detach": lambda x: x,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "floordiv": lambda x, y: torch.div(x, _divisor(y), rounding_mode="floor"),
    "mod": lambda x, y: torch.remainder(x, _divisor(y)),
    "min": torch.minimum,
    "max": torch.maximum,
}


class Evaluation:
    """The values of nodes at some positions, each worked out when first asked for."""

    def __init__(self, program: Program, extras: Sequence[Tensor], arguments: Mapping[str, Tensor]) -> None:
        self._program, self._extras, self._arguments = program, extras, arguments
        self._values: dict[int, Tensor] = {}

    def __getitem__(self, root: int) -> Tensor:
        for number in self._program.graph.needed([root]):
            if number not in self._values:
                self._values[number] = self._value(self._program.graph[number])
        return self._values[root]

    def add_gradients(self, dscores: Tensor, sums: Mapping[int, Tensor]) -> None:
        """Add to the contiguous float32 `sums`, by slot, what this gradient of the modified scores gives each."""
        for load, partial in self._program.partials.items():
            node = self._program.graph[load]
            total = sums[node.value]
            offsets = dscores.new_zeros((1,) * dscores.ndim, dtype=torch.int64)
            for index, stride in zip(self._indices(node), total.stride(), strict=True):
                offsets = offsets + index * stride
            terms = torch.where(dscores == 0, 0.0, dscores * self[partial]).sum_to_size(offsets.shape)
            if total.is_cpu:  # Each adds in a fixed order on its own kind of device.
                total.view(-1).index_add_(0, offsets.flatten(), terms.flatten())
            else:
                total.view(-1).index_put_((offsets.flatten(),), terms.flatten(), accumulate=True)

    def _value(self, node: Node) -> Tensor:
        if node.op in self._arguments:
            return self._arguments[node.op]
        if node.op in ("literal", "number"):
            numbers = self._program.ints if node.kind == "int" else self._program.floats
            value = node.value if node.op == "literal" else numbers[node.value]
            if node.kind == "float":
                value = torch.tensor(value, dtype=torch.float64, device="cpu").float().item()  # Past float32 it is inf.
            return self._arguments["q_idx"].new_full((1,), value, dtype=_DTYPES[node.kind])
        if node.op == "load":
            return self._extras[node.value][self._indices(node)].to(_DTYPES[node.kind])
        return _OPERATIONS[node.op](*(self._values[x] for x in node.args))

    def _indices(self, load: Node) -> tuple[Tensor, ...]:
        pairs = zip((self[index] for index in load.args), self._extras[load.value].shape, strict=True)
        return tuple(torch.where(i < 0, i + size, i).clamp(0, size - 1) for i, size in pairs)
