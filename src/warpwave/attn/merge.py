"""`merge`: joining the results of attending the same queries to separate sets of keys."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warpwave.attn.inputs import require_tensor
from warpwave.attn.problem import LAYOUTS

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """The output and LSE over all the keys, from those of each piece. Both are differentiable by both inputs.

    Args:
        outs: each piece's output, in `layout`: a list or tuple, or one tensor stacked on a first axis.
        lses: likewise each piece's LSE, as `attention` returns it: (B, H, Lq), or for "thd" (H, T).

    Returns:
        (out, lse). The output is contiguous, in the widest dtype of `outs`. The sums and the LSE are float32, or
        float64 if an input is. Where a piece's LSE is -inf it adds nothing, whatever its output holds, and gets zero
        gradients. Where every piece's is, the result is 0 and -inf.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}")
    lse_axes = "ht" if layout == "thd" else "bhs"
    outs, lses = _pieces("outs", outs, layout), _pieces("lses", lses, lse_axes)
    _check_pairs(outs, lses, layout, lse_axes)
    dtype = functools.reduce(torch.promote_types, [out.dtype for out in outs])
    wide = torch.float64 if torch.float64 in [x.dtype for x in (*outs, *lses)] else torch.float32

    weights, absent, lse = _weights(torch.stack([x.to(wide) for x in lses]))
    order = [0, *(1 + lse_axes.index(axis) for axis in layout[:-1])]
    weights, absent = (x.permute(order).unsqueeze(-1) for x in (weights, absent))
    # A piece at a time, and masked after the product: no output is widened whole, or copied for the backward.
    total = (outs[0] * weights[0]).masked_fill_(absent[0], 0)
    for i in range(1, len(outs)):
        total = total + (outs[i] * weights[i]).masked_fill_(absent[i], 0)
    return total.to(dtype).contiguous(), lse


def _weights(lses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each piece's share, where it has no keys, and the LSE of all. The masks stop NaN in the backward too."""
    absent = lses == -math.inf
    empty = absent.all(0)
    top = lses.detach().amax(0).masked_fill(empty, 0)
    masses = (lses.masked_fill(absent, -math.inf) - top).exp()
    mass = masses.sum(0).masked_fill(empty, 1)
    return (masses / mass).masked_fill(absent, 0), absent, (top + mass.log()).masked_fill(empty, -math.inf)


def _pieces(name: str, given: Sequence[Tensor] | Tensor, axes: str) -> Sequence[Tensor]:
    if isinstance(given, Tensor):
        if given.ndim != len(axes) + 1:
            raise ValueError(
                f"{name} is one tensor of shape {tuple(given.shape)}; it must be a list of pieces, "
                f"or have the axes (piece, {', '.join(axes)})"
            )
        given = given.unbind()
    elif not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, or one tensor, not {type(given).__name__}")
    if len(given) == 0:
        raise ValueError(f"{name} is empty; there must be at least one piece")
    for i, x in enumerate(given):
        require_tensor(f"{name}[{i}]", x)
        if x.dtype not in _DTYPES:
            raise ValueError(f"{name}[{i}] is {x.dtype}; it must be float16, bfloat16, float32 or float64")
        if x.ndim != len(axes):
            raise ValueError(f"{name}[{i}] has shape {tuple(x.shape)}; it must have the axes ({', '.join(axes)})")
    return given


def _check_pairs(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str, lse_axes: str) -> None:
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} pieces and lses has {len(lses)}; each output needs its LSE")
    shape, device = tuple(outs[0].shape), outs[0].device
    lse_shape = tuple([shape[layout.index(axis)] for axis in lse_axes])
    for name, pieces, right in (("outs", outs, shape), ("lses", lses, lse_shape)):
        for i, x in enumerate(pieces):
            if tuple(x.shape) != right:
                raise ValueError(
                    f"{name}[{i}] has shape {tuple(x.shape)}; it must be {right}, "
                    f"since outs[0] is {shape} and layout is {layout!r}"
                )
            if x.device != device:
                raise ValueError(f"{name}[{i}] is on {x.device}, but outs[0] is on {device}")
