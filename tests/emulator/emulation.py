"""The emulator as a queue of the launch layer."""

import contextlib
import dataclasses
import functools
import random

import torch

from tests.emulator.dispatch import dispatch
from tests.emulator.faults import Fault
from tests.emulator.ptx.dispatch import dispatch as dispatch_ptx
from warpwave.runtime import offline, queues


class Emulator:
    """Like a GPU's queue, it compiles a launch at its first call, and runs that kernel at every call."""

    def __init__(self, target, edit=None, seed=0):
        self.target, self.edit = target, edit
        self.dispatch = (
            dispatch if target.vendor == "amd" else functools.partial(dispatch_ptx, draw=random.Random(seed))
        )
        self.kernels = []  # as compiled, one for each launch that has run

    def stream(self):
        return 0

    def bind(self, launch):
        compiled = None

        def run(stream, *buffers):
            nonlocal compiled
            if compiled is None:
                compiled = self._loaded(launch.compile(buffers, self.target))
            # What runs on a GPU is no business of torch's modes, autocast or tracing.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.dispatch(compiled, (launch.grid,), launch.arguments(buffers), self.edit)

        return run

    def _loaded(self, compiled):
        needed, limit = compiled.metadata.shared, self.target.shared_bytes
        if needed > limit:
            raise Fault(f"{compiled.name} needs {needed} bytes of shared memory, and {self.target.arch} has {limit}")
        self.kernels.append(compiled)
        return compiled


@contextlib.contextmanager
def emulating(arch, edit=None, seed=0, units=None):
    """Inside, ops on CPU tensors run the assembly that they would run on `arch`. For `edit`, see `dispatch`.

    On sm90, `seed` orders the programs, warps and copies. With few `units`, a persistent program takes many tiles.
    """
    if not arch.startswith("gfx") and arch != "sm90":
        raise ValueError(f"only sm90 and AMD targets, such as gfx1100, can be emulated; got {arch!r}")
    with offline.compiling_for(arch) as compiler:
        emulator = Emulator(dataclasses.replace(compiler.target, units=units or compiler.target.units), edit, seed)
        with queues.standing_in(torch.device("cpu"), emulator):
            yield emulator
