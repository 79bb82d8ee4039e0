"""Number formats, by the suffix that an opcode gives them."""

import numpy as np
import torch

DTYPES = {
    f"{letter}{bits}": np.dtype(f"{code}{bits // 8}")
    for letter, code in zip("buif", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}


def bits_of(kind):
    return int(kind.lstrip("buif"))


def from_bits(bits, kind):
    """Unsigned integers of the kind's width, as values. NumPy has no bfloat16, so those become float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32) if kind == "bf16" else bits.view(DTYPES[kind])


def to_bits(values, kind):
    """Round to the kind, to nearest even, and give the bits."""
    if kind != "bf16":
        return values.astype(DTYPES[kind], copy=False).view(DTYPES[f"u{bits_of(kind)}"])
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def pair(low, high, kind):
    """Two 16-bit values in one word."""
    return to_bits(low, kind) | to_bits(high, kind).astype(np.uint32) << 16


def torch_dtype(kind, chip):
    if kind in ("fp8", "bf8"):  # CDNA3 has its own flavour of each.
        name = {"fp8": "float8_e4m3fn", "bf8": "float8_e5m2fn"}[kind]
        return getattr(torch, name + "uz" if chip.arch.startswith("gfx94") else name.replace("m2fn", "m2"))
    return {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}[kind]


def unpacked(words, dtype):
    """As float32, the elements of a torch dtype that lie along the last axis. Torch converts faster than NumPy."""
    return torch.from_numpy(np.ascontiguousarray(words).view(np.uint8)).view(dtype).float().numpy()


def flushed(values, smallest=2.0**-126):
    """With zeros for denormals."""
    return np.where(np.abs(values) < smallest, values * 0, values)


def saturated(values, kind):
    """Floats as integers: towards zero, clipped to the kind's range, and 0 for NaN."""
    limits = np.iinfo(DTYPES[kind])
    return np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max).astype(DTYPES[kind])
