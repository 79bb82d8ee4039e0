"""What a layer holds, and what its forward and its backward allocate beyond their results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpwave.bench.check import verdict
from warpwave.bench.matmul.cases import Matrix, Shape, run_error
from warpwave.bench.matmul.runners import Runner
from warpwave.bench.meter import Meter
from warpwave.bench.results import Result


class Trial(NamedTuple):
    x: Tensor
    grad: Tensor
    out: Tensor  # This and the next are the right answers.
    dx: Tensor


def limits(shape: Shape) -> dict[str, int]:
    return {"held": shape.bytes, "forward": shape.dense_bytes, "backward": shape.dense_bytes}


def trial(matrix: Matrix, rows: int) -> Trial:
    x, grad = (matrix.normal(rows, width) for width in (matrix.shape.inputs, matrix.shape.outputs))
    return Trial(x, grad, matrix.product(x), matrix.gradient(grad))


def measure(meter: Meter, matrix: Matrix, runner: Runner, trials: Sequence[Trial]) -> dict[str, Result]:
    """Each of `limits` as a share of that limit: the most over the trials."""
    layer, sizes, errors = runner.load(matrix), [], []
    for x, grad, out, dx in trials:
        x = runner.ordered(matrix, x).detach().requires_grad_()
        _passes(meter, layer, x, grad)  # The first call takes the BLAS library's workspace, which all layers share.
        (got_out, forward), (got_dx, backward) = _passes(meter, layer, x, grad)
        errors += [("out", run_error(got_out.detach(), out)), ("dx", run_error(got_dx, runner.ordered(matrix, dx)))]
        sizes.append({"held": _held(layer), "forward": forward, "backward": backward})
    result = verdict(True, *max(errors, key=lambda error: error[1]))
    return {
        name: replace(result, value=max(size[name] for size in sizes) / limit) if result.status == "ok" else result
        for name, limit in limits(matrix.shape).items()
    }


def _passes(meter: Meter, layer: nn.Module, x: Tensor, grad: Tensor) -> tuple[tuple[Tensor, int], tuple[Tensor, int]]:
    forward = _with_scratch(meter, lambda: layer(x))
    return forward, _with_scratch(meter, lambda: torch.autograd.grad(forward[0], x, grad)[0])


def _with_scratch(meter: Meter, work: Callable[[], Tensor]) -> tuple[Tensor, int]:
    made: list[Tensor] = []
    before, peak = meter.memory_bytes(lambda: made.append(work()))
    return made[0], peak - before - made[0].nbytes


def _held(layer: nn.Module) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in (*layer.buffers(), *layer.parameters()))
