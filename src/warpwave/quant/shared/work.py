"""Which tile of the product a program makes, and where its sums go. These create no tensors, so Gluon can call them."""

from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.quant.shared.operands import Sizes

_BAND = tl.constexpr(16)
"""Tiles of rows that meet every output before the next ones start, so that they stay in the L2."""


class Tile(NamedTuple):
    row: tl.tensor
    output: tl.tensor
    split: tl.tensor
    first: tl.tensor  # block
    end: tl.tensor


@triton.jit
def locate(work: tl.tensor, sizes: Sizes, SPEC: tl.constexpr) -> Tile:
    tile, split = work // sizes.splits, work % sizes.splits
    band, within = tile // (_BAND * sizes.output_tiles), tile % (_BAND * sizes.output_tiles)
    height = tl.minimum(sizes.row_tiles - band * _BAND, _BAND)
    first = split * sizes.share
    end = tl.minimum(first + sizes.share, sizes.blocks)
    return Tile((band * _BAND + within % height) * SPEC.rows, within // height * SPEC.outputs, split, first, end)


@triton.jit
def store(
    base: tl.tensor,
    values: tl.tensor,
    split: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """Into (splits, rows, outputs)."""
    outputs = sizes.outputs * SPEC.unit
    at = base + (split * sizes.rows + row).to(tl.int64) * outputs + output
    tl.store(at, values.to(base.dtype.element_ty), mask=(row < sizes.rows) & (output < outputs))


@triton.jit
def biased(total: tl.tensor, bias: tl.tensor, output: tl.tensor, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + output, mask=output < sizes.outputs * SPEC.unit).to(tl.float32)
    return total


@triton.jit
def finish(
    out: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    split: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """Write a result, or one split's part of it."""
    if sizes.splits > 1:
        store(sums, total, split, row, output, sizes, SPEC)
    else:
        store(out, biased(total, bias, output, sizes, SPEC), 0, row, output, sizes, SPEC)
