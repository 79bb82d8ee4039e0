"""Asking the vendor's BLAS for sums in float32."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from warpwave.layers.autocast import without_autocast

_REDUCTIONS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}
_setting = threading.RLock()


@contextlib.contextmanager
def summing_in_float32(x: Tensor) -> Iterator[None]:
    """PyTorch lets cuBLAS add its own splits in 16 bits, and only a process-wide setting forbids that.

    Gradients and autocast are off inside.
    """
    name, settings = _REDUCTIONS.get(x.dtype), torch.backends.cuda.matmul
    with torch.no_grad(), without_autocast(x.device), _setting:
        loose = name if name is not None and getattr(settings, name) else None
        if loose:
            setattr(settings, loose, False)
        try:
            yield
        finally:
            if loose:
                setattr(settings, loose, True)
