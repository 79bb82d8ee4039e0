"""The check that comes before any measurement: every element of the output and of the three gradients."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, Protocol

import torch

from warpwave.bench.cases import Case, Inputs
from warpwave.bench.results import Result, one_line
from warpwave.bench.runners import Call, Runner

TOLERANCE = 0.02  # Rounding in bf16 gives about 0.004. One wrong row in a tile gives about 0.12.
TILE_ROWS = 64
SCORES_AT_ONCE = 1 << 26


class Owned(Protocol):
    @property
    def ours(self) -> bool: ...


def expected(case: Case, inputs: Inputs, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    """Out, dq, dk and dv as (tokens, heads, dim), worked out in `dtype` one block of one head's rows at a time."""
    flat = [x.flatten(0, -3) for x in inputs]
    results = [torch.zeros_like(x, dtype=dtype) for x in flat]
    scale, group = case.dim**-0.5, case.heads // (case.kv_heads or case.heads)
    for (start, end), head in product(pairwise(case.offsets), range(case.heads)):
        heads = (head, head // group, head // group, head)
        q, k, v, grad_out = (x[start:end, h].to(dtype) for x, h in zip(flat, heads, strict=True))
        dq, dk, dv, out = (x[start:end, h] for x, h in zip(results, heads, strict=True))
        position = torch.arange(end - start, device=q.device)
        block = max(1, SCORES_AT_ONCE // (end - start))
        for first in range(0, end - start, block):
            rows, keys = slice(first, first + block), slice(first + block if case.causal else None)
            s = (q[rows] * scale) @ k[keys].T
            if case.causal:
                s[:, rows].masked_fill_(position[rows] > position[rows, None], -math.inf)
            p = s.softmax(-1)
            out[rows] = p @ v[keys]
            ds = (grad_out[rows] @ v[keys].T).sub_((grad_out[rows] * out[rows]).sum(-1, keepdim=True)).mul_(p)
            dq[rows] = ds @ k[keys] * scale
            dk[keys] += ds.T @ q[rows] * scale
            dv[keys] += p.T @ grad_out[rows]
    return [results[3], *results[:3]]


def tile_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest |got - want| / |want| over tiles of one head's rows; infinite if `got` is not finite.

    A norm over the whole tensor would hide one bad tile among thousands of good ones.
    """
    tokens, heads, _ = want.shape
    tiles = max(1, tokens // TILE_ROWS)
    tile = torch.arange(tokens, device=want.device) * tiles // tokens
    error, size = (
        want.new_zeros(tiles, heads).index_add_(0, tile, x.square().sum(-1))
        for x in (got.reshape(want.shape) - want, want)
    )
    worst = (error / size).max().sqrt().item()
    return math.inf if math.isnan(worst) else worst


def admit(
    runner: Runner,
    case: Any,
    inputs: Inputs,
    want: Sequence[torch.Tensor] | Callable[[], Sequence[torch.Tensor]],
    *,
    inference: bool = False,
    sample: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach,
) -> tuple[Call | None, Result]:
    """Run once and compare with `want`. The call is returned only if it is right, so nothing else can be timed.

    With `inference`, the forward is also checked with gradients off, where it may take another path.
    If `want` covers only the `sample` of each result, the rest must still be finite.
    """
    # SDPA gives its reason for refusing in warnings, and raises only "No available kernel".
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            call = runner.bind(case, inputs)
            errors = _errors(call, want() if callable(want) else want, inference, sample)
        except Exception as error:
            return None, refusal(runner, error, *warned_reasons(() if runner.ours else warned))
    result = verdict(runner.ours, *max(errors.items(), key=lambda item: item[1]))
    return (call, replace(result, default=call.default)) if result.status == "ok" else (None, result)


def verdict(ours: bool, name: str, worst: float, tolerance: float = TOLERANCE) -> Result:
    """Of a runner whose largest error is `worst`, in the tensor called `name`."""
    if worst > tolerance:
        how = "is not finite" if math.isinf(worst) else f"is off by {worst:.2g}, and {tolerance} is allowed"
        return Result(ours, "wrong", reason=f"{name} {how}")
    return Result(ours, error=worst)


def warned_reasons(warned: Iterable[warnings.WarningMessage]) -> list[str]:
    return [str(warning.message).partition(" (Triggered internally")[0] for warning in warned]


def refusal(runner: Owned, error: Exception, *details: str) -> Result:
    """A peer may be missing for any reason; a backend of ours may only decline, and anything else is a failure."""
    if isinstance(error, NotImplementedError):
        return Result(runner.ours, "skipped", reason=one_line(str(error)))
    reason = one_line(" ".join([f"{type(error).__name__}: {error}", *details]))
    return Result(runner.ours, "failed" if runner.ours else "skipped", reason=reason)


def _errors(
    call: Call, want: Sequence[torch.Tensor], inference: bool, sample: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, float]:
    with call.context():
        results = dict(zip(("out", "dq", "dk", "dv"), call.forward_backward(), strict=True))
        if inference:
            with torch.no_grad():
                results["out without gradients"] = call.forward()
    errors = {}
    for (name, got), right in zip(results.items(), (*want, want[0]), strict=False):
        rows_first = (got.transpose(1, 2) if call.heads_first else got).detach()
        errors[name] = tile_error(sample(rows_first), right) if rows_first.isfinite().all() else math.inf
        # The allocator hands this memory to the next runner, which must not find the answer already in it.
        got.detach().fill_(math.nan)
    return errors
