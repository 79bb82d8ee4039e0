"""Logits that have not been computed: the head's input, and what the model's forward has done to them since."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warpwave.layers.autocast import dtype_followed
from warpwave.layers.cross_entropy.problem import Squash
from warpwave.runtime.backends import warn_once

_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.is_floating_point),
}
_SCALING = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}
_IN_PLACE = {"mul_": "mul", "__imul__": "mul", "div_": "div", "__itruediv__": "div"}


@torch.compiler.assume_constant_result  # It then runs as a call is traced, and breaks no graph.
def warn_of_logits(model: str, reason: str) -> None:
    warn_once(f"{model} holds all its logits, since {reason}")


class Recipe(NamedTuple):
    hidden: Tensor
    squash: Squash
    compute: Callable[[], Tensor]  # The logits, as the model's own code would have made them.


class Deferred(Tensor):
    """It follows scaling, tanh and conversion. Anything else gets the real logits, with a warning.

    Its storage is one NaN, so code that reads it unseen cannot go unnoticed.
    """

    recipe: Recipe
    made: Tensor | None
    model: str

    @staticmethod
    def of(recipe: Recipe, width: int, model: str, dtype: torch.dtype | None = None) -> "Deferred":
        hidden = recipe.hidden
        empty = hidden.new_full((), math.nan, dtype=dtype or dtype_followed(hidden))
        logits = empty.expand(*hidden.shape[:-1], width).as_subclass(Deferred)
        logits.recipe, logits.made, logits.model = recipe, None, model
        return logits

    def computed(self) -> Tensor:
        if self.made is None:
            self.made = self.recipe.compute()
        return self.made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if args and isinstance(args[0], Deferred) and args[0].made is None:
            with torch._C.DisableTorchFunctionSubclass():
                found = func(*args, **kwargs) if func in _FACTS else args[0]._follow(func, name, args[1:], kwargs)
            if found is not None:
                return found

        def computed(logits: Deferred) -> Tensor:
            warn_of_logits(logits.model, f"the fused loss cannot follow its {name!r} on them")
            return logits.computed()

        return func(*tree_map_only(Deferred, computed, args), **tree_map_only(Deferred, computed, kwargs))

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any) -> "Deferred | None":
        (hidden, (scale, cap), compute), dtype = self.recipe, self.dtype
        power = _SCALING.get(_IN_PLACE.get(name, name))
        if power and len(args) == 1 and not kwargs and type(args[0]) in (int, float) and args[0]:
            factor = args[0] ** power
            scale, cap = (scale * factor, None) if cap is None else (scale, cap * factor)
        elif name == "tanh" and cap is None and not (args or kwargs):
            cap = 1.0
        elif name in ("float", "to", "contiguous"):
            converted = func(self.new_empty(0), *args, **kwargs)
            if converted.dtype not in (dtype, torch.float32) or converted.device != self.device:
                return None
            dtype = converted.dtype
        else:
            return None
        before = compute if name in _IN_PLACE else self.computed
        recipe = Recipe(hidden, Squash(scale, cap), lambda: func(before(), *args, **kwargs))
        if name in _IN_PLACE:
            self.recipe = recipe
            return self
        return Deferred.of(recipe, self.shape[-1], self.model, dtype)
