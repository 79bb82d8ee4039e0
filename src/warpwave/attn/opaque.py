"""A call that Dynamo leaves untraced. Apart from `autograd`, since importing this loads Dynamo, which takes seconds."""

from typing import Any

import torch
from torch import Tensor

from warpwave.attn import ops
from warpwave.attn.autograd import Constants, Transformed


@torch.compiler.allow_in_graph
def transformed(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Traced, the Function would be reduced to the bare op, whose derivative `torch.func` does not see."""
    indices, options, extras = ops.unpack(rest)
    return Transformed.apply(q, k, v, Constants(options, rest[-2:]), *indices, *extras)
