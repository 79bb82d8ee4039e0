"""Hold a mask that spans cannot describe as a map of tiles, with each distinct tile stored once, a bit a key.

Windows with global tokens, dilations and the like have few distinct tiles. Storing the mask function's results, rather
than tracing it, serves any function, and lets the mask travel to the layers as a tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

SIDE = 128
_BITS = 32
WORDS = SIDE // _BITS  # in one row of a tile


class Tiles(NamedTuple):
    """Tile (i, j) of batch row b is `patterns[layout[b, i, j]]`. Both are int32."""

    layout: torch.Tensor  # (batch, count(q_len), count(kv_len))
    patterns: torch.Tensor  # (n, SIDE, WORDS)


def count(length: int) -> int:
    return -(-length // SIDE)


def compress(strip: Callable[[int, int], torch.Tensor], q_len: int) -> Tiles:
    """`strip(start, stop)` gives those rows of the mask as bool (batch, rows, kv_len). Waits for the device."""
    indices, patterns, stored = [], [], 0
    for start in range(0, q_len, SIDE):
        seen = strip(start, min(start + SIDE, q_len))
        batch, rows, kv_len = seen.shape
        bits = pad(seen, (0, -kv_len % SIDE)).reshape(batch, rows, -1, WORDS, _BITS).int()
        words = (bits << torch.arange(_BITS, dtype=torch.int32, device=seen.device)).sum(-1, dtype=torch.int32)
        tiles = pad(words.transpose(1, 2), (0, 0, 0, SIDE - rows))
        distinct, index = tiles.flatten(0, 1).unique(dim=0, return_inverse=True)
        indices.append(index.view(batch, -1) + stored)
        patterns.append(distinct)
        stored += len(distinct)
    distinct, renumbered = torch.cat(patterns).unique(dim=0, return_inverse=True)
    return Tiles(renumbered[torch.stack(indices, dim=1)].int(), distinct)


def mask_function(tiles: Tiles, first: torch.Tensor, end: torch.Tensor) -> Callable:
    """The mask for `ww.block_mask`: what `tiles` allows between each query's `first` and `end` key, (batch, q_len)."""
    layout, patterns = tiles

    def sees(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        word = patterns[layout[b, q_idx // SIDE, kv_idx // SIDE], q_idx % SIDE, kv_idx % SIDE // _BITS]
        return (((word >> (kv_idx % _BITS)) & 1) == 1) & (first[b, q_idx] <= kv_idx) & (kv_idx < end[b, q_idx])

    return sees
