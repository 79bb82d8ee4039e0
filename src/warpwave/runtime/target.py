"""What a device has, as plain facts that planning can use without torch."""

import dataclasses
import functools
import re
from typing import TYPE_CHECKING, Any

from warpwave.runtime import versions

if TYPE_CHECKING:
    import torch

# Shared memory (LDS) that one program may use, by family. AMD parts not listed have 64 KiB.
_SHARED_KIB = {"sm80": 163, "sm86": 99, "sm90": 227, "sm100": 227, "sm120": 99, "gfx950": 160}
_NVIDIA_FAMILIES = {"sm80": "sm8[07]", "sm86": r"sm8\d", "sm90": "sm90", "sm100": r"sm1[01]\d"}
_AMD_SERVED = re.compile(r"gfx(103[0-6]|110[0-3]|115[0-3]|120[01]|90a|942|950)")
_AMD_REFUSED_BY_TRITON = re.compile(r"gfx([6-8]\d\d|90[0249c]|94[01])")


def nvidia_family(arch: str) -> str:
    """The target with the shared memory and the matrix instructions of `arch`. An unknown one is taken for an sm120."""
    return next((name for name, members in _NVIDIA_FAMILIES.items() if re.fullmatch(members, arch)), "sm120")


@dataclasses.dataclass(frozen=True)
class Target:
    vendor: str  # "nvidia", "amd", or "" for a device that is neither
    arch: str  # "sm90", "gfx1100", or a torch device type such as "cpu"
    name: str
    units: int = 1  # of four SIMDs each: multiprocessors, CDNA's compute units, or RDNA's workgroup processors
    l2_bytes: int = 1 << 22
    triton: tuple[int, int] | None = None  # None if Triton is missing
    interpreted: bool = False

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(nvidia_family(self.arch) if self.vendor == "nvidia" else self.arch, 64)

    @property
    def tensor_columns(self) -> int:
        """Of tensor memory, where sm100's matrix instructions keep their sums."""
        return 512 if self.vendor == "nvidia" and nvidia_family(self.arch) == "sm100" else 0

    @property
    def wave_size(self) -> int:
        """Threads in a warp. RDNA can run 64 too, but Triton never asks it to."""
        return 64 if self.arch.startswith("gfx9") else 32

    def most_programs(self, warps: int) -> int:
        """In one launch. HIP counts a grid in threads, with 32 bits."""
        return (2**32 - 1) // (warps * self.wave_size) if self.vendor == "amd" else 2**31 - 1

    @property
    def takes_ptx(self) -> bool:
        return self.vendor == "nvidia" and not self.interpreted

    @property
    def starts_early(self) -> bool:
        """Whether a launch may start while the one before it ends, and wait for that by itself."""
        return self.takes_ptx and int(self.arch[2:]) >= 90

    def for_triton(self) -> Any:
        """As its compiler names a GPU."""
        from triton.backends.compiler import GPUTarget

        if self.vendor == "amd":
            return GPUTarget("hip", self.arch, self.wave_size)
        return GPUTarget("cuda", int(self.arch[2:]), self.wave_size)

    def without_triton(self) -> str | None:
        """Why Triton kernels cannot run here, or None if they can."""
        if not self.vendor and not (self.interpreted and self.arch == "cpu"):
            return f"the tensors are on {self.arch}; Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
        if reason := self._unserved():  # First, since installing another Triton would not help.
            return reason
        if self.triton is None:
            return "Triton is not installed"
        if self.triton < versions.OLDEST:
            return f"Triton {versions.dotted(self.triton)} is older than {versions.dotted(versions.OLDEST)}"
        if self.arch.startswith("gfx103") and self.triton >= versions.FIRST_WITHOUT_RDNA2:
            first = versions.dotted(versions.FIRST_WITHOUT_RDNA2)
            return f"Triton {versions.dotted(self.triton)} no longer compiles for {self.arch}; those before {first} do"
        return None

    def _unserved(self) -> str | None:
        if self.vendor == "nvidia" and int(self.arch[2:]) < 80:
            return f"{self.arch} is older than sm80, and Triton uses no tensor cores on it"
        if self.vendor != "amd" or _AMD_SERVED.fullmatch(self.arch):
            return None
        if _AMD_REFUSED_BY_TRITON.fullmatch(self.arch):
            return f"Triton does not compile for {self.arch}"
        if self.arch == "gfx906" and self.triton is not None and self.triton < versions.FIRST_WITH_GFX906:
            return f"Triton {versions.dotted(self.triton)} does not compile for gfx906"
        if self.arch.startswith("gfx101"):
            return f"{self.arch} is RDNA1, which has no matrix instructions and which some Triton releases fail on"
        return f"warpwave's kernels have not been checked on {self.arch}, only on RDNA2 to 4 and CDNA2 to 4"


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
    l2_bytes = gpu.L2_cache_size or Target.l2_bytes  # HIP may report 0.
    return Target(
        vendor, arch, gpu.name or arch, gpu.multi_processor_count, l2_bytes, versions.installed(), interpreted
    )
