"""PyTorch's allocator on one GPU: what it holds, the most that it held, and a cap on it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import cuda

from warpwave.bench.generate.subject import release


@dataclass(frozen=True)
class Card:
    device: torch.device

    def empty(self) -> None:
        """Give back what earlier models held."""
        if cuda.is_initialized():
            torch._C._cuda_clearCublasWorkspaces()  # One of them may pin a far larger block.
        release()

    def room(self) -> int:
        """The most that the allocator could hold, given other programs and any cap."""
        free, total = cuda.mem_get_info(self.device)
        allowed = int(total * cuda.get_per_process_memory_fraction(self.device))
        return min(free + cuda.memory_reserved(self.device), allowed)

    @contextlib.contextmanager
    def capped(self, size: int) -> Iterator[None]:
        """Past `size` bytes reserved, an allocation raises. A lower cap that is already set stays."""
        earlier, total = cuda.get_per_process_memory_fraction(self.device), cuda.mem_get_info(self.device)[1]
        cuda.set_per_process_memory_fraction(min(size / total, earlier), self.device)
        try:
            yield
        finally:
            cuda.set_per_process_memory_fraction(earlier, self.device)

    def allocated(self) -> int:
        return cuda.memory_allocated(self.device)

    def forget_peaks(self) -> None:
        cuda.reset_peak_memory_stats(self.device)

    def peak_allocated(self) -> int:
        return cuda.max_memory_allocated(self.device)

    def peak_reserved(self) -> int:
        return cuda.max_memory_reserved(self.device)


def is_out_of_memory(error: Exception) -> bool:
    """On a card that is really full, the driver or the BLAS may be refused before PyTorch's allocator is."""
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "STATUS_ALLOC_FAILED" in text
