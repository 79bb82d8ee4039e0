"""Compiling for any GPU on a machine that has none, and reading what the compiler made."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from warpwave.runtime import queues, versions
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target


@dataclasses.dataclass(frozen=True)
class Report:
    """What one kernel costs."""

    name: str
    registers: int
    spilled_bytes: int  # of each thread
    shared_bytes: int
    assembly: str = dataclasses.field(repr=False)


class Compiler:
    """A queue that compiles its launches and runs nothing. To Triton it is the driver."""

    def __init__(self, arch: str) -> None:
        if not re.fullmatch(r"sm\d{2,3}|gfx[0-9a-f]{3,4}", arch):
            raise ValueError(f"target {arch!r} is not an architecture such as sm90 or gfx1100")
        vendor = "amd" if arch.startswith("gfx") else "nvidia"
        self.target = Target(vendor, arch, arch, units=128, triton=versions.installed())
        self.kernels: list[Any] = []

    def stream(self) -> int:
        return 0

    def bind(self, launch: Launch) -> Callable[..., None]:
        return lambda stream, *buffers: self.kernels.append(launch.compile(buffers, self.target))

    def reports(self) -> list[Report]:
        return [(_amd_report if self.target.vendor == "amd" else _nvidia_report)(kernel) for kernel in self.kernels]

    def get_current_device(self) -> str:
        return self.target.arch  # Each kernel keeps one cache for each "device".

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        arch = self.target.arch
        if self.target.vendor == "amd":
            return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
        return GPUTarget("cuda", int(arch[2:]), 32)


@contextlib.contextmanager
def compiling_for(arch: str) -> Iterator[Compiler]:
    """Inside, ops on CPU tensors compile the kernels they would launch on `arch` and leave their results unwritten."""
    if versions.interpreting():
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1")
    compiler, active = Compiler(arch), driver._active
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
    spilled = 4 * _number(r"\.vgpr_spill_count", text)
    return Report(kernel.name, _number(r"\.vgpr_count", text), spilled, kernel.metadata.shared, text)


def _nvidia_report(kernel: Any) -> Report:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True)
    return Report(kernel.name, _number("REG", usage), _number("STACK", usage), kernel.metadata.shared, text)
