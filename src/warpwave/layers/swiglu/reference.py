"""SwiGLU in plain PyTorch."""

from torch import Tensor
from torch.nn import functional


def swiglu(gate: Tensor, up: Tensor | None = None, gelu: bool = False) -> Tensor:
    if up is None:
        gate, up = gate.tensor_split(2, -1)
    return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up
