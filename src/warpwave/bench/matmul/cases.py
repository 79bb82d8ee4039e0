"""The shapes, seeded 4-bit matrices of them, and the right answers."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

GROUP = 128
DTYPE = torch.bfloat16
MODELS = {"8b": (4096, 1024, 14336), "70b": (8192, 1024, 28672)}  # The widths of the model, of its keys and of its MLP.
OUTPUTS_AT_ONCE = 4096
RUN = 128  # outputs of one row that are judged together


class Shape(NamedTuple):
    model: str
    projection: str
    outputs: int
    inputs: int

    @property
    def bytes(self) -> int:
        """The codes, and 4 bytes a group."""
        return self.outputs * (self.inputs // 2 + 4 * (self.inputs // GROUP))

    @property
    def dense_bytes(self) -> int:
        return self.outputs * self.inputs * DTYPE.itemsize

    @property
    def label(self) -> str:
        return f"{self.model} {self.projection}, {self.outputs} x {self.inputs}"

    def facts(self) -> dict[str, Any]:
        return self._asdict() | {"bits": 4, "group_size": GROUP, "dtype": "bfloat16", "bytes": self.bytes}


def shapes_of(models: Iterable[str]) -> Iterator[Shape]:
    for model in models:
        width, keys, mlp = MODELS[model]
        yield Shape(model, "qkv", width + 2 * keys, width)
        yield Shape(model, "o", width, width)
        yield Shape(model, "gate-up", 2 * mlp, width)
        yield Shape(model, "down", width, mlp)


class Matrix:
    """`W = (codes - zeros) * scales`, held plainly, so that the answers owe nothing to any packed form."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._generator = generator = torch.Generator(device).manual_seed(0)
        self.codes, self.zeros = (
            torch.randint(16, (shape.outputs, width), generator=generator, device=device, dtype=torch.uint8)
            for width in (shape.inputs, shape.inputs // GROUP)
        )
        self.scales = torch.rand(self.zeros.shape, generator=generator, device=device).add_(0.5).div_(256).to(DTYPE)
        # With act-order, the columns of both W and x come in this order, which leaves the product as it is.
        self.shuffle = torch.randperm(shape.inputs, generator=generator, device=device)

    def normal(self, rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, generator=self._generator, device=self.device, dtype=DTYPE)

    def pieces(self) -> Iterator[Tensor]:
        """W in float32, which is exact, some outputs at a time."""
        split = (x.split(OUTPUTS_AT_ONCE) for x in (self.codes, self.zeros, self.scales))
        for codes, zeros, scales in zip(*split, strict=True):
            yield codes.unflatten(1, (-1, GROUP)).float().sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1)

    def product(self, x: Tensor) -> Tensor:
        """`x @ W.T` in float32."""
        wide = x.float()
        return torch.cat([wide @ piece.T for piece in self.pieces()], 1)

    def gradient(self, grad: Tensor) -> Tensor:
        """`grad @ W` in float32."""
        total = grad.new_zeros(len(grad), self.shape.inputs, dtype=torch.float32)
        for some, piece in zip(grad.split(OUTPUTS_AT_ONCE, 1), self.pieces(), strict=True):
            total.addmm_(some.float(), piece)
        return total


def run_error(got: Tensor, want: Tensor) -> float:
    """The largest |got - want| / |want| over runs of one row's outputs; infinite if `got` is not finite."""
    error, size = (x.reshape(-1, RUN).norm(dim=1) for x in (got.reshape(want.shape) - want, want))
    worst = (error / size).max().item()
    return math.inf if math.isnan(worst) else worst
