"""Scales as PyTorch's ops take them."""

from typing import Any

from torch import Tensor


def scale_of(scale: Any) -> Any:
    """A constant scalar tensor is read, which waits for its device as the originals do. `attention` judges the rest."""
    return float(scale) if isinstance(scale, Tensor) and scale.ndim == 0 and not scale.requires_grad else scale
