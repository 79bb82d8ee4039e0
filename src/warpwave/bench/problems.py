"""Combinations of card, torch and Triton that are known to go wrong, each with what to do."""

import dataclasses
import re
from collections.abc import Iterator

from warpwave.bench.survey import Setup
from warpwave.runtime import versions
from warpwave.runtime.target import Target

_GET_TORCH = "from https://pytorch.org/get-started/locally/"
_SLOW = "so attention runs on the slow reference backend"


def known_problems(setup: Setup) -> list[str]:
    of_cards = (problem for gpu in setup.gpus for problem in _of_card(gpu.target, setup))
    return list(dict.fromkeys([*_of_torch(setup), *_of_override(setup), *of_cards, *_of_triton(setup)]))


def _of_torch(setup: Setup) -> Iterator[str]:
    if setup.gpus:
        others = [index for index, gpu in enumerate(setup.gpus) if not gpu.integrated]
        if setup.build == "rocm" and others and len(others) < len(setup.gpus):
            shown = ",".join(map(str, others))
            yield (
                "torch sees the processor's integrated GPU beside the card, and may pick it or crash on it. "
                f"Set HIP_VISIBLE_DEVICES={shown}"
            )
        return
    # With both vendors' hardware, the AMD part is most often a processor's integrated GPU.
    if setup.nvidia_hardware and setup.build == "cuda":
        yield "torch cannot use the NVIDIA GPU. Check CUDA_VISIBLE_DEVICES, and that the driver suits its CUDA"
    elif setup.amd_hardware and setup.build == "rocm":
        if setup.amd_permitted:
            yield "torch cannot use the AMD GPU. Check the *_VISIBLE_DEVICES variables, and that rocminfo lists it"
        else:
            yield (
                "/dev/kfd cannot be opened. Join the render and video groups and log in again; "
                "give a container --device /dev/kfd --device /dev/dri"
            )
    elif setup.nvidia_hardware:
        yield f"this machine has an NVIDIA GPU, but torch is not a CUDA build. Install one {_GET_TORCH}"
    elif setup.amd_hardware:
        yield (
            f"this machine has an AMD GPU ({', '.join(setup.amd_hardware)}), but torch is a {setup.build.upper()} "
            f"build. Uninstall torch and triton, and install the ROCm build {_GET_TORCH}"
        )


def _of_override(setup: Setup) -> Iterator[str]:
    value = setup.environment.get("HSA_OVERRIDE_GFX_VERSION")
    if value is None or setup.build != "rocm":
        return
    parts = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", value)
    if not parts:
        yield f"HSA_OVERRIDE_GFX_VERSION is {value!r}, not a version such as 10.3.0, which hides the GPU. Unset it"
        return
    claimed = f"gfx{parts[1]}{int(parts[2]):x}{int(parts[3]):x}"
    if setup.amd_hardware and _family(claimed) not in map(_family, setup.amd_hardware):
        yield (
            f"HSA_OVERRIDE_GFX_VERSION={value} passes {', '.join(setup.amd_hardware)} off as {claimed}, whose "
            "instructions differ: expect faults, hangs or wrong results. Unset it"
        )


def _family(arch: str) -> str:
    """Cards of one family run each other's code."""
    if arch in ("gfx900", "gfx902", "gfx909", "gfx90c"):
        return "gfx900"
    return "gfx11" if arch.startswith("gfx11") else arch if arch.startswith("gfx90") else arch[:-1]


def _of_card(target: Target, setup: Setup) -> Iterator[str]:
    arch, triton = target.arch, target.triton
    built_for = [name.partition(":")[0] for name in setup.built_for]
    if target.vendor == "amd" and built_for and arch not in built_for and not any("generic" in x for x in built_for):
        sibling = next((name for name in built_for if _family(name) == _family(arch)), None)
        remedy = f"Install a build for {arch}"
        if sibling:
            remedy += f", or set HSA_OVERRIDE_GFX_VERSION={sibling[3:-2]}.{int(sibling[-2], 16)}.{int(sibling[-1], 16)}"
        yield f"this torch has no kernels for {arch}, and may fail with 'invalid device function'. {remedy}"
    if target.interpreted:
        yield "TRITON_INTERPRET is set, so kernels run on the CPU, very slowly. Unset it"
    elif dataclasses.replace(target, triton=versions.OLDEST).without_triton():  # The card is the cause.
        yield (
            f"{target.without_triton()}, {_SLOW}. "
            "No other Triton or setting changes that; WARPWAVE_BACKEND=reference silences the warning"
        )
    elif triton is None or triton < versions.OLDEST:
        yield (
            f"{target.without_triton()}, {_SLOW}. "
            f"Install a torch that brings Triton {versions.dotted(versions.OLDEST)} or later, {_GET_TORCH}"
        )
    elif arch.startswith("gfx103") and triton >= versions.FIRST_WITHOUT_RDNA2:
        first = versions.dotted(versions.FIRST_WITHOUT_RDNA2)
        yield (
            f"Triton {versions.dotted(triton)} does not compile for {arch}, {_SLOW}. "
            f"Install a torch whose Triton is older than {first}"
        )
    elif arch == "sm90" and triton > versions.NEWEST_WITH_HOPPER:
        yield (
            f"the hopper backend does not run on Triton {versions.dotted(triton)}, so the slower portable one does. "
            f"Install a torch whose Triton is {versions.dotted(versions.NEWEST_WITH_HOPPER)} or older"
        )


def _of_triton(setup: Setup) -> Iterator[str]:
    if len(setup.tritons) > 1:
        yield (
            f"{' and '.join(setup.tritons)} are installed over each other in one `triton` package. "
            "Uninstall them all, then install torch again, which brings the right one"
        )
    if not setup.can_build and any(not gpu.target.without_triton() for gpu in setup.gpus):
        yield (
            "Triton builds its launcher with a C compiler and Python.h, and one of them is missing. "
            "Install gcc and Python's development package (python3-dev or python3-devel)"
        )
