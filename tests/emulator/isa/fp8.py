"""Conversions to and from the 8-bit floats: `fp8` is E4M3 and `bf8` is E5M2."""

import numpy as np
import torch

from tests.emulator import formats
from tests.emulator.assembly import HIGH, LOW
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import reader, writer


def _scale_reader(i, scaled):
    """Only the exponent of a scale counts."""
    read = reader(i.operands[-1], "f32") if scaled else lambda w: np.ones((1, 1), np.float32)
    return lambda w: (read(w).view(np.uint32) & 0x7F800000).view(np.float32)


@decodes(r"v_cvt(_scalef32)?(_pk)?_(f32|f16|bf16)_(fp8|bf8)")
def widen(i, scaled, two, result, kind):
    target, source = i.operands[:2]
    if not two and (scaled or result != "f32"):
        return None
    part = i.take("src0_sel", "DWORD")
    n = int(part[-1]) if part != "DWORD" else i.take("op_sel", [0])[0] if two else i.take("byte_sel", 0)
    first = 2 * (n or source.part == HIGH) if two else n
    values = formats.unpacked(np.arange(256, dtype=np.uint8), formats.torch_dtype(kind, i.chip))
    read, scale = reader(source._replace(part=None)), _scale_reader(i, scaled)

    def step(w):
        words, factor = read(w), scale(w)
        found = np.stack([values[words >> 8 * byte & 255] * factor for byte in range(first, first + 1 + bool(two))])
        w.set_words(target, found.view(np.uint32) if result == "f32" else formats.pair(*found, result))

    return step


def _narrowed(values, dtype, saturating):
    """What rounds past the largest number becomes that number if `saturating`, else infinity or, lacking that, NaN."""
    info = torch.finfo(dtype)
    half_step = 2.0 ** np.floor(np.log2(info.max)) * info.eps / 2
    odd = dtype != torch.float8_e4m3fn  # whether the largest number is, so that a tie rounds away from it
    beyond = np.abs(values) >= info.max + half_step if odd else np.abs(values) > info.max + half_step
    beyond &= np.isinf(values) | ~saturating
    overflow = values * np.inf if dtype == torch.float8_e5m2 else np.nan
    kept = np.where(beyond, overflow, np.clip(values, -info.max, info.max)).astype(np.float32)
    return torch.from_numpy(kept).to(dtype).view(torch.uint8).numpy().astype(np.uint16)


@decodes(r"v_cvt(_scalef32)?_pk_(fp8|bf8)_(f32|f16|bf16)")
def narrow(i, scaled, kind, source_kind):
    target, a, b = i.operands[:3]
    if source_kind != "f32":
        a, b = a._replace(part=LOW), a._replace(part=HIGH)
    high = i.take("op_sel", [0])[-1] or target.part == HIGH
    write = writer(target._replace(part=HIGH if high else LOW), "b16", i.chip)
    sources, scale = [reader(x, source_kind) for x in (a, b)], _scale_reader(i, scaled)
    dtype = formats.torch_dtype(kind, i.chip)

    def step(w):
        low, high = (np.broadcast_to(read(w) / scale(w), w.shape) for read in sources)
        write(w, _narrowed(low, dtype, w.saturating) | _narrowed(high, dtype, w.saturating) << 8)

    return step


@decodes(r"s_setreg_imm32_b32")
def set_saturation(i):
    """The mode bit FP16_OVFL. On a card it also has float16 results saturate, which is not modelled."""
    if not any(i.take(f"hwreg({name}, 23, 1)") for name in ("HW_REG_MODE", "HW_REG_WAVE_MODE")):
        return None
    return lambda w: np.copyto(w.saturating, bool(i.operands[0].value & 1), where=w.where_active)
