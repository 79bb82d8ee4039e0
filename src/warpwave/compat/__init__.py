"""Translations from other libraries' attention interfaces to warpwave's. Each loads on first use."""

import importlib
from types import ModuleType

_LIBRARIES = ("flash_attn", "flex", "jax", "paddle", "sdpa", "transformer_engine", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name not in _LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
