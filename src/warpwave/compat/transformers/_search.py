"""Find spans by probing a mask function, for `torch.compile`, which cannot look inside a closure."""

from collections.abc import Callable

import torch

# Seven rounds reach 2**28 keys, the kernels' limit. A fixed count lets one graph serve every length.
_RADIX = 16
_STEPS = [_RADIX**power for power in range(6, -1, -1)]


def around_own_key(
    mask_function: Callable, batch: int, own_key: torch.Tensor, kv_offset: int, kv_len: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's first and end key, (batch, q_len), given that its keys are one run about `own_key` (1, q_len)."""
    device = own_key.device
    rows = torch.arange(batch, device=device).view(-1, 1, 1, 1)
    head = rows.new_zeros((1, 1, 1, 1))
    own_key = own_key[:, None, :, None]

    def sees(keys: torch.Tensor) -> torch.Tensor:
        inside = keys.clamp(0, kv_len - 1)
        return (inside == keys) & mask_function(rows, head, own_key + kv_offset, inside + kv_offset)

    # Axis 1 holds the two directions, and axis 3 the probes of one round.
    directions = torch.arange(-1, 2, 2, device=device).view(1, 2, 1, 1)
    probes = torch.arange(1, _RADIX, device=device)
    nearest = own_key.clamp(0, kv_len - 1)
    edges = nearest.expand(batch, 2, -1, 1)
    for step in _STEPS:
        stride = directions * step
        edges = edges + stride * sees(edges + stride * probes).sum(-1, keepdim=True)
    return edges[:, 0, :, 0], edges[:, 1, :, 0] + sees(nearest)[:, 0, :, 0]
