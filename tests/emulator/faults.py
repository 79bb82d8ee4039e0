"""What the emulator raises. The message names the kernel and the instruction."""


class Fault(Exception):
    """A kernel did what none may."""


class OutOfBounds(Fault):
    """An access left its tensor, the LDS or the lane's scratch memory, or went through a null pointer."""


class Race(Fault):
    """Two waves met at a byte of the LDS, one of them writing, with no barrier between; or lanes missed one."""


class Unknown(Fault):
    """An instruction, modifier or kind of argument that the emulator has no model of."""
