"""Between floats and the bytes of a float8, in integer arithmetic that any GPU has."""

import triton
import triton.language as tl


@triton.jit
def widened(stored: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Bytes as float16, which holds every float8 exactly. Anything else comes back as it is."""
    if SPEC.mantissa == 0:
        return stored
    elif SPEC.converts:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif SPEC.bias == 15:  # e5m2 is the upper half of a float16.
        return (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        if SPEC.mantissa == 3:
            bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
            x = bits.to(tl.float16, bitcast=True) * (2.0 ** (15 - SPEC.bias))
        else:
            bits = (stored.to(tl.int8, bitcast=True).to(tl.int32) << 21) & -0x70000001
            x = (bits.to(tl.float32, bitcast=True) * (2.0 ** (127 - SPEC.bias))).to(tl.float16)
        return tl.where(stored == 0x80 if SPEC.unsigned_zero else (stored & 0x7F) == 0x7F, float("nan"), x)


@triton.jit
def narrowed(x: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest byte, ties to even. What is too large, infinity included, becomes the largest."""
    size = tl.minimum(tl.abs(x), SPEC.largest)
    CUT: tl.constexpr = 23 - SPEC.mantissa
    bits = size.to(tl.int32, bitcast=True) - ((127 - SPEC.bias) << 23)
    normal = (bits + ((1 << (CUT - 1)) - 1) + ((bits >> CUT) & 1)) >> CUT
    # Beside 2**23 a float32 keeps only whole numbers, so the sum rounds a count of the least subnormal.
    subnormal = (size * (2.0 ** (SPEC.bias - 1 + SPEC.mantissa)) + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size < 2.0 ** (1 - SPEC.bias), subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if SPEC.unsigned_zero:
        return tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign)).to(tl.uint8)
    else:
        return (tl.where(x != x, 0x7F, code) | sign).to(tl.uint8)


@triton.jit
def queries_for(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Queries to multiply with `widened` keys, and a factor for each row of the products.

    bfloat16 has the wider range, so each row is brought into that of float16 by a power of two.
    """
    if q.dtype == tl.bfloat16:
        q = q.to(tl.float32)
        power = tl.max(q.to(tl.int32, bitcast=True) & 0x7F800000, axis=1)
        power = tl.minimum(tl.maximum(power - (14 << 23), 1 << 23), 240 << 23)
        inverse = ((254 << 23) - power).to(tl.float32, bitcast=True)
        return (q * inverse[:, None]).to(tl.float16), power.to(tl.float32, bitcast=True)
    else:
        return q, tl.full([q.shape[0]], 1.0, tl.float32)
