"""Compiling for any GPU on a machine that has none, and reading what the compiler made."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from warpwave.runtime import assembly, queues, versions
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target


@dataclasses.dataclass(frozen=True)
class Report:
    """What one kernel costs."""

    name: str
    registers: int
    spilled_bytes: int  # of each thread
    shared_bytes: int
    warps: int
    stages: int
    assembly: str = dataclasses.field(repr=False)
    loops: list[list[str]] = dataclasses.field(repr=False)  # the opcodes of each
    narrow_atomics: bool = False  # on 16-bit values; on most AMD targets only the IR shows that
    tensor_columns: int = 0

    @functools.cached_property
    def opcodes(self) -> list[str]:
        return assembly.opcodes(self.assembly)

    @property
    def matrix(self) -> str | None:
        return assembly.commonest_matrix(self.opcodes)

    @functools.cached_property
    def loop(self) -> list[str]:
        """The loop that does the work: the shortest of those with the most arithmetic, since the others mask too."""
        counted = assembly.is_matrix if self.matrix else re.compile(r"v_(dual_)?(dot2|fma)|v_pk_fma|FFMA").match
        work = [sum(1 for code in loop if counted(code)) for loop in self.loops]
        return min((x for x, n in zip(self.loops, work, strict=True) if n >= 0.75 * max(work)), key=len, default=[])

    @property
    def atomics(self) -> set[str]:
        """On global memory. ATOMS is on shared memory, where sm100 keeps its list of free tensor memory."""
        return {code for code in self.opcodes if re.match(r"\w+_atomic_|ATOM(?!S)|RED\b|REDG", code)}


class Compiler:
    """A queue that compiles its launches and runs nothing. To Triton it is the driver."""

    def __init__(self, arch: str, only: Collection[str] | None = None) -> None:
        if not re.fullmatch(r"sm\d{2,3}|gfx[0-9a-f]{3,4}", arch):
            raise ValueError(f"target {arch!r} is not an architecture such as sm90 or gfx1100")
        vendor = "amd" if arch.startswith("gfx") else "nvidia"
        self.target = Target(vendor, arch, arch, units=128, triton=versions.installed())
        self.kernels: list[Any] = []
        self._only = only

    def stream(self) -> int:
        return 0

    def bind(self, launch: Launch) -> Callable[..., None]:
        if self._only is not None and launch.kernel.__name__ not in self._only:
            return lambda stream, *buffers: None
        return lambda stream, *buffers: self.kernels.append(launch.compile(buffers, self.target))

    def reports(self) -> list[Report]:
        """One for each distinct kernel."""
        distinct = {id(kernel): kernel for kernel in self.kernels}.values()
        return [(_amd_report if self.target.vendor == "amd" else _nvidia_report)(kernel) for kernel in distinct]

    def get_current_device(self) -> str:
        return self.target.arch  # Each kernel keeps one cache for each "device".

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target.for_triton()


@contextlib.contextmanager
def compiling_for(arch: str, only: Collection[str] | None = None) -> Iterator[Compiler]:
    """Inside, ops on CPU tensors compile the kernels they would launch on `arch` and leave their results unwritten.

    With `only`, kernels of other names are passed over.
    """
    if versions.interpreting():
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1")
    compiler, active = Compiler(arch, only), driver._active
    driver.set_active(compiler)
    try:
        with queues.standing_in(torch.device("cpu"), compiler):
            yield compiler
    finally:
        driver.set_active(active)


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern + r":\s*(\d+)", text)
    assert found, f"the compiler's output has no {pattern}"
    return int(found[1])


def _amd_report(kernel: Any) -> Report:
    text = kernel.asm["amdgcn"]
    spilled = _number(r"\.private_segment_fixed_size", text)
    return _report(kernel, _number(r"\.vgpr_count", text), spilled, text, assembly.amd_loops(text))


def _nvidia_report(kernel: Any) -> Report:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True)
    return _report(kernel, _number("REG", usage), _number("STACK", usage), text, assembly.sass_loops(text))


def _report(kernel: Any, registers: int, spilled: int, text: str, loops: list[list[str]]) -> Report:
    made, narrow = kernel.metadata, re.search(r"atomic_(rmw|cas) .*\b\d*x?(b?f16|i16)\b", kernel.asm["ttgir"])
    sizes = (registers, spilled, made.shared, made.num_warps, made.num_stages)
    return Report(kernel.name, *sizes, text, loops, bool(narrow), getattr(made, "tmem_size", None) or 0)
