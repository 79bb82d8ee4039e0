"""The registers of a batch of waves, and the functions through which instructions read and write them.

A value has the shape (waves, lanes), or (waves, 1) in a scalar register, or (1, 1) as a constant. An instruction is
decoded once, into readers and writers, which then serve every batch.
"""

import numpy as np

from tests.emulator import formats
from tests.emulator.assembly import ACCUMULATORS, EXEC, LOW, SCALAR_REGISTERS, VCC, Operand
from tests.emulator.memory import Lds, Scratch

UNWRITTEN = 0xFFFFFFFF  # NaN in every float format, and an address in no tensor
EXEC_MASK, VCC_MASK = Operand("s", EXEC, 2), Operand("s", VCC, 2)


class Waves:
    """All the waves of some workgroups. An instruction acts on the `active` ones, in the lanes that are `on`."""

    def __init__(self, chip, groups, waves_per_group, memory, lds_bytes=0, scratch_bytes=0):
        self.count, self.waves_per_group = groups * waves_per_group, waves_per_group
        self.shape = (self.count, chip.lanes)
        self.lane = np.arange(chip.lanes)
        self.v = np.full((2 * ACCUMULATORS, *self.shape), UNWRITTEN, np.uint32)
        self.s = np.full((self.count, SCALAR_REGISTERS), UNWRITTEN, np.uint32)
        self.s_bytes = self.s.view(np.uint8)
        self.scc = np.zeros((self.count, 1), bool)
        self.saturating = np.zeros((self.count, 1), bool)
        self.memory = memory
        self.lds = Lds(groups, waves_per_group, lds_bytes)
        self.scratch = Scratch(self.shape, scratch_bytes)
        self.activate(np.ones(self.count, bool))

    def activate(self, waves):
        self.active = waves[:, None]
        self.where_active = True if waves.all() else self.active  # NumPy is quicker with no mask.
        self.follow_exec()

    def follow_exec(self):
        self.on = self.mask(EXEC) & self.active
        self.where_on = True if self.on.all() else self.on

    def mask(self, at):
        return np.unpackbits(self.s_bytes[:, 4 * at : 4 * at + len(self.lane) // 8], 1, bitorder="little").view(bool)

    def set_scc(self, values):
        np.copyto(self.scc, values, where=self.where_active)

    def words(self, x):
        """(registers, waves, lanes), or with one lane for scalar registers."""
        return self.v[x.at : x.at + x.count] if x.file == "v" else self.s[:, x.at : x.at + x.count].T[..., None]

    def set_words(self, x, words, where=None):
        """`where` replaces the lanes that are on."""
        if x.file == "v":
            np.copyto(self.words(x), words, where=self.where_on if where is None else where)
        elif x.file == "s":
            np.copyto(self.words(x), words, where=self.where_active)
            if x.at <= EXEC + 1 and x.at + x.count > EXEC:
                self.follow_exec()


def _constant_bits(x, kind):
    wide = formats.bits_of(kind) == 64
    if isinstance(x.value, float):
        as_float = kind if "f" in kind else "f64" if wide else "f16" if kind[1:] == "16" else "f32"
        value = int(formats.to_bits(np.array([x.value]), as_float)[0])
    else:
        value = x.value << 32 if kind == "f64" and 64 < x.value < 2**32 else x.value  # A literal is the high word.
    return np.array([[value % 2 ** (64 if wide else 32)]], np.uint64 if wide else np.uint32)


def _bits_reader(x, kind):
    at = x.at
    if x.file is None:
        bits = _constant_bits(x, kind)
        return lambda w: bits
    if formats.bits_of(kind) == 64 and x.count > 1:
        low, high = (_bits_reader(x.register(n), "b32") for n in (0, 1))
        return lambda w: high(w).astype(np.uint64) << 32 | low(w)
    return (lambda w: w.v[at]) if x.file == "v" else (lambda w: w.s[:, at : at + 1])


def reader(x, kind="b32"):
    """A function from waves to the operand's values. They may be a view of the register."""
    read, size = _bits_reader(x, kind), formats.bits_of(kind)
    unsigned, sign = formats.DTYPES[f"u{size}"], 1 << size - 1
    if size == 32 and x.file and not (x.part or x.absolute or x.negated):
        dtype = formats.DTYPES[kind]
        return read if dtype == unsigned else lambda w: read(w).view(dtype)

    def values(w):
        bits = read(w)
        if x.part:
            bits = bits << 32 - sum(x.part)
            bits = (bits.view(np.int32) if x.extended else bits) >> 32 - x.part[1]
        bits = bits.astype(unsigned, copy=False)
        bits = bits & sign - 1 if x.absolute else bits
        return formats.from_bits(bits ^ sign if x.negated else bits, kind)

    if x.file is None:
        constant = values(None)
        return lambda w: constant
    return values


def writer(x, kind, chip, keep_rest=None):
    """A function of (waves, values, where=None). By default a narrow result keeps the other bits, except on CDNA."""
    size, at = formats.bits_of(kind), x.at
    if keep_rest is None:
        keep_rest = x.part is not None or (x.file == "v" and not chip.cdna)
    part = x.part or (LOW if size == 16 else None)
    old = _bits_reader(x, "b32")

    if size == 32 and x.file == "v" and not part:
        dtype = formats.DTYPES[kind]
        return lambda w, values, where=None: np.copyto(
            w.v[at].view(dtype), values, casting="unsafe", where=w.where_on if where is None else where
        )

    def write(w, values, where=None):
        bits = formats.to_bits(values, kind)
        if size == 64:
            return w.set_words(x, np.stack([bits, bits >> 32]).astype(np.uint32), where)
        if part:
            field = np.uint32((1 << part[1]) - 1 << part[0])
            bits = bits.astype(np.uint32) << part[0] & field
            bits = bits | old(w) & ~field if keep_rest else bits
        w.set_words(x, bits, where)

    return write


def mask_reader(x):
    """A function from waves to a bool for each lane."""
    if x.file is None:
        bits = np.array([[x.value >> lane & 1 for lane in range(64)]], bool)
        return lambda w: bits[:, : len(w.lane)]
    return lambda w: w.mask(x.at)


def mask_writer(x, chip):
    """A function of (waves, bools). Lanes that are off get 0."""
    x = x._replace(count=chip.lanes // 32)
    return lambda w, bits: w.set_words(x, np.packbits(bits & w.on, 1, bitorder="little").view(np.uint32).T[..., None])
