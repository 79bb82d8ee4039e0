"""Run by test_hip.py: make calls through our GPU queue and Triton's real HIP driver, over the runtime in hip_stub.c.

For each launch it prints what reached the runtime, beside what the call meant and what the kernel's metadata asks for.
"""

import ctypes
import json
import os
import re
import struct
import sys

import torch
from triton.backends.amd.driver import HIPDriver
from triton.runtime import driver

import warpwave as ww
from tests.runtime import stubs
from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import Tiles
from warpwave.runtime import queues, versions
from warpwave.runtime.target import Target

STREAM = 0x7F12_3456_7890
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_uint
ON_LAUNCH = ctypes.CFUNCTYPE(None, _POINTER, _COUNT, _COUNT, _COUNT, _POINTER, ctypes.POINTER(_POINTER))


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def packed(value):
    if isinstance(value, torch.Tensor):
        return struct.pack("<Q", value.data_ptr())
    return struct.pack("<f" if isinstance(value, float) else "<i" if -(2**31) <= value < 2**31 else "<q", value)


class Card(queues._Gpu):
    def __init__(self, target):
        super().__init__(target, 0)
        self.launches = []

    def bind(self, launch):
        bound = super().bind(launch)

        def run(stream, *buffers):
            kernel = launch.compile(buffers, self.target)
            text = kernel.asm["amdgcn"]
            self.sizes = [int(size) for size in re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", text)]
            self.received = None
            bound(stream, *buffers)
            meant = {
                "function": kernel.function,
                "grid": launch.grid,
                "threads": int(re.search(r"\.max_flat_workgroup_size: +(\d+)", text)[1]),
                "shared": kernel.metadata.shared,
                "stream": STREAM,
                # Triton adds two pointers to scratch memory, which we never use.
                "arguments": [packed(x).hex() for x in leaves((*buffers, *launch.operands))] + ["00" * 8] * 2,
            }
            wave_size = int(re.search(r"\.wavefront_size: +(\d+)", text)[1])
            self.launches.append({"name": kernel.name, "wave": wave_size, "meant": meant, "received": self.received})

        return run

    def receive(self, function, grid, threads, shared, stream, arguments):
        self.received = {"function": function, "grid": grid, "threads": threads, "shared": shared, "stream": stream}
        self.received["arguments"] = [ctypes.string_at(arguments[i], size).hex() for i, size in enumerate(self.sizes)]


def plain():
    """The second call reuses the first one's kernel, with a real LSE where that had a null one."""
    x = torch.ones(1, 32, 1, 16, dtype=torch.float16)
    ww.attention(x, x, x)
    ww.attention(x, x, x, return_lse=True)


def decode():
    q, cache = torch.ones(2, 1, 2, 16, dtype=torch.float16), torch.zeros(40, 16, 1, 16).to(torch.float8_e4m3fn)
    table, new = torch.arange(40).view(2, 20), q[:, :, :1]
    ww.cached_attention(q, cache, cache.clone(), torch.tensor([300, 5]), k=new, v=new, page_table=table, k_scale=0.3)


def everything():
    q, k = (torch.ones(2, 40, heads, 16, dtype=torch.float16, requires_grad=True) for heads in (4, 2))
    table, angles, far = torch.ones(81, requires_grad=True)[1:], torch.ones(40, 8), -(2**40)
    out = ww.attention(
        q, k, k,
        causal=True,
        seqs=ww.Sequences(lengths=torch.tensor([40, 7])),
        rotary=ww.Rotary(angles, angles),
        dropout=0.3,
        sinks=torch.ones(4),
        score_mod=lambda s, b, h, i, j: s * 0.3 + table[i + j] * (i + far < j),
        mask=ww.block_mask(lambda b, h, i, j: (i + j) % 3 < 2, None, None, 40, 40, device="cpu"),
    )  # fmt: skip
    out.backward(torch.ones_like(out))


def main(arch, calls):
    card = Card(Target("amd", arch, arch, triton=versions.installed()))
    runtime, callback = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"]), ON_LAUNCH(card.receive)
    (ctypes.c_char * 64).in_dll(runtime, "arch").value = f"{arch}:xnack-".encode()
    ctypes.c_int.in_dll(runtime, "wave_size").value = card.target.wave_size
    ctypes.c_int.in_dll(runtime, "shared_bytes").value = card.target.shared_bytes
    _POINTER.in_dll(runtime, "on_launch").value = ctypes.cast(callback, _POINTER).value
    stubs.pretend_to_have_a_gpu(STREAM)
    driver.set_active(HIPDriver())
    small = dict.fromkeys(("forward", "dq", "dkdv"), Tiles(32, 32, 2, 1))
    with queues.standing_in(torch.device("cpu"), card), pinned(small):
        for name in calls:
            {"plain": plain, "decode": decode, "everything": everything}[name]()
    print(json.dumps(card.launches))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
