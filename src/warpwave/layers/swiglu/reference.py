"""SwiGLU in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import silu


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.tensor_split(2, -1)
    return silu(gate) * up
