"""The shape of a packed matrix. No torch types, so that plans and kernels can use it."""

from typing import NamedTuple

BITS = (2, 3, 4, 8)
STRIP = 16
"""Outputs that are stored together."""
BLOCK = 128
"""Inputs that are stored together: four planes of `LANES`."""
LANES = 32
DTYPES = ("float16", "bfloat16", "float32")


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Packing(NamedTuple):
    bits: int
    inputs: int
    outputs: int
    group_size: int  # 0 if a table gives each input's group
    groups: int  # stored for each output, the padding's included

    @property
    def strips(self) -> int:
        return cdiv(self.outputs, STRIP)

    @property
    def blocks(self) -> int:
        return cdiv(self.inputs, BLOCK)

    @property
    def words_shape(self) -> tuple[int, int, int, int]:
        return self.strips, self.blocks, STRIP, BLOCK * self.bits // 32

    @property
    def pairs_shape(self) -> tuple[int, int, int]:
        return self.strips, self.groups, STRIP


class Problem(NamedTuple):
    """One product: `x @ W.T`, or `x @ W` if `transposed`."""

    packing: Packing
    rows: int
    dtype: str
    reordered: bool = False
    transposed: bool = False
