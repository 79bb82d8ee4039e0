"""The arithmetic of Llama and its kin, from token ids to logits. There are no gradients."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpwave.attn.api import attention
from warpwave.attn.cache.api import cached_attention
from warpwave.attn.rotary import Rotary
from warpwave.layers.rms_norm.execute import rms_norm
from warpwave.layers.swiglu.execute import swiglu
from warpwave.llm import unfused
from warpwave.llm.cache import Past
from warpwave.llm.config import Config
from warpwave.llm.projection import Projection


class Kernels(NamedTuple):
    backend: str | None
    fused: bool

    @property
    def small(self) -> str | None:
        """The backend of the norms and the activation. Their plain twins are on `reference`."""
        return self.backend if self.fused else "reference"

    def attending(self, queries: int) -> str | None:
        """On Hopper too, the kernel for a few queries is `portable`'s."""
        return "portable" if self.backend == "hopper" and queries <= 32 else self.backend


class Norm(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.eps, self.backend = eps, kernels.small
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return rms_norm(x, residual, self.weight, self.eps, self.backend)


class Block(nn.Module):
    def __init__(
        self, number: int, config: Config, kernels: Kernels, products: Mapping[str, Projection], norms: Sequence[Norm]
    ) -> None:
        super().__init__()
        self.number, self.config, self.kernels = number, config, kernels
        self.qkv, self.o, self.gate_up, self.down = (products[name] for name in ("qkv", "o", "gate_up", "down"))
        self.attention_norm, self.mlp_norm = norms[:2]
        self.head_norms = nn.ModuleList(norms[2:])
        window = config.windows[number]
        self.window = None if window is None else (window - 1, None)

    def forward(self, x: Tensor, residual: Tensor | None, rotary: Rotary, past: Past | None) -> tuple[Tensor, Tensor]:
        """The stream between blocks is `x + residual`. The next norm adds them."""
        x, residual = self.attention_norm(x, residual)
        x, residual = self.mlp_norm(self.o(self._attend(x, rotary, past).flatten(2)), residual)
        return self.down(swiglu(self.gate_up(x), self.kernels.small)), residual

    def _attend(self, x: Tensor, rotary: Rotary, past: Past | None) -> Tensor:
        config, backend = self.config, self.kernels.attending(x.shape[1])
        heads = self.qkv(x).unflatten(-1, (-1, config.head_dim))
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], 2)
        if self.head_norms:
            q, k = self.head_norms[0](q)[0], self.head_norms[1](k)[0]
        if past is None and self.kernels.fused:
            return attention(q, k, v, causal=True, window=self.window, rotary=rotary, backend=backend)
        if past is None:
            return attention(*unfused.turn(q, k, rotary), v, causal=True, window=self.window, backend=backend)
        caches, lengths, table = past.pages[self.number], past.lengths, past.table
        if self.kernels.fused:
            return cached_attention(
                q, *caches, lengths, k=k, v=v, rotary=rotary, page_table=table, window=self.window, backend=backend
            )
        q, lengths = unfused.turn_and_append(q, k, v, rotary, *caches, lengths, table)
        return cached_attention(q, *caches, lengths, page_table=table, window=self.window, backend=backend)


class Stage(nn.Module):
    """Neighbouring blocks on one device. The first stage has the embeddings too, and the last the head."""

    cos: Tensor
    sin: Tensor

    def __init__(self, embeddings: Tensor | None, blocks: Sequence[Block], cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.embeddings, self.blocks, self.device = embeddings, nn.ModuleList(blocks), cos.device
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def forward(self, x: Tensor, past: Past | None) -> tuple[Tensor, Tensor | None]:
        """From ids, or from the stream as the stage before left it."""
        residual, rotary = None, Rotary(self.cos, self.sin)
        if self.embeddings is not None:
            x = nn.functional.embedding(x, self.embeddings)
        for block in self.blocks:
            x, residual = block(x, residual, rotary, past)
        return x, residual


class Network(nn.Module):
    def __init__(self, config: Config, stages: Sequence[Stage], norm: Norm, head: Projection) -> None:
        super().__init__()
        self.config, self.norm, self.head, self.dtype = config, norm, head, norm.weight.dtype
        self.stages: Sequence[Stage] = nn.ModuleList(stages)  # type: ignore[assignment]

    def forward(self, ids: Tensor, pasts: Sequence[Past] | None = None) -> Tensor:
        """What the head takes: (batch, length, hidden), on the last stage's device."""
        x, residual = ids, None
        for number, stage in enumerate(self.stages):
            x, residual = stage(moved(summed(x, residual), stage.device), None if pasts is None else pasts[number])
        return self.norm(x, residual)[0]

    def projections(self) -> Iterator[tuple[Projection, torch.device]]:
        for stage in self.stages:
            yield from ((module, stage.device) for module in stage.modules() if isinstance(module, Projection))
        yield self.head, self.stages[-1].device


def summed(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x + residual


def moved(x: Tensor, device: torch.device) -> Tensor:
    """Through the host: on some desktop boards, a direct copy between two GPUs silently gives garbage."""
    return x if x.device == device else x.cpu().to(device)
