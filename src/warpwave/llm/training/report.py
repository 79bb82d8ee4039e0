"""What a fine-tuning run measured."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Report:
    """Losses are mean cross-entropies, in nats a predicted token. `str()` gives the summary the command prints."""

    losses: tuple[float, ...]  # of each step's rows, before its update
    loss_before: float  # on the held-out text
    loss_after: float
    tokens_per_second: float  # of training steps, less padding; the first, which compiles, counts only if alone
    peak_memory: int  # bytes, in the process that needed most
    backend: str  # ours that ran, joined by "+" if several did; or "sdpa" or "eager"
    output: Path

    def __str__(self) -> str:
        return (
            f"held-out loss  {self.loss_before:.4f} before, {self.loss_after:.4f} after\n"
            f"speed          {self.tokens_per_second:,.0f} tokens a second\n"
            f"peak memory    {self.peak_memory / 2**30:.2f} GiB\n"
            f"backend        {self.backend}\n"
            f"adapter        {self.output}"
        )


def peak_memory(device: torch.device) -> int:
    """Bytes at the peak: of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil  # PEFT depends on it.

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
