"""The emulator as a queue of the launch layer."""

import contextlib

import torch

from tests.emulator.dispatch import dispatch
from tests.emulator.faults import Fault
from warpwave.runtime import offline, queues


class Emulator:
    """Like a GPU's queue, it compiles a launch at its first call, and runs that kernel at every call."""

    def __init__(self, target, edit=None):
        self.target, self.edit = target, edit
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
                dispatch(compiled, (launch.grid,), launch.arguments(buffers), self.edit)

        return run

    def _loaded(self, compiled):
        needed, limit = compiled.metadata.shared, self.target.shared_bytes
        if needed > limit:
            raise Fault(f"{compiled.name} needs {needed} bytes of LDS, and {self.target.arch} has {limit}")
        self.kernels.append(compiled)
        return compiled


@contextlib.contextmanager
def emulating(arch, edit=None):
    """Inside, ops on CPU tensors run the assembly that they would run on `arch`. For `edit`, see `dispatch`."""
    if not arch.startswith("gfx"):
        raise ValueError(f"only AMD targets, such as gfx1100, can be emulated; got {arch!r}")
    with offline.compiling_for(arch) as compiler:
        emulator = Emulator(compiler.target, edit)
        with queues.standing_in(torch.device("cpu"), emulator):
            yield emulator
