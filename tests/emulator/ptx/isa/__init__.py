"""The instructions. Importing a family registers it."""

from tests.emulator.ptx.isa import conversions, copies, floats, integers, lanes, matrix, sync, transfers
from tests.emulator.ptx.isa.registry import decode

__all__ = ["conversions", "copies", "decode", "floats", "integers", "lanes", "matrix", "sync", "transfers"]
