"""Attention modules that call their file's `apply_rotary_pos_emb`, where that turns the halves of each head.

They run a copy of their own forward in which that one name is ours. The file itself is not changed.
"""

import functools
import inspect
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpwave.compat.transformers._patching import inspection
from warpwave.compat.transformers._patching.inspection import agree, attempt, noise
from warpwave.compat.transformers._patching.swap import Stock, stock_class
from warpwave.layers.rotary.ops import rotate
from warpwave.layers.rotary.problem import NO_EXTENTS, Setting

_NAME = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Rotary:
    backend: str | None

    def __call__(self, module: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        forward = stock if torch.compiler.is_compiling() else _rewired(stock, self.backend) or stock
        return forward(module, *args, **kwargs)


def is_candidate(module: nn.Module) -> bool:
    rotates = any(
        name.startswith(("apply_rotary", "apply_multimodal_rotary")) for name in inspection.names_in_forward(module)
    )
    return rotates and not type(module).__module__.startswith("torch.")


def recognise(module: nn.Module, backend: str | None) -> Rotary | None:
    return Rotary(backend) if _rewired(stock_class(module).forward, backend) else None


@functools.cache
def _rewired(forward: Any, backend: str | None) -> Stock | None:
    if not isinstance(forward, types.FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) is not None:  # A decorator holds it in a cell.
        holds = [attempt(getattr, cell, "cell_contents") is inner for cell in cells or ()]
        if not any(holds) or (own := _rewired(inner, backend)) is None:
            return None
        cells = tuple(types.CellType(own) if held else cell for cell, held in zip(cells or (), holds, strict=True))
    elif _NAME in forward.__code__.co_names and _turns_halves(names.get(_NAME)):
        names = names | {_NAME: functools.partial(_apply, names[_NAME], backend)}
    else:
        return None
    copied = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    copied.__kwdefaults__ = forward.__kwdefaults__
    return copied


def _turns_halves(stock: Any) -> bool:
    """On whole heads; and on their first channels too, unless it refuses narrow tables."""
    function = stock.forward if isinstance(stock, nn.Module) else stock  # It is one where `kernels` is installed.
    if attempt(lambda: [*inspect.signature(function).parameters][:4]) != ["q", "k", "cos", "sin"]:
        return False
    q, k = noise(0, 2, 4, 3, 16), noise(1, 2, 2, 3, 16)
    for pairs in (8, 4):
        cos, sin = (noise(seed, 2, 3, pairs).tile(2) for seed in (2, 3))
        got, want = attempt(stock, q, k, cos, sin), _turned(q, k, cos, sin, "reference")
        if not (pairs < 8 if got is None else len(got) == 2 and all(map(agree, got, want))):
            return False
    return True


def _apply(stock: Stock, backend: str | None, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not _fits(*args):
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    return _turned(q, k, cos, sin, backend)


def _fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not inspection.is_plain(q, k, cos, sin) or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or q.dtype != k.dtype:
        return False
    (batch, _, length, dim), (tables, positions, width) = q.shape, cos.shape
    shaped = (k.shape[0], *k.shape[2:]) == (batch, length, dim) and sin.shape == cos.shape and positions == length
    constant = not (cos.requires_grad or sin.requires_grad)
    return shaped and constant and tables in (1, batch) and 0 < width <= dim and width % 2 == 0


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    """q and k are (batch, heads, length, dim). The tables have each angle twice, for one batch row or for each."""
    heads = [x.transpose(1, 2) for x in (q, k)]
    shapes = [x.shape for x in heads]
    if len(cos) > 1:  # Then the batch is one long sequence, with the tables end to end.
        heads = [x.flatten(0, 1)[None] for x in heads]
    cos, sin = (x.flatten(0, 1)[:, : x.shape[2] // 2] for x in (cos, sin))
    q, k = rotate(heads[0], heads[1], cos, sin, NO_EXTENTS, Setting(backend=backend))
    return q.view(shapes[0]).transpose(1, 2), k.view(shapes[1]).transpose(1, 2)
