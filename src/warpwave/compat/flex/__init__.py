"""FlexAttention's functions, with no need for `torch.compile`. The types and the mask helpers are PyTorch's own."""

from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from warpwave.compat.flex._attention import flex_attention
from warpwave.compat.flex._creation import create_block_mask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]
