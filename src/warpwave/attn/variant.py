"""What a call asks for beyond plain attention, and whether its tensors fit. Works on shapes and dtypes alone."""

from collections.abc import Sequence
from typing import NamedTuple

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_CAPTURED_DTYPES = (*_FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64")
_SPOKEN = {
    "score_mod": "a tensor captured by score_mod",
    "mask_fn": "a tensor captured by mask",
    "cells": "the block mask",
    "shift": "lengths",
}


class Array(NamedTuple):
    """A tensor without its values."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: str
    device: str


class Variant(NamedTuple):
    """Goes with a list of tensors, the call's extras. A tensor's place in that list is its slot."""

    names: str = ""  # of the extras: sinks, alibi, bias, mask, cells, shift, seed; score_mod and mask_fn if captured
    dropout: float = 0.0
    softcap: float | None = None
    score_mod: str | None = None  # as text: see `mods.graph`
    score_ints: tuple[int, ...] = ()
    score_floats: tuple[float, ...] = ()
    mask: str | None = None
    mask_ints: tuple[int, ...] = ()
    mask_floats: tuple[float, ...] = ()
    mask_shape: tuple[int, ...] = ()  # what a block mask was built for: batch, heads, q_len and kv_len
    max_lengths: tuple[int, ...] = ()  # under a mask, what the caller promised of queries and keys; 0 for nothing
    gradients: tuple[int, ...] = ()  # the slots that want one

    def slot(self, name: str) -> int | None:
        names = self.names.split()
        return names.index(name) if name in names else None

    def spoken(self, slot: int) -> str:
        name = self.names.split()[slot]
        return _SPOKEN.get(name, name)


PLAIN = Variant()


class Extent(NamedTuple):
    """How far each argument of a mod goes. A length is None where only the device knows it."""

    b: int
    h: int
    q_idx: int | None
    kv_idx: int | None

    def __str__(self) -> str:
        return f"({', '.join('longest' if size is None else str(size) for size in self)})"


def validate_extras(variant: Variant, extras: Sequence[Array], extent: Extent, device: str) -> None:
    for slot, (name, x) in enumerate(zip(variant.names.split(), extras, strict=True)):
        shape, spoken = tuple(x.shape), variant.spoken(slot)
        if x.device != device:
            raise ValueError(f"{spoken} is on device {x.device}; it must be on {device}")
        dtypes = _FLOATS if name in ("sinks", "alibi", "bias") else ("bool",) if name == "mask" else _CAPTURED_DTYPES
        if x.dtype not in dtypes:
            hint = {"mask": " (True means attend); scores to add go in bias=", "bias": "; a bool tensor goes in mask="}
            raise ValueError(f"{spoken} has dtype {x.dtype}; it must be {', '.join(dtypes)}{hint.get(name, '')}")
        if name == "sinks" and shape != (extent.h,):
            raise ValueError(f"sinks has shape {shape}; it must be ({extent.h},), one for each query head")
        if name == "alibi" and shape not in ((extent.h,), (1, extent.h), (extent.b, extent.h)):
            raise ValueError(f"alibi has shape {shape}; it must be ({extent.h},) or ({extent.b}, {extent.h})")
        if name in ("bias", "mask") and not _broadcasts(shape, extent):
            raise ValueError(f"{name} has shape {shape}; it must broadcast to {extent}: batch, heads, queries, keys")
    if variant.mask_shape and not (
        _broadcasts(variant.mask_shape[:2], extent[:2])
        and all(size is None or size == built for size, built in zip(extent[2:], variant.mask_shape[2:], strict=True))
    ):
        raise ValueError(
            f"mask is a block mask built for {variant.mask_shape}, but this call has {extent}: "
            "batch, heads, q_len, kv_len"
        )


def _broadcasts(shape: Sequence[int], to: Sequence[int | None]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(wanted is None or size == wanted or size == 1 for size, wanted in pairs)
