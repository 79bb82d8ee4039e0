"""Shuffling without a list: any stretch of a permutation is computed from its key, in constant memory."""

import hashlib
from collections.abc import Iterator

import numpy as np

_STRETCH = 4096


def shuffled(count: int, key: str, start: int = 0) -> Iterator[int]:
    """The numbers below `count` in an order set by `key`, from the `start`th on."""
    keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")
    half = max((count - 1).bit_length() + 1, 8) // 2  # With very few bits, a Feistel network favours some orders.
    for first in range(start, count, _STRETCH):
        numbers = _feistel(np.arange(first, min(first + _STRETCH, count), dtype=np.uint64), keys, half)
        # The network permutes a power of four; following a number's cycle brings it back below the count.
        while (outside := numbers >= count).any():
            numbers[outside] = _feistel(numbers[outside], keys, half)
        yield from numbers.tolist()


def _feistel(numbers: np.ndarray, keys: np.ndarray, half: int) -> np.ndarray:
    left, right = numbers >> half, numbers & ((1 << half) - 1)
    for key in keys:
        mixed = (right + key) * 0x9E3779B97F4A7C15
        mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
        left, right = right, left ^ (mixed >> (64 - half))
    return (left << half) | right
