"""Reading AMD assembly and NVIDIA SASS as text: opcodes, loops and matrix instructions."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

_AMD_OPCODE = re.compile(r"\s+((?:[sv]|ds|buffer|global|flat|scratch)_\w+)")
_AMD_BLOCK = re.compile(r"\.L(BB\d+_\d+):|; %bb\.\d+:")
_SASS_OPCODE = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_MATRIX = re.compile(r"v_(?:wmma|mfma)_|H?[HQI]G?MMA|UTC\w*MMA")


def opcodes(text: str) -> list[str]:
    found = (_AMD_OPCODE.match(line) or _SASS_OPCODE.match(line) for line in text.splitlines())
    return [match[1] for match in found if match]


def is_matrix(opcode: str) -> bool:
    return _MATRIX.match(opcode) is not None


def commonest_matrix(codes: Iterable[str]) -> str | None:
    return next((code for code, _ in Counter(filter(is_matrix, codes)).most_common(1)), None)


def matrix_flops(codes: Iterable[str]) -> int:
    """What one wave's WMMA and MFMA instructions compute."""
    shapes = (re.search(r"(\d+)x(\d+)x(\d+)", code) for code in codes if is_matrix(code))
    return sum(2 * math.prod(map(int, shape.groups())) for shape in shapes if shape)


def amd_loops(text: str) -> list[list[str]]:
    """The opcodes of each loop, less those of the loops inside it. LLVM's comments tell where each block belongs."""
    loops: dict[str, list[str]] = defaultdict(list)
    label = loop = None
    for line in text.splitlines():
        if block := _AMD_BLOCK.match(line):
            label, loop = block[1], None
        if member := re.search(r"in Loop: Header=(BB\d+_\d+)", line):
            loop = member[1]
        elif "Loop Header" in line:
            loop = label
        elif loop and (opcode := _AMD_OPCODE.match(line)):
            loops[loop].append(opcode[1])
    return list(loops.values())


def sass_loops(text: str) -> list[list[str]]:
    """The opcodes from each label to the nearest later branch back to it that spans a matrix instruction, if any does.

    A wait on a barrier retries in code placed at the kernel's end, and the branch back from there closes no loop.
    A loop around one that multiplies is left out: it holds that one's first and last turns too, where they are peeled.
    """
    codes: list[str] = []
    labels: dict[str, int] = {}
    loops: dict[str, list[str]] = {}
    multiplying = -1  # where the latest loop with a matrix instruction begins
    for line in text.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(codes)
        elif opcode := _SASS_OPCODE.match(line):
            codes.append(opcode[1])
            back = re.search(r"BRA.*`\((\.L_x_\d+)\)", line)
            retried = codes[-2:-1] == ["BRA"] and any(code.startswith("SYNCS") for code in codes[-4:])
            if back and not retried and labels.get(back[1], -1) > multiplying:
                loops[back[1]] = codes[labels[back[1]] :]
                if any(map(is_matrix, loops[back[1]])):
                    multiplying = labels[back[1]]
    return list(loops.values())
