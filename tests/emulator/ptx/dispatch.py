"""Starting a compiled kernel as Triton's launcher and the driver would."""

import functools
import itertools
import struct

import numpy as np
import torch

from tests.emulator.arguments import packed, passed
from tests.emulator.faults import Fault
from tests.emulator.memory import Tensors
from tests.emulator.ptx.block import Block
from tests.emulator.ptx.program import Program
from tests.emulator.ptx.shared import BASE
from tests.emulator.ptx.tensor_map import TensorMap

_PARAMETERS = 2**24  # the address of the first: in no tensor, and within the 32 bits that some compilers give it
_program = functools.lru_cache(maxsize=32)(Program)


class Launch:
    """What all programs see."""

    def __init__(self, compiled, listing, arguments):
        self.warps, self.shared_bytes = listing.settings["reqntid"] // 32, compiled.metadata.shared
        if 32 * self.warps * listing.settings.get("maxnreg", 0) > 2**16:
            raise Fault(f"{compiled.name} needs more registers than a multiprocessor has")
        self.memory, self.parameters, self.maps, self.addresses = Tensors(), {}, {}, {"global_smem": BASE}
        self.addresses |= listing.locals
        for name, data in listing.constants.items():
            self.addresses[name] = self.memory.add(name, torch.tensor([*data], dtype=torch.uint8))
        # Triton appends two pointers to scratch buffers of its own, which stay null.
        values = [*self._values(compiled, arguments), bytes(8), bytes(8)]
        for n, ((name, size), value) in enumerate(zip(listing.parameters, values, strict=True)):
            self.addresses[name] = _PARAMETERS + 128 * n
            if isinstance(value, TensorMap):
                self.maps[self.addresses[name]] = value
            else:
                assert len(value) == size, f"{name} has {size} bytes, and was given {len(value)}"
                self.parameters[name] = np.frombuffer(value, np.uint8)

    def _values(self, compiled, arguments):
        metas = iter(compiled.metadata.tensordesc_meta or ())
        for name, path, kind, value in passed(compiled, arguments):
            if kind.startswith("tensordesc"):
                yield TensorMap(name, value, next(metas), self.memory)
                yield from (struct.pack("I", n % 2**32) for n in value.shape)
                yield from (struct.pack("q", n) for n in value.strides)
            else:
                yield packed(compiled, name, path, kind, value, self.memory)


def dispatch(compiled, grid, arguments, edit, draw):
    """Run a kernel on CPU tensors, a program at a time. `draw`, a `random.Random`, orders programs and warps.

    `edit`, if not None, is a function of the kernel's name and PTX that gives the PTX to run in its place.
    """
    text, grid = compiled.asm["ptx"], (*grid, 1, 1)[:3]
    program = _program(edit(compiled.name, text) if edit else text)
    launch = Launch(compiled, program.listing, arguments)
    constants = launch.addresses | {f"%nctaid.{axis}": n for axis, n in zip("xyz", grid, strict=True)}
    places = list(itertools.product(*map(range, grid)))
    for place in draw.sample(places, len(places)):
        own = {f"%ctaid.{axis}": n for axis, n in zip("xyz", place, strict=True)}
        try:
            with np.errstate(all="ignore"):
                Block(program, launch, constants | own, draw).run()
        except Fault as fault:
            raise type(fault)(f"{compiled.name} on sm90, program {place[0]}, {fault}") from None
