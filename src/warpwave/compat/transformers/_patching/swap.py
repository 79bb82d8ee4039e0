"""Giving one module a forward of ours.

Its class becomes a subclass of the same name, and what it should run is plain data in its attributes. So its keys,
hooks and `repr` stay, copies and pickles of it are patched too, and other modules of its class are left alone.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, cast

from torch import nn
from torch.compiler import is_compiling
from transformers.modeling_layers import GradientCheckpointingLayer

FORWARD, CALL, ADOPT = "_warpwave_forward", "_warpwave_call", "_warpwave_adopt"
"""The attributes. The first two are called as `own(module, stock, *args, **kwargs)`, the last with each new child."""

_HOOK = "_hf_hook"  # Accelerate's, which takes the place of `forward` and calls `_old_forward`.
_HUB_KERNEL = "_kernel_repo"  # Transformers puts these in as it loads a model, and again at `train()` and `eval()`.

Stock = Callable[..., Any]


def install(module: nn.Module, role: str, own: Callable[..., Any] | None) -> None:
    """None gives the role back to the module's own class."""
    if own is None:
        vars(module).pop(role, None)
        return
    vars(module)[role] = own
    module.__class__ = _subclass(stock_class(module))
    if role == FORWARD:
        vars(module).pop(_HUB_KERNEL, None)
        if _HOOK in vars(module):
            vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)
        else:
            vars(module).pop("forward", None)


def is_rewritten(module: nn.Module) -> bool:
    """Whether it was given a forward that may compute something else. A kernel from the Hub computes the same."""
    forward = vars(module).get("_old_forward" if _HOOK in vars(module) else "forward")
    own = (type(module).forward, stock_class(module).forward)
    return forward is not None and getattr(forward, "__func__", None) not in own and _HUB_KERNEL not in vars(module)


def stock_class(module: nn.Module) -> Any:
    return getattr(type(module), "_warpwave_stock", type(module))


def twin(module: nn.Module, **attributes: Any) -> Any:
    """A module of the stock class that shares all its state but these attributes, and runs that class's forward."""
    other = object.__new__(stock_class(module))
    vars(other).update({name: x for name, x in vars(module).items() if name != "forward"}, **attributes)
    return other


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    @functools.wraps(stock.forward)  # Trainer and `generate` read the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = getattr(self, FORWARD)
        return stock.forward(self, *args, **kwargs) if own is None else own(self, stock.forward, *args, **kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = getattr(self, CALL)
        if own is None or is_compiling():
            return stock.__call__(self, *args, **kwargs)
        return own(self, stock.__call__, *args, **kwargs)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        stock.__setattr__(self, name, value)
        if isinstance(value, nn.Module) and (adopt := getattr(self, ADOPT)) is not None:
            adopt(value)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock,), self.__getstate__()

    members = {"forward": forward, "__setattr__": set_attribute, "__reduce_ex__": reduce, "_warpwave_stock": stock}
    members |= {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= dict.fromkeys((FORWARD, CALL, ADOPT))
    if hasattr(stock, "kernel_layer_name"):
        wanted = getattr(stock, "kernel_condition", lambda module: True)
        members["kernel_condition"] = staticmethod(lambda module: getattr(module, FORWARD) is None and wanted(module))
    if issubclass(stock, GradientCheckpointingLayer):
        members["__call__"] = call
    return cast(type[nn.Module], type(stock)(stock.__name__, (stock,), members))


def _blank(stock: type) -> nn.Module:
    return object.__new__(_subclass(stock))
