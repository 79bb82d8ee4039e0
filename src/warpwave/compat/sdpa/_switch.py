"""The switch. It belongs to the whole process, since autograd recomputes checkpoints in threads of its own."""

import contextlib
import threading
from typing import Any

import torch
import torch.nn.attention as hook

from warpwave.compat.sdpa import _flash, _routing

_NAME = "warpwave"
_lock = threading.Lock()
_holders: set["Switch"] = set()
_undo = contextlib.ExitStack()


class Switch:
    """One hold on the routing, which lasts while there is any."""

    def __enter__(self) -> "Switch":
        with _lock:
            if not _holders:
                _undo.push(_route())
            _holders.add(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()

    def remove(self) -> None:
        """Let go. A second call does nothing."""
        with _lock:
            _holders.discard(self)
            if not _holders:
                _undo.close()


def enable() -> Switch:
    """Route PyTorch's SDPA to warpwave, in every thread, until `.remove()` on the result or the end of its `with`.

    Calls nest, and may end in any order. What warpwave cannot serve, such as float64, stays with PyTorch and gets one
    warning. Code that `torch.compile` has already compiled keeps the kernels that it was compiled with.
    """
    return Switch().__enter__()


def _route() -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        undo.callback(_routing.register().remove)

        # The fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer is one op that goes around SDPA's.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

        # The compiler's cache on disk knows a graph by the ops it calls, whichever kernels stand behind them.
        config = torch.compiler.config
        undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
        config.cache_key_tag += _NAME

        if hasattr(hook, "restore_flash_attention_impl"):
            undo.callback(_restore_flash, hook.current_flash_attention_impl())
            hook.register_flash_attention_impl(_NAME, register_fn=_flash.register)
            hook.activate_flash_attention_impl(_NAME)
        return undo.pop_all()


def _restore_flash(previous: str | None) -> None:
    if hook.current_flash_attention_impl() == _NAME:  # Else the program has since made a choice of its own.
        hook.restore_flash_attention_impl()
        if previous is not None:
            hook.activate_flash_attention_impl(previous)
