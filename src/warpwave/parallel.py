"""Attention over sequences that are split among the ranks of a `torch.distributed` group."""

from warpwave.attn.parallel.api import attention
from warpwave.attn.parallel.sharding import gather, shard

__all__ = ["attention", "gather", "shard"]
