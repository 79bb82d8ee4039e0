"""Reading the assembly text that LLVM prints for an AMD GPU."""

import dataclasses
import functools
import re
from typing import NamedTuple

# Where the named scalar registers lie in our register file, and the accumulators in the vector one.
FLAT_SCRATCH, VCC, TTMP, M0, EXEC = 128, 106, 108, 125, 126
SCALAR_REGISTERS, ACCUMULATORS = 130, 256

_FILES = {"v": ("v", 0), "a": ("v", ACCUMULATORS), "s": ("s", 0), "ttmp": ("s", TTMP)}
_PAIRS = {"vcc": VCC, "exec": EXEC, "flat_scratch": FLAT_SCRATCH}
_WORD = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)")
# A branch too far for 16 bits is spelt as arithmetic on the program counter, in registers that are dead afterwards.
_FAR_BRANCH = re.compile(r"s_getpc_b64 .*?\((\.L\w+)-\.Lpost_getpc\d+\).*?s_setpc_b64 \S+", re.DOTALL)


class Chip(NamedTuple):
    arch: str

    @property
    def cdna(self):
        return self.arch.startswith("gfx9")

    @property
    def lanes(self):
        return 64 if self.cdna else 32


class Operand(NamedTuple):
    file: str | None  # "v", "s", or None for a constant. `null` and `off` are the constant 0.
    at: int = 0
    count: int = 1
    value: int | float = 0
    part: tuple[int, int] | None = None  # (first bit, bits) of the register
    negated: bool = False
    absolute: bool = False
    extended: bool = False  # the part keeps its sign

    def register(self, n):
        return self._replace(at=self.at + n, count=1)


LOW, HIGH = (0, 16), (16, 16)


@functools.cache
def operand(word):
    """The operand that a word names, or None if it is a modifier or a label."""
    if _NUMBER.fullmatch(word):
        return Operand(None, value=float(word) if "." in word else int(word, 0))
    if word in ("null", "off"):
        return Operand(None)
    if word == "m0":
        return Operand("s", M0)
    if found := _REGISTER.fullmatch(word):
        file, base = _FILES[found[1]]
        first, last = int(found[2] or found[3]), int(found[2] or found[4])
        return Operand(file, base + first, last - first + 1, part={"l": LOW, "h": HIGH}.get(found[5]))
    if found := re.fullmatch(r"(vcc|exec|flat_scratch)(_lo|_hi)?", word):
        return Operand("s", _PAIRS[found[1]] + (found[2] == "_hi"), 1 if found[2] else 2)
    for pattern, field in ((r"-(.+)|neg\((.+)\)", "negated"), (r"\|(.+)\|", "absolute"), (r"sext\((.+)\)", "extended")):
        if (found := re.fullmatch(pattern, word)) and (inner := operand(found[found.lastindex])):
            return inner._replace(**{field: True})
    return None


def _setting(text):
    if re.fullmatch(r"\[[\d,]+\]", text):
        return [int(n) for n in text[1:-1].split(",")]
    return int(text, 0) if _NUMBER.fullmatch(text) else text or True


class Instruction:
    """One instruction. Whoever decodes it takes the modifiers it understands, and none may be left."""

    def __init__(self, text, chip):
        self.chip = chip
        spelling, *words = _WORD.findall(text)
        # The encoding, and the marks that newer chips add to an old operation, do not change its meaning.
        self.name = re.sub(r"_(e32|e64|dpp|sdwa|nc|num|dual)(?![a-z0-9])", "", spelling)
        self.operands = [x for word in words if (x := operand(word))]
        pairs = (word.partition(":") for word in words if not operand(word))
        self.modifiers = {name: _setting(value) for name, _, value in pairs}

    def take(self, name, default=None):
        return self.modifiers.pop(name, default)


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # "global_buffer", "by_value", or a hidden one such as "hidden_block_count_x"


@dataclasses.dataclass(frozen=True)
class Listing:
    lines: list[str]
    labels: dict[str, int]  # the line that follows each
    settings: dict[str, int]  # the .amdhsa_ directives
    arguments: list[Argument]


def parse(text):
    code, _, rest = text.partition(".amdhsa_kernel")
    lines, labels = [], {}
    for line in _FAR_BRANCH.sub(r"s_branch \1", code).splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", rest)}
    arguments = re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", rest)
    return Listing(lines, labels, settings, [Argument(int(at), int(size), kind) for at, size, kind in arguments])
