"""The bytes of the tensors that a call makes."""

import torch


def peak_bytes(call, device):
    return _measured(call, device)[0]


def held_bytes(call, device):
    """Those still alive after it."""
    return _measured(call, device)[1]


def _measured(call, device):
    if device == "cuda":
        call()  # BLAS keeps the workspace that it makes at its first call.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    totals = torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    return int(totals.max()), int(totals[-1])
