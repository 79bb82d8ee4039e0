"""Calling a torch function on Paddle's tensors, under Paddle's settings."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import paddle
import torch
from paddle.base import core, framework
from paddle.jit.marker import force_dynamic
from paddle.jit.sot.utils import no_eval_frame

from warpwave.compat.paddle._dropout import draw_seed, seeded
from warpwave.compat.paddle._gradients import needs_gradient, recorded
from warpwave.compat.paddle._sharing import ascending, on_paddles_stream, require_shareable, to_paddle, to_torch

_P = ParamSpec("_P")
_R = TypeVar("_R")
_CAST = (paddle.float32, paddle.float16, paddle.bfloat16)
_DETERMINISTIC = "FLAGS_cudnn_deterministic"  # Only GPU builds have it.


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`to_static` breaks its graph at the function, and keeps its tracer out of everything below."""
    return force_dynamic(functools.wraps(function)(no_eval_frame(function)))


def call(
    function: Callable[..., torch.Tensor],
    operands: dict[str, Any],
    others: dict[str, Any],
    dropout: float,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
) -> Any:
    """`function(*operands, *others, dropout=, deterministic=)` on torch tensors. AMP casts the operands alone."""
    if not paddle.in_dynamic_mode():
        raise NotImplementedError("attention runs in dynamic mode, and cannot be put in a static graph")
    for name, x in (operands | others).items():
        require_shareable(name, x)
    inputs = [ascending(x) for x in (*operands.values(), *others.values())]
    if dtype := _amp_dtype():
        inputs[: len(operands)] = [x.astype(dtype) if x.dtype in _CAST else x for x in inputs[: len(operands)]]
    place = inputs[0].place
    deterministic = place.is_gpu_place() and paddle.get_flags(_DETERMINISTIC)[_DETERMINISTIC]

    def run(*shared: torch.Tensor) -> torch.Tensor:
        if not dropout:
            return function(*shared, deterministic=deterministic)
        with seeded(shared[0].device, draw_seed(place, fixed_seed_offset, rng_name)):
            return function(*shared, dropout=dropout, deterministic=deterministic)

    with on_paddles_stream(place):
        if not needs_gradient(inputs):
            return to_paddle(run(*map(to_torch, inputs)))
        tracer = framework._dygraph_tracer()
        level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0  # AMP would cast the views that are taken.
        try:
            return recorded(run, inputs)
        finally:
            tracer._amp_level = level


def require_constant(name: str, scale: Any) -> None:
    if isinstance(scale, paddle.Tensor) and needs_gradient([scale]):
        raise NotImplementedError(f"{name} would get no gradient; multiply the query by it, and pass 1")


def _amp_dtype() -> str | None:
    """What `auto_cast` makes of the inputs of Paddle's own "flash_attn" op."""
    tracer = framework._dygraph_tracer()
    if tracer._amp_level == core.AmpLevel.O0:
        return None
    return "float32" if "flash_attn" in tracer._get_amp_op_list()[1] else tracer._amp_dtype
