"""GPTQ's tensors for one layer, versions 1 and 2.

`qweight` is packed along the inputs, (words, outputs), and `qzeros` along the outputs, (groups, words).
`scales` is (groups, outputs), and `g_idx` gives each input's group.
"""

import torch
from torch import Tensor

from warpwave.quant.formats import bitstream, checks
from warpwave.quant.packed import Unpacked
from warpwave.quant.problem import BITS

FORMATS = ("gptq", "gptq_v2")
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
_MOST_IN_A_PIECE = 2**22


def read(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
    format: str,
) -> Unpacked:
    """Check every argument, and change none. Only `g_idx` can tell that the last word of `qweight` is part-filled."""
    _check_format(format)
    inputs, outputs = check_shapes(qweight, qzeros, scales, g_idx, bias, bits=bits, group_size=group_size)
    beside = None if g_idx is None or g_idx.is_cpu else g_idx  # As torch's own indices, it may stay on the CPU.
    checks.together(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=beside, bias=bias)
    checks.finite(scales=scales, bias=bias)
    bits, g_idx = int(bits), checks.given_groups("g_idx", g_idx, len(scales))
    if g_idx is None:
        g_idx = checks.plain_groups(inputs, group_size, qweight.device)
    zeros = bitstream.read(qzeros if format == "gptq_v2" else _shifted(qzeros, bits, outputs, 1), bits, outputs)

    def codes(start: int, end: int) -> Tensor:
        return bitstream.read(qweight[:, start:end].T, bits, inputs)

    return Unpacked(bits, inputs, codes, zeros.T, scales.detach().T, g_idx)


def check_shapes(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
) -> tuple[int, int]:
    """The counts of inputs and outputs. Reads no values."""
    if not checks.is_integer(bits) or bits not in BITS:
        raise ValueError(f"bits is {bits!r}; it must be one of {', '.join(map(str, BITS))}")
    checks.kind("qweight", qweight, checks.WORDS, 2)
    checks.kind("qzeros", qzeros, checks.WORDS, 2)
    checks.kind("scales", scales, checks.SCALES, 2)
    (words, outputs), bits = qweight.shape, int(bits)
    inputs, of_qweight = words * 32 // bits, f"qweight {tuple(qweight.shape)}"
    checks.shape("scales", scales, (len(scales), outputs), f"for the {outputs} outputs of {of_qweight}")
    if g_idx is not None and not (isinstance(g_idx, Tensor) and g_idx.shape == (0,)):
        checks.kind("g_idx", g_idx, checks.INDICES, 1)
        if bitstream.length(len(g_idx), bits) != words:
            raise ValueError(f"g_idx has {len(g_idx)} entries, but with bits={bits} {of_qweight} has {inputs} inputs")
        inputs = len(g_idx)
    zero_words = bitstream.length(outputs, bits)
    checks.shape("qzeros", qzeros, (len(qzeros), zero_words), f"for {outputs} outputs with bits={bits}")
    groups = checks.group_count(inputs, group_size)
    grouped = f"for the {inputs} inputs of {of_qweight} with bits={bits} and group_size={group_size}"
    checks.shape("scales", scales, (groups, outputs), grouped)
    checks.shape("qzeros", qzeros, (groups, zero_words), grouped)
    checks.bias(bias, outputs)
    return inputs, outputs


def write(source: Unpacked, format: str) -> dict[str, Tensor]:
    """The inverse of `read`, on the CPU. The scales take the narrowest type that holds them exactly."""
    _check_format(format)
    bits, outputs = source.bits, len(source.scales)
    qweight = torch.empty(bitstream.length(source.inputs, bits), outputs, dtype=torch.int32, device="cpu")
    step = max(_MOST_IN_A_PIECE // max(source.inputs, 1) // 32, 1) * 32
    for start in range(0, outputs, step):
        qweight[:, start : start + step] = bitstream.write(source.codes(start, min(start + step, outputs)), bits).T
    qzeros = bitstream.write(source.zeros.T.cpu(), bits)
    scales = source.scales.T.cpu().float()
    narrowest = next(dtype for dtype in checks.SCALES if torch.equal(scales.to(dtype).float(), scales))
    return {
        "qweight": qweight,
        "qzeros": qzeros if format == "gptq_v2" else _shifted(qzeros, bits, outputs, -1),
        "scales": scales.to(narrowest).clone(memory_format=torch.contiguous_format),
        "g_idx": source.g_idx.to("cpu", torch.int32, copy=True),
    }


def from_float_zeros(zeros: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Version 2's `qzeros`, from the zero points times the scales that the first GPTQ-for-LLaMa saved."""
    exact = torch.where(zeros == 0, 0, zeros.double() / scales.double())
    points = exact.round()
    if not (((exact - points).abs() < 0.25) & (points >= 0) & (points < 2**bits)).all():
        raise ValueError(f"zeros must be the scales times whole numbers from 0 to {2**bits - 1}")
    return bitstream.write(points.to(torch.uint8), bits)


def _check_format(format: str) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")


def _shifted(qzeros: Tensor, bits: int, outputs: int, by: int) -> Tensor:
    """Version 1 holds each zero point less one.

    GPTQModel takes the ones from the whole word, so a zero point of 0 borrows from its neighbour, and only adding
    them to the whole word gives that back. Fields of 3 bits straddle words, and each wraps by itself.
    """
    if bits == 3:
        return bitstream.write(bitstream.read(qzeros, bits, outputs) + by % 8 & 7, bits)
    return qzeros + by * _ONES[bits]
