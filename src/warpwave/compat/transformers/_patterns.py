"""Recognise the mask functions that Transformers builds, so that they need not be evaluated.

Each is a closure, or an intersection of closures, made by a factory in `masking_utils`. Closures from one factory
share a code object, and their cells hold its arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import masking_utils as stock

from warpwave.compat.transformers._carrier import Band

_UNUSED = torch.empty(0, device="cpu")
_INTERSECTION = stock.and_masks().__code__
_WINDOW = stock.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = stock.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = stock.chunked_overlay(1, _UNUSED).__code__
_DOCUMENTS = stock.packed_sequence_mask_function(_UNUSED).__code__
# Releases after 5.17 hand a packed row's mask function each token's position in place of its index.
_remap = getattr(stock, "remap_positions_for_packed_sequence", None)
_BY_POSITION = None if _remap is None else _remap(stock.causal_mask_function, _UNUSED).__code__


@dataclass
class Pattern:
    """Limits on the keys that a query sees. All of them hold at once."""

    lefts: list[int] = field(default_factory=list)
    rights: list[int] = field(default_factory=list)
    chunks: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # Size, and where each row's first begins.
    documents: list[torch.Tensor] = field(default_factory=list)  # Each token's document, rising along a row.
    by_position: bool = False  # Some limits count in `position_ids`.

    def band(self) -> Band:
        return Band(min(self.lefts) if self.lefts else None, min(self.rights) if self.rights else None)


def recognise(mask_function: Callable) -> Pattern | None:
    """What `mask_function` allows, or None if any part of it is unknown."""
    pattern = Pattern()
    if not _add(pattern, mask_function):
        return None
    # Transformers ends a document wherever positions do not rise by 1. Only within one do they measure distance.
    return None if pattern.by_position and not pattern.documents else pattern


def is_intersection(mask_function: Callable) -> bool:
    return getattr(mask_function, "__code__", None) is _INTERSECTION


def _add(pattern: Pattern, function: Callable) -> bool:
    if function is stock.bidirectional_mask_function:
        return True
    if function is stock.causal_mask_function:
        pattern.rights.append(0)
        return True
    if torch.compiler.is_compiling():  # It cannot read a closure's cells.
        return False
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    if code is _INTERSECTION:
        return all(_add(pattern, part) for part in _captured(function, "mask_functions"))
    if code is _BY_POSITION:
        pattern.by_position = True
        return _add(pattern, _captured(function, "mask_function"))
    if code is _WINDOW:
        pattern.lefts.append(_captured(function, "sliding_window") - 1)  # This window counts the query itself.
    elif code is _TWO_SIDED_WINDOW:
        reach = _captured(function, "sliding_window")
        pattern.lefts.append(reach)
        pattern.rights.append(reach)
    elif code is _CHUNKS:
        pattern.chunks.append((_captured(function, "chunk_size"), _captured(function, "left_padding")))
    elif code is _DOCUMENTS:
        pattern.documents.append(_captured(function, "packed_sequence_mask"))
    else:
        return False
    return True


def _captured(closure: Any, name: str) -> Any:
    return closure.__closure__[closure.__code__.co_freevars.index(name)].cell_contents
