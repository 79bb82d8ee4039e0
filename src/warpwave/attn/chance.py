"""The numbers that the kernels share with `dropout`, which explains them. No torch."""

from typing import NamedTuple

ROUNDS = 7
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 2**32 - 1


class Rate(NamedTuple):
    digits: tuple[int, ...]  # the first eight binary digits of the rate, last first, each filling a word
    rest: int  # the next 24
    rescale: float  # of the weights that stay

    @classmethod
    def of(cls, rate: float) -> "Rate":
        first, rest = divmod(min(round(rate * 2**32), WORD), 2**24)
        return cls(tuple(-(first >> digit & 1) for digit in range(8)), rest, 1 / (1 - rate))
