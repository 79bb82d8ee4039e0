"""A call that Dynamo leaves untraced. Apart from `ops`, since importing this loads Dynamo, which takes seconds."""

from typing import Any

import torch

from warpwave.quant.ops import Transformed


@torch.compiler.allow_in_graph
def transformed(*args: Any) -> Any:
    """Traced, the Function would be reduced to the bare op, whose derivative `torch.func` does not see."""
    return Transformed.apply(*args)
