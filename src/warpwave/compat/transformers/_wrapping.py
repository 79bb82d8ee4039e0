"""Putting a method of ours in the place of one of Transformers', once however often `register` is called."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def is_wrapped(stock: Callable[..., Any]) -> bool:
    """Also if another library has since wrapped ours, as `functools.wraps` hands the mark on."""
    return getattr(stock, "checks_warpwave", False)


def in_place_of(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates the replacement, which becomes a class method if the original is one."""

    def replace(ours: Callable[..., Any]) -> None:
        found = inspect.getattr_static(owner, name)
        if not is_wrapped(stock := getattr(found, "__func__", found)):
            vars(functools.update_wrapper(ours, stock))["checks_warpwave"] = True
            setattr(owner, name, classmethod(ours) if isinstance(found, classmethod) else ours)

    return replace
