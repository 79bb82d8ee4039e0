"""One layer of a checkpoint in any format: its sizes as its own tensors show them, and the reader that it needs.

Messages open with the name of a tensor, as in `checks`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from warpwave.quant.formats import awq, bitstream, checks, compressed_tensors, gptq
from warpwave.quant.packed import Unpacked
from warpwave.quant.problem import BITS

INDEXES = ("g_idx", "weight_g_idx", "weight_shape")
"""The small tensors whose values are needed to measure a layer. The others may be on the meta device."""
PARTS = {
    "gptq": ("qweight", "qzeros", "scales", "g_idx", "bias"),
    "gptq_float_zeros": ("qweight", "zeros", "scales", "bias"),
    "awq": ("qweight", "qzeros", "scales", "bias"),
    "compressed-tensors": (
        "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx", "bias",
    ),
}  # fmt: skip
"""In the order that each reader takes them. The first three are always there."""
Tensors = Mapping[str, Tensor]


class Sizes(NamedTuple):
    bits: int
    inputs: int
    outputs: int
    groups: int
    g_idx: Tensor | None  # if there is one that says anything


def recognise(tensors: Tensors, method: str | None) -> str:
    """A key of `PARTS`."""
    if method is None:
        qweight, scales = tensors.get("qweight"), tensors.get("scales")
        if qweight is None:
            method = "compressed-tensors"
        elif scales is not None and qweight.dim() == scales.dim() == 2 and qweight.shape[1] * 8 == scales.shape[1]:
            method = "awq"
    layout = method or "gptq"
    if layout == "gptq" and "zeros" in tensors and "qzeros" not in tensors:
        layout = "gptq_float_zeros"
    for part in PARTS[layout][:3]:
        if part not in tensors:
            raise ValueError(f"{part} is missing, and every {method or 'gptq'} layer has one")
    if extra := sorted(tensors.keys() - set(PARTS[layout])):
        raise NotImplementedError(f"{extra[0]} is no part of a plain {method or 'gptq'} layer, so it cannot be applied")
    return layout


def measure(layout: str, tensors: Tensors, likely_bits: Sequence[int]) -> Sizes:
    """`likely_bits` decides where a layer is so small that several widths take the same number of words."""
    scales = tensors[scales_of(layout)]
    if layout == "compressed-tensors" and scales.dim() < 2:
        raise NotImplementedError("weight_scale is one scale for the whole matrix; warpwave needs one for each output")
    checks.kind(PARTS[layout][0], tensors[PARTS[layout][0]], checks.WORDS, 2)
    checks.kind(scales_of(layout), scales, checks.SCALES, 2)
    if layout == "awq":
        return Sizes(awq.BITS, len(tensors["qweight"]), scales.shape[1], len(scales), None)
    if layout == "compressed-tensors":
        return _measure_compressed_tensors(tensors, likely_bits)
    words, outputs = tensors["qweight"].shape
    if layout == "gptq_float_zeros":  # Nothing shows its width. A wrong one gives inputs that no model will take.
        bits = next(iter(likely_bits), 4)
        return Sizes(bits, words * 32 // bits, outputs, len(_by_group(scales, outputs)), None)
    checks.kind("qzeros", tensors["qzeros"], checks.WORDS, 2)
    checks.shape("scales", scales, (len(scales), outputs), f"in GPTQ's layout, for qweight {(words, outputs)},")
    bits = _width("qzeros", tensors["qzeros"], outputs, "outputs", likely_bits, BITS)
    if (g_idx := tensors.get("g_idx")) is None or not g_idx.numel():
        return Sizes(bits, words * 32 // bits, outputs, len(scales), None)
    checks.kind("g_idx", g_idx, checks.INDICES, 1)
    checks.shape("scales", scales, (len(tensors["qzeros"]), outputs), f"for qzeros {tuple(tensors['qzeros'].shape)}")
    return Sizes(bits, len(g_idx), outputs, len(scales), checks.given_groups("g_idx", g_idx, len(scales)))


def check(layout: str, tensors: Tensors, bits: int, group_size: int) -> None:
    """Whether all the shapes agree."""
    parts = _ordered(layout, tensors)
    if layout == "awq":
        awq.check_shapes(*parts, group_size=group_size)
    elif layout == "compressed-tensors":
        compressed_tensors.check_shapes(*parts, bits=bits, group_size=group_size)
    elif layout == "gptq":
        gptq.check_shapes(*parts, bits=bits, group_size=group_size)
    else:
        checks.shape("zeros", tensors["zeros"], tuple(tensors["scales"].shape), "like the scales")


def read(layout: str, tensors: Tensors, bits: int, group_size: int, format: str) -> Unpacked:
    parts = _ordered(layout, tensors)
    if layout == "awq":
        return awq.read(*parts, group_size=group_size)
    if layout == "compressed-tensors":
        return compressed_tensors.read(*parts, bits=bits, group_size=group_size)
    if layout == "gptq_float_zeros":
        qweight, zeros, scales, bias = parts
        zeros, scales = (_by_group(x, qweight.shape[1]) for x in (zeros, scales))
        parts, format = [qweight, gptq.from_float_zeros(zeros, scales, bits), scales, None, bias], "gptq_v2"
    return gptq.read(*parts, bits=bits, group_size=group_size, format=format)


def scales_of(layout: str) -> str:
    return "weight_scale" if layout == "compressed-tensors" else "scales"


def _ordered(layout: str, tensors: Tensors) -> list[Any]:
    return [tensors.get(part) for part in PARTS[layout]]


def _by_group(x: Tensor, outputs: int) -> Tensor:
    """Before it had groups, GPTQ-for-LLaMa kept a column."""
    return x.T if x.shape == (outputs, 1) else x


def _measure_compressed_tensors(tensors: Tensors, likely_bits: Sequence[int]) -> Sizes:
    inputs, outputs = compressed_tensors.sizes(tensors["weight_shape"])
    bits = _width("weight_packed", tensors["weight_packed"], inputs, "inputs", likely_bits, compressed_tensors.BITS)
    groups, g_idx = tensors["weight_scale"].shape[1], tensors.get("weight_g_idx")
    if g_idx is not None:
        checks.kind("weight_g_idx", g_idx, checks.INDICES, 1)
    return Sizes(bits, inputs, outputs, groups, checks.given_groups("weight_g_idx", g_idx, groups, unset=-1))


def _width(name: str, words: Tensor, count: int, what: str, likely: Sequence[int], served: Sequence[int]) -> int:
    """The bits at which `count` values fill a row of `words`."""
    fitting = [bits for bits in (*likely, 4, *served, *range(1, 9)) if bitstream.length(count, bits) == words.shape[1]]
    if not fitting:
        raise ValueError(f"{name} has shape {tuple(words.shape)}, whose rows hold {count} {what} at no number of bits")
    if fitting[0] not in served:
        raise NotImplementedError(
            f"{name} has shape {tuple(words.shape)}, which for {count} {what} means {fitting[0]} bits; "
            f"warpwave reads this format at {', '.join(map(str, served))} bits"
        )
    return fitting[0]
