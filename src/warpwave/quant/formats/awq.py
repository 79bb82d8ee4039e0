"""AWQ's tensors for one layer, in its "gemm" layout.

`qweight` is (inputs, words) and `qzeros` (groups, words), both at 4 bits and packed along the outputs.
`scales` is (groups, outputs). The scales of the activations are already folded into the layer before.
"""

from torch import Tensor

from warpwave.quant.formats import bitstream, checks
from warpwave.quant.packed import Unpacked
from warpwave.quant.problem import cdiv

BITS = 4


def read(qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None, *, group_size: int) -> Unpacked:
    inputs, outputs = check_shapes(qweight, qzeros, scales, bias, group_size=group_size)
    checks.together(qweight=qweight, qzeros=qzeros, scales=scales, bias=bias)
    checks.finite(scales=scales, bias=bias)

    def codes(start: int, end: int) -> Tensor:
        return _columns(qweight[:, start // 8 : cdiv(end, 8)])[:, : end - start].T

    g_idx = checks.plain_groups(inputs, group_size, qweight.device)
    return Unpacked(BITS, inputs, codes, _columns(qzeros)[:, :outputs].T, scales.detach().T, g_idx)


def check_shapes(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None, *, group_size: int
) -> tuple[int, int]:
    """The counts of inputs and outputs. Reads no values."""
    checks.kind("qweight", qweight, checks.WORDS, 2)
    checks.kind("qzeros", qzeros, checks.WORDS, 2)
    checks.kind("scales", scales, checks.SCALES, 2)
    inputs, outputs = len(qweight), scales.shape[1]
    words, groups = bitstream.length(outputs, BITS), checks.group_count(inputs, group_size)
    checks.shape("qweight", qweight, (inputs, words), f"in AWQ's layout, for scales {tuple(scales.shape)},")
    grouped = f"for {inputs} inputs and {outputs} outputs with group_size={group_size}"
    checks.shape("scales", scales, (groups, outputs), grouped)
    checks.shape("qzeros", qzeros, (groups, words), grouped)
    checks.bias(bias, outputs)
    return inputs, outputs


def _columns(words: Tensor) -> Tensor:
    """A word holds its even columns and then its odd ones."""
    return bitstream.read(words, BITS, words.shape[1] * 8).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
