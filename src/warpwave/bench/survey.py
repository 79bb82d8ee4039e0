"""What `warpwave doctor` learns of the machine: the GPUs as torch and the kernel see them, and the Tritons."""

import dataclasses
import os
import shutil
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from warpwave.runtime.target import Target, target_of

ROOT = Path("/")
_PREFIXES = ("WARPWAVE_", "TRITON_", "HSA_", "AMDGCN_", "AMD_SERIALIZE_", "PYTORCH_ROCM_", "TORCH_ROCM_")
_SUFFIXES = ("_VISIBLE_DEVICES", "_ALLOC_CONF", "_LAUNCH_BLOCKING")
_SECRETS = ("TOKEN", "SECRET", "PASSWORD", "KEY", "USER", "URL", "HOST")


class Gpu(NamedTuple):
    target: Target
    memory_bytes: int
    wave: int
    integrated: bool = False


@dataclasses.dataclass(frozen=True)
class Setup:
    build: str  # of torch: "cuda", "rocm" or "cpu"
    gpus: tuple[Gpu, ...] = ()  # those that torch sees
    current: int = 0
    built_for: tuple[str, ...] = ()  # the architectures that torch has kernels for
    amd_hardware: tuple[str, ...] = ()  # architectures by the kernel's driver, which no override changes
    amd_permitted: bool = True  # whether this process may open that driver
    nvidia_hardware: bool = False
    tritons: tuple[str, ...] = ()  # the distributions that installed `triton`
    can_build: bool = True  # whether there is a C compiler, and Python's headers
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


def survey() -> Setup:
    gpus = tuple(map(_gpu, range(torch.cuda.device_count()))) if torch.cuda.is_available() else ()
    return Setup(
        build="rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu",
        gpus=gpus,
        current=torch.cuda.current_device() if gpus else 0,
        built_for=tuple(torch.cuda.get_arch_list()) if gpus else (),
        amd_hardware=_amd_hardware(),
        amd_permitted=os.access(ROOT / "dev/kfd", os.R_OK | os.W_OK),
        nvidia_hardware=(ROOT / "dev/nvidiactl").exists(),
        tritons=_tritons(),
        can_build=_can_build(),
        environment={
            name: "(set)" if "/" in value or "\\" in value or any(word in name for word in _SECRETS) else value
            for name, value in sorted(os.environ.items())
            if name.startswith(_PREFIXES) or name.endswith(_SUFFIXES)
        },
    )


def _gpu(index: int) -> Gpu:
    device = torch.device("cuda", index)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(target_of(device), properties.total_memory, properties.warp_size, bool(properties.is_integrated))


def _amd_hardware() -> tuple[str, ...]:
    found = []
    for node in sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        try:
            words = node.read_text().split()
            version = int(words[words.index("gfx_target_version") + 1])
        except (OSError, ValueError):  # A container hides the cards that it was not given.
            continue
        if version:  # A CPU is a node too. 90010 is gfx90a.
            found.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return tuple(found)


def _tritons() -> tuple[str, ...]:
    """Those that share the first one's folder. One that is further down the path is only hidden, which does no harm."""
    named = (x for x in metadata.distributions() if "triton" in (x.name or ""))
    found = [x for x in named if any(file.parts == ("triton", "__init__.py") for file in x.files or ())]
    return tuple(dict.fromkeys(f"{x.name} {x.version}" for x in found if x.locate_file("") == found[0].locate_file("")))


def _can_build() -> bool:
    if os.name == "nt":  # Triton for Windows brings a compiler.
        return True
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # As Triton does, for Debian.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists()
