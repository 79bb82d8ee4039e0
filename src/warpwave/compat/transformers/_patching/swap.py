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

Stock = Callable[..., Any]


def install(module: nn.Module, role: str, own: Callable[..., Any] | None) -> None:
    """None gives the role back to the module's own class."""
    if own is None:
        vars(module).pop(role, None)
        return
    vars(module)[role] = own
    if not hasattr(type(module), "_warpwave_stock"):
        before, module.__class__ = type(module), _subclass(type(module))
        if getattr(vars(module).get("_old_forward"), "__func__", None) is before.forward:  # Accelerate's hook calls it.
            vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)


def stock_class(module: nn.Module) -> Any:
    return getattr(type(module), "_warpwave_stock", type(module))


def twin(module: nn.Module, **attributes: Any) -> Any:
    """A module of the stock class that shares all its state but these attributes, and has no hook of Accelerate's."""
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
    if issubclass(stock, GradientCheckpointingLayer):
        members["__call__"] = call
    return cast(type[nn.Module], type(stock)(stock.__name__, (stock,), members))


def _blank(stock: type) -> nn.Module:
    return object.__new__(_subclass(stock))
