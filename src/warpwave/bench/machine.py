"""The hardware and the software that a result belongs to."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import warpwave
from warpwave.runtime.target import target_of


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Plain values for JSON, with None for what is absent. Nothing here identifies the machine or its user."""
    triton = _triton_distribution()
    machine = dict.fromkeys(("gpu", "vendor", "arch", "memory_gib", "driver")) | {
        "warpwave": warpwave.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn": torch.backends.cudnn.version() if torch.version.cuda and device.type == "cuda" else None,
        "triton": triton.version if triton else None,
        "triton_distribution": triton.name if triton else None,
    }
    if device.type == "cuda":
        target, memory = target_of(device), torch.cuda.get_device_properties(device).total_memory
        machine.update(gpu=target.name, vendor=target.vendor, arch=target.arch)
        machine.update(memory_gib=round(memory / 2**30, 1), driver=_driver_version())
    return machine


def _triton_distribution() -> metadata.Distribution | None:
    """Whichever distribution installed `triton`: ROCm and nightly builds of torch each use a name of their own."""
    for distribution in metadata.distributions():
        if "triton" in (distribution.name or "") and any(f.parts[0] == "triton" for f in distribution.files or ()):
            return distribution
    return None


def _driver_version() -> str | None:
    try:
        if torch.version.hip:
            return Path("/sys/module/amdgpu/version").read_text().strip()
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None  # Containers often lack both.
