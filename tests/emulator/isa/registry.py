"""Which function decodes which opcode. A decoder takes an `Instruction` and returns a function of `Waves`."""

import functools
import re

from tests.emulator.faults import Unknown

_DECODERS = []


def decodes(pattern):
    """The decoder also gets the pattern's groups. It may return None, to leave an opcode to the others."""

    def register(decoder):
        _DECODERS.append((re.compile(pattern), decoder))
        return decoder

    return register


@functools.cache
def _candidates(name):
    return [(decoder, found.groups()) for pattern, decoder in _DECODERS if (found := pattern.fullmatch(name))]


def step_of(instruction):
    for decoder, groups in _candidates(instruction.name):
        if step := decoder(instruction, *groups):
            if instruction.modifiers:
                raise Unknown(f"no model of the modifier {', '.join(instruction.modifiers)}")
            return step
    raise Unknown(f"no model of the opcode {instruction.name}")
