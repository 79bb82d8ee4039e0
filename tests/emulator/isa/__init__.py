"""What each instruction does. Most new opcodes are one line of a table in `operations`."""

import functools
import re

from tests.emulator.assembly import Instruction
from tests.emulator.isa import atomics, fp8, lanes, matrix, packed, scalar, transfers, vector  # noqa: F401
from tests.emulator.isa.registry import step_of

# Waits, hints and cache control. Here every access is complete, and seen by all, as soon as it is issued.
_IDLE = re.compile(
    r"(s_(nop|sleep|wait\w+|delay_alu|clause|setprio|set_inst_prefetch_distance|inst_prefetch|barrier_signal)"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)|s_setreg_b32 hwreg\(HW_REG_FLAT_SCR_(LO|HI)\),"
    r"|v_nop|buffer_(gl[01]_inv|inv|invl2|wbl2|wbinvl1(_vol)?)|global_(inv|wb))( |$)"
)


@functools.lru_cache(maxsize=2**16)
def decode(line, chip):
    """A function of `Waves` that does what the line does, or None if that is nothing. Not for control flow."""
    if _IDLE.match(line):
        return None
    first, *second = (Instruction(text, chip) for text in line.split("::"))
    return _dual(first, *second) if second else step_of(first)


def _dual(first, second):
    """Both halves read before either writes."""
    run_first, run_second, at = step_of(first), step_of(second), first.operands[0].at
    clash = any(x.file == "v" and x.at == at for x in second.operands)

    def step(w):
        if not clash:
            run_first(w)
            return run_second(w)
        old = w.v[at].copy()
        run_first(w)
        new, w.v[at] = w.v[at].copy(), old
        run_second(w)
        w.v[at] = new

    return step
