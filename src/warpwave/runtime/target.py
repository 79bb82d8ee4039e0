"""What a device has, as plain facts that planning can use without torch."""

import dataclasses
import functools
from typing import TYPE_CHECKING

from warpwave.runtime import versions

if TYPE_CHECKING:
    import torch

# Shared memory (LDS) that one program may use. NVIDIA parts not listed have 99 KiB, AMD parts 64 KiB.
_SHARED_KIB = {"sm80": 163, "sm87": 163, "sm90": 227, "sm100": 227, "sm103": 227, "gfx950": 160}


@dataclasses.dataclass(frozen=True)
class Target:
    vendor: str  # "nvidia", "amd", or "" for a device that is neither
    arch: str  # "sm90", "gfx1100", or a torch device type such as "cpu"
    name: str
    units: int = 1  # multiprocessors or compute units
    l2_bytes: int = 1 << 22
    triton: tuple[int, int] | None = None  # None if Triton is missing
    interpreted: bool = False

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.arch, 99 if self.vendor == "nvidia" else 64)

    @property
    def takes_ptx(self) -> bool:
        return self.vendor == "nvidia" and not self.interpreted

    def without_triton(self) -> str | None:
        """Why Triton kernels cannot run here, or None if they can."""
        if not self.vendor and not (self.interpreted and self.arch == "cpu"):
            return f"the tensors are on {self.arch}; Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
        if self.triton is None:
            return "Triton is not installed"
        if self.triton < versions.OLDEST:
            return f"Triton {versions.dotted(self.triton)} is older than {versions.dotted(versions.OLDEST)}"
        if self.vendor == "nvidia" and int(self.arch[2:]) < 80:
            return f"{self.arch} is older than sm80"
        if self.vendor == "amd" and not self.arch.startswith(("gfx103", "gfx11", "gfx12", "gfx90a", "gfx94", "gfx95")):
            return f"{self.arch} is neither RDNA2 or later nor CDNA2 or later"
        if self.arch.startswith("gfx103") and self.triton >= versions.FIRST_WITHOUT_RDNA2:
            return f"Triton {versions.dotted(self.triton)} no longer compiles for {self.arch}"
        return None


@functools.cache
def target_of(device: "torch.device") -> Target:
    """Describe a torch device. For a CPU this imports Triton only if its interpreter is asked for."""
    import torch

    interpreted = versions.interpreting()
    if device.type != "cuda":
        triton = versions.installed() if interpreted else None
        return Target("", device.type, device.type, triton=triton, interpreted=interpreted)
    gpu = torch.cuda.get_device_properties(device)
    vendor, arch = (
        ("amd", gpu.gcnArchName.split(":")[0]) if torch.version.hip else ("nvidia", f"sm{gpu.major}{gpu.minor}")
    )
    return Target(
        vendor, arch, gpu.name, gpu.multi_processor_count, gpu.L2_cache_size, versions.installed(), interpreted
    )
