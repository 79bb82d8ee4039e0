"""From bias and softmax types to what `attention` takes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")


def scoring(
    bias_type: str, bias: Tensor | None, slopes: Tensor | None, scale: float, softcap: float, q: Tensor
) -> tuple[float, float | None, Tensor | None, Callable[..., Any] | None]:
    """The scale, cap, slopes and score function that go with the bias. A `softcap` of 0 is none."""
    if bias_type not in BIAS_TYPES:
        raise ValueError(f"core_attention_bias_type is {bias_type!r}; it must be one of {', '.join(BIAS_TYPES)}")
    if (bias is not None) != bias_type.endswith("scale_bias"):
        wanted = "a tensor" if bias is None else "None"
        raise ValueError(f"core_attention_bias must be {wanted} for core_attention_bias_type {bias_type!r}")
    if slopes is not None and bias_type != "alibi":
        raise ValueError(f"alibi_slopes needs core_attention_bias_type 'alibi', not {bias_type!r}")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be finite and positive, or 0 for none")
    if bias_type == "alibi" and slopes is None:
        slopes = for_each_head("slopes", q)
    if bias_type == "pre_scale_bias":  # It goes inside the scale and the cap. Applying those last saves a copy of it.
        return 1.0, None, None, _scaled_and_capped(scale, softcap)
    return scale, softcap or None, slopes, None


def _scaled_and_capped(scale: float, softcap: float) -> Callable[..., Any]:
    def finish(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return softcap * torch.tanh(score * (scale / softcap)) if softcap else score * scale

    return finish


def for_each_head(what: str, q: Tensor) -> Tensor:
    """The default ALiBi "slopes", or "zeros". They are no buffers, which `.to(dtype)` would round."""
    make = _made if torch.compiler.is_compiling() or type(q) is not Tensor else _kept
    return make(what, int(q.shape[-2]), q.device)


def _made(what: str, heads: int, device: torch.device) -> Tensor:
    # A geometric series for the largest power of two; further heads take every other term of the next one's.
    whole = 1 << (heads.bit_length() - 1)
    steps = [h + 1 if h < whole else h - whole + 0.5 for h in range(heads)]
    values = [2 ** (-8 * step / whole) if what == "slopes" else 0.0 for step in steps]
    return torch.tensor(values, dtype=torch.float32, device=device)


@functools.cache
def _kept(what: str, heads: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # A later call may save it for a backward.
        return _made(what, heads, device)
