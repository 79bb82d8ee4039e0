"""What the emulator raises. The message names the kernel and the instruction."""


class Fault(Exception):
    """A kernel did what none may."""


class OutOfBounds(Fault):
    """An access left its tensor, shared memory (the LDS) or the lane's scratch, or went through a null pointer."""


class Race(Fault):
    """Two accesses met, one of them writing, with no barrier or wait between; or lanes missed a barrier."""


class Deadlock(Fault):
    """Every warp that is left waits, and no copy is on its way."""


class Unknown(Fault):
    """An instruction, modifier or kind of argument that the emulator has no model of."""
