"""Stand-ins dressed as tensors, for tracing under `torch.compile`. Importing this loads Dynamo, which takes seconds.

Dynamo follows only some operators on objects of our own (not `~x`, nor `table[x, y]`), but hands operations on tensors
to a function mode. So the function is given tensors without elements, and the mode does each operation on the
stand-ins behind them. Nothing reads those tensors, and the compiler drops them.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _unchecked
from torch.overrides import TorchFunctionMode

from warpwave.attn.mods.functions import LOWERINGS
from warpwave.attn.mods.proxy import Proxy, Value, name_of, tapes_in
from warpwave.attn.mods.tape import Tape

# Dynamo does a few things without asking the mode, and their results must not pass for captured tensors. So a value is
# dressed in this shape plus an axis that numbers it, and a row lies on the meta device.
_MARK = (0,) * 7
# Under torch.export the mode is given the functions of `operator`, in the place of the tensors' methods.
_OPERATORS = {
    name: dunder
    for name in operator.__all__
    if name not in LOWERINGS and (dunder := f"__{name.rstrip('_')}__") in (*LOWERINGS, "__getitem__")
}


class Disguise(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.behind: dict[Tensor, Proxy] = {}
        self.values: list[tuple[Value, int]] = []  # With the step that each stood for when it was dressed.

    def run(self, fn: Callable[..., Any], arguments: list[Value]) -> Any:
        tensors = [self._dress(x) for x in arguments]
        # Under activation checkpointing Dynamo refuses the first change to the stack of modes, even one that is undone.
        _unchecked(_enter_and_leave, self)
        with self:
            result = fn(*tensors)
        return self._undress(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        bare, named = self._undress(args), {key: self._undress(x) for key, x in kwargs.items()}
        if not tapes_in([*bare, *named.values()]):
            return func(*args, **kwargs)
        name = f"{name_of(func)}"  # Formatted, since in torch 2.11 Dynamo cannot hash the bare name of a builtin.
        result = self.tape.call(_OPERATORS.get(name, name), bare, named)
        return self._dress(result) if isinstance(result, Proxy) else result

    def _dress(self, x: Any) -> Tensor:
        if isinstance(x, Value):
            tensor = torch.empty((*_MARK, len(self.values)), dtype=x.dtype, device=self.tape.device)
            if x.kind == "float" and self.tape.differentiable:
                # Otherwise Dynamo would take the forward of an autograd.Function and drop its backward.
                tensor = tensor.new_empty(tensor.shape, requires_grad=True)
            self.values.append((x, x.number))
        else:
            tensor = torch.empty(x.shape, dtype=x.dtype, device="meta")
        self.behind[tensor] = x
        return tensor

    def _undress(self, x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            items = [self._undress(item) for item in x]
            return items if isinstance(x, list) else tuple(items)
        if not isinstance(x, Tensor):
            return x
        if x not in self.behind and x.dim() == len(_MARK) + 1 and x.numel() == 0:
            self.behind[x] = self._absolute(x)
        if x in self.behind:
            return self.behind[x]
        if x.is_meta and self.tape.device.type != "meta":
            self.tape.refuse(
                "loops over a row of a tensor or gives it to abs(), which torch.compile hides. "
                "Write `row[0], row[1]` or `row.abs()`"
            )
        return x

    def _absolute(self, unseen: Tensor) -> Value:
        """Torch 2.13 keeps Python's abs() from the mode."""
        comptime(_require_absolute)
        value, number = self.values[unseen.shape[-1]]
        if value.number != number:
            self.tape.refuse("changes a value in place around abs(), which torch.compile hides. Write `x.abs()`")
        return self.tape.apply("abs", value)


def _enter_and_leave(mode: TorchFunctionMode) -> None:
    with mode:
        pass


def _require_absolute(context: Any) -> None:
    node = context.get_local("unseen").as_proxy().node
    while node.target is operator.abs:
        node = node.args[0]
    if node.target not in (torch.empty, "new_empty") or node is context.get_local("unseen").as_proxy().node:
        context.graph_break(f"a score_mod or mask uses {node.target}, which cannot be traced under torch.compile")
