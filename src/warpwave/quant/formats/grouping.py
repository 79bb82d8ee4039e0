"""A layer's group size, and whether it bears out the config.

Shapes give only the number of groups: 192 inputs in two groups may be 96 and 96, or 128 and 64.
"""

from collections.abc import Iterable, Sequence

from warpwave.quant.formats.checks import group_count
from warpwave.quant.formats.layout import Sizes
from warpwave.quant.formats.settings import Scheme
from warpwave.quant.problem import cdiv


def agrees(sizes: Sizes, scheme: Scheme) -> bool:
    return scheme.bits in (None, sizes.bits) and (scheme.group_size is None or _fits(sizes, scheme.group_size))


def evident(layers: Iterable[Sizes]) -> list[int]:
    """The group sizes that some layer shows beyond doubt."""
    return sorted({size for sizes in layers if sizes.groups > 1 and (size := size_of(sizes, ())) is not None})


def size_of(sizes: Sizes, likely: Sequence[int]) -> int | None:
    """-1 for a single group, and None if nothing tells."""
    if sizes.groups <= 1:
        return -1
    even = cdiv(sizes.inputs, sizes.groups)
    if sizes.g_idx is not None:  # It gives each input's group, so any size that fits will do.
        likely = (int((sizes.g_idx == 0).sum()), *likely, even)
    if fitting := [size for size in likely if size > 0 and _fits(sizes, size)]:
        return fitting[0]
    power = 1 << (even - 1).bit_length()
    fitting = [size for size in {even, power} if _fits(sizes, size) and (size == power or not sizes.inputs % size)]
    return fitting[0] if len(fitting) == 1 else None


def _fits(sizes: Sizes, group_size: int) -> bool:
    return group_count(sizes.inputs, group_size) == sizes.groups
