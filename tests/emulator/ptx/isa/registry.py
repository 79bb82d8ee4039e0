"""From an opcode to its model.

A decoder takes the instruction, its operands and the pattern's named groups, and gives a step: a function of the warps
and the lanes that are on. A step may write all lanes, since the others are put back. One that can wait is a generator.
"""

import functools
import re

from tests.emulator.faults import Unknown

_DECODERS = []


def decodes(pattern):
    """The pattern must match the whole opcode, so a modifier that nobody thought of is unknown. Dots are literal."""

    def register(decoder):
        _DECODERS.append((re.compile(pattern.replace(".", r"\.")), decoder))
        return decoder

    return register


@functools.cache
def _decoder(opcode):
    for pattern, decoder in _DECODERS:
        if match := pattern.fullmatch(opcode):
            return functools.partial(decoder, **match.groupdict())
    raise Unknown(f"no model of {opcode}")


def decode(instruction):
    return _decoder(instruction.opcode)(instruction, *instruction.operands())
