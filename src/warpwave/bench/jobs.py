"""How many processes may compile and run kernels beside this one."""

import os
import sys

import torch

from warpwave.runtime import container

MOST = 16
HOST_BYTES_A_JOB = 2 << 30


def that_fit(device: torch.device, gpu_bytes_a_job: int) -> int:
    """As many as there are spare cores and room for. This process keeps a core, and one job's share of the GPU."""
    if device.type != "cuda":
        return 0
    limits = [MOST, torch.cuda.mem_get_info(device)[0] // gpu_bytes_a_job - 1]
    if sys.platform == "linux":
        room = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, *container.rooms()])
        limits += [len(os.sched_getaffinity(0)) - 1, room // HOST_BYTES_A_JOB]
    else:
        limits.append((os.cpu_count() or 1) - 1)
    return max(0, min(limits))
