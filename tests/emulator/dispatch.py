"""Starting a compiled kernel as the driver and the hardware would: its arguments, and the registers it begins with."""

import functools
import math
import struct

import numpy as np
import torch

from tests.emulator.arguments import packed, passed
from tests.emulator.assembly import TTMP, Chip
from tests.emulator.isa.addressing import PRIVATE
from tests.emulator.memory import Tensors
from tests.emulator.program import Program
from tests.emulator.waves import Waves

_LANES_IN_A_BATCH = 4096  # Enough to hide what an instruction costs in Python, and few enough to stay in the cache.
_program = functools.lru_cache(maxsize=32)(Program)


def _argument_block(compiled, listing, arguments, grid, memory):
    block = torch.zeros(listing.settings["kernarg_size"] + 64, dtype=torch.uint8)  # A wide load may overrun the last.
    slots = [slot for slot in listing.arguments if not slot.kind.startswith("hidden_")]
    # Triton appends two pointers to scratch buffers of its own, which stay null.
    for leaf, slot in zip(passed(compiled, arguments), slots[:-2], strict=True):
        value = packed(compiled, *leaf, memory)
        assert len(value) == slot.size, f"{leaf[0]} is a {leaf[2]}, but has {slot.size} bytes"
        struct.pack_into(f"{slot.size}s", block.numpy(), slot.offset, value)
    threads = (compiled.metadata.num_warps * compiled.metadata.warp_size, 1, 1)
    hidden = {f"hidden_block_count_{axis}": ("I", n) for axis, n in zip("xyz", grid, strict=True)}
    hidden |= {f"hidden_group_size_{axis}": ("H", n) for axis, n in zip("xyz", threads, strict=True)}
    for slot in listing.arguments:
        if slot.kind in hidden:
            struct.pack_into(hidden[slot.kind][0], block.numpy(), slot.offset, hidden[slot.kind][1])
    return memory.add("the arguments", block)


def _user_registers(settings, arguments):
    """Pointers that no kernel of ours should follow are null. Code that preloads its arguments can also load them."""
    fields = {
        "private_segment_buffer": [0, 0, 0xFFFFFFFF, PRIVATE],
        "dispatch_ptr": [0, 0],
        "queue_ptr": [0, 0],
        "kernarg_segment_ptr": [arguments & 0xFFFFFFFF, arguments >> 32],
        "dispatch_id": [0, 0],
        "flat_scratch_init": [0, 0],
    }
    return [word for name, words in fields.items() if settings.get(f"user_sgpr_{name}") for word in words]


def _start(w, program, user, ids):
    """`ids` holds x, y and z for each workgroup."""
    settings, wave = program.listing.settings, np.arange(w.count) % w.waves_per_group
    x, y, z = (axis.repeat(w.waves_per_group) for axis in ids)
    w.s[:, : len(user)] = user
    w.v[0] = wave[:, None] * len(w.lane) + w.lane
    if program.chip.arch.startswith("gfx10"):  # Later chips pack y and z into v0.
        w.v[1 : 1 + settings["system_vgpr_workitem_id"]] = 0
    if program.chip.arch.startswith("gfx12"):
        w.s[:, TTMP + 7], w.s[:, TTMP + 8], w.s[:, TTMP + 9] = y | z << 16, wave << 25, x
        return
    system = [n for n, axis in zip((x, y, z), "xyz", strict=True) if settings[f"system_sgpr_workgroup_id_{axis}"]]
    system += [0] * settings.get("system_sgpr_private_segment_wavefront_offset", 0)
    for at, values in enumerate(system, settings["user_sgpr_count"]):
        w.s[:, at] = values


def dispatch(compiled, grid, arguments, edit=None):
    """Run a kernel that Triton compiled, on CPU tensors. `arguments` has a value for every parameter.

    `edit`, a function of the kernel's name and assembly, gives the assembly to run in its place.
    """
    metadata, text, grid = compiled.metadata, compiled.asm["amdgcn"], (*grid, 1, 1)[:3]
    program = _program(edit(compiled.name, text) if edit else text, Chip(metadata.target.arch), compiled.name)
    assert program.chip.lanes == metadata.warp_size
    memory, settings = Tensors(), program.listing.settings
    user = _user_registers(settings, _argument_block(compiled, program.listing, arguments, grid, memory))
    lds_bytes = metadata.shared + settings["group_segment_fixed_size"]
    total, batch = math.prod(grid), _LANES_IN_A_BATCH // (metadata.num_warps * metadata.warp_size)
    for first in range(0, total, batch):
        groups = np.arange(first, min(first + batch, total))
        w = Waves(
            program.chip, len(groups), metadata.num_warps, memory, lds_bytes, settings["private_segment_fixed_size"]
        )
        _start(w, program, user, np.unravel_index(groups, grid, order="F"))
        program.run(w)
