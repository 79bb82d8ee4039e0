"""What JAX's default device has."""

import functools

import jax

from warpwave.runtime import versions
from warpwave.runtime.target import Target

# JAX does not tell the size of the L2 cache, which only orders the tiles. A family has that of its usual card.
_L2_MIB = {"sm80": 40, "sm86": 6, "sm89": 48, "sm90": 50, "sm100": 126, "sm103": 126, "sm120": 48, "gfx90a": 8}


@functools.cache
def current() -> Target:
    device, interpreted = jax.local_devices()[0], versions.interpreting()
    if device.platform != "gpu" or interpreted:
        name = "cpu" if interpreted else device.platform
        return Target("", name, name, triton=versions.installed() if interpreted else None, interpreted=interpreted)
    capability = str(device.compute_capability)
    amd = capability.startswith("gfx")
    vendor, arch = ("amd", capability.split(":")[0]) if amd else ("nvidia", "sm" + capability.replace(".", ""))
    l2_bytes = _L2_MIB.get(arch, 4) << 20
    return Target(vendor, arch, device.device_kind, device.core_count, l2_bytes, versions.installed())


def launches_hopper() -> bool:
    """Whether jaxlib can hand a kernel TMA descriptors."""
    from jaxlib import gpu_triton

    return hasattr(gpu_triton, "create_tma_descriptor_parameter")
