"""Where a network's weights come from: a checkpoint that is held against its config, or anything of that form."""

import math
import re
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from warpwave.llm.config import Config
from warpwave.llm.projection import dense
from warpwave.quant.formats import shards
from warpwave.quant.formats.checkpoint import Checkpoint

EMBEDDINGS, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
Shape = tuple[int, ...]
# Left by tools, and no part of the logits: rotary tables, another engine's scales for its cache, TRL's value head.
_LEFTOVERS = re.compile(r".*\.rotary_emb\..*|.*\.(k|v|kv)_scale|v_head\..*")


class Weights(Protocol):
    """By the names of Transformers' modules. A linear layer's shape is (outputs, inputs)."""

    @property
    def tied(self) -> bool:
        """Whether the embeddings serve as the head."""

    def nbytes(self, name: str, shape: Shape, dtype: torch.dtype) -> int:
        """Once loaded."""

    def tensor(self, name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    def linear(
        self, name: str, shape: Shape, device: torch.device, dtype: torch.dtype, backend: str | None
    ) -> nn.Linear: ...


def norms_of(config: Config, layer: int) -> dict[str, Shape]:
    sizes = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], config.hidden)
    sizes |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] if config.norms_heads else [], config.head_dim)
    return {f"model.layers.{layer}.{name}": (size,) for name, size in sizes.items()}


def products_of(config: Config, layer: int) -> dict[str, dict[str, Shape]]:
    return {
        product: {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
        for product, parts in config.projections.items()
    }


def modules_of(config: Config, layer: int) -> dict[str, Shape]:
    linears = {name: shape for parts in products_of(config, layer).values() for name, shape in parts.items()}
    return norms_of(config, layer) | linears


class Stored:
    """A checkpoint's weights. One that lacks any, or has more, is refused from its headers."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self._checkpoint, self._biased = checkpoint, config.biased
        # A tied table may be saved under either name, or both. Quantisers and trainers also untie one without saying.
        saved = [name for name in (EMBEDDINGS, HEAD) if f"{name}.weight" in checkpoint.plain]
        self.tied = config.tied and HEAD not in checkpoint.layers and f"{HEAD}.bias" not in checkpoint.entries
        self._table = HEAD if self.tied and saved == [HEAD] and EMBEDDINGS not in checkpoint.layers else EMBEDDINGS
        self.tied = self.tied and (len(saved) < 2 or self._tables_agree())
        wanted = dict(self._modules(config))
        for name, shape in wanted.items():
            self._check(name, shape)
        for name in [*checkpoint.plain, *(f"{name}.weight" for name in checkpoint.layers)]:
            module, _, part = name.rpartition(".")
            parts = ("weight", "bias") if module.endswith(("_proj", HEAD)) else ("weight",)
            if (
                (module not in wanted or part not in parts)
                and name != f"{HEAD}.weight"
                and not _LEFTOVERS.fullmatch(name)
            ):
                raise ValueError(f"{checkpoint.where(name)} has no place in the {config.family} model of config.json")

    def nbytes(self, name: str, shape: Shape, dtype: torch.dtype) -> int:
        layer = self._checkpoint.layers.get(name)
        if layer is None:
            return (math.prod(shape) + shape[0] * (f"{name}.bias" in self._checkpoint.entries)) * dtype.itemsize
        return layer.nbytes + 4 * layer.inputs + layer.has_bias * layer.outputs * dtype.itemsize

    def tensor(self, name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._checkpoint.tensor(f"{self._table if name == EMBEDDINGS else name}.weight", device, dtype)

    def linear(
        self, name: str, shape: Shape, device: torch.device, dtype: torch.dtype, backend: str | None
    ) -> nn.Linear:
        checkpoint, bias = self._checkpoint, f"{name}.bias"
        if name in checkpoint.layers:
            return checkpoint.linear(name, device, dtype, backend)
        weight = self.tensor(name, shape, device, dtype)
        return dense(weight, checkpoint.tensor(bias, device, dtype) if bias in checkpoint.entries else None)

    def _tables_agree(self) -> bool:
        tables = []
        for name in (f"{EMBEDDINGS}.weight", f"{HEAD}.weight"):
            with shards.opened(self._checkpoint.entries[name].file) as tensors:
                tables.append(tensors.get_tensor(name))  # Mapped, not copied.
        return tables[0].dtype == tables[1].dtype and torch.equal(*tables)

    def _modules(self, config: Config) -> Iterator[tuple[str, Shape]]:
        yield self._table, (config.vocab, config.hidden)
        for layer in range(config.layers):
            yield from modules_of(config, layer).items()
        yield FINAL_NORM, (config.hidden,)
        if not self.tied:
            yield HEAD, (config.vocab, config.hidden)

    def _check(self, name: str, shape: Shape) -> None:
        checkpoint, layer = self._checkpoint, self._checkpoint.layers.get(name)
        if layer is not None and name == EMBEDDINGS:
            raise NotImplementedError(f"{checkpoint.where(name)} is quantised, and ww.load needs embeddings in floats")
        if layer is not None and (found := (layer.outputs, layer.inputs)) != shape:
            raise ValueError(f"{checkpoint.where(name)} has (outputs, inputs) {found}, but config.json gives {shape}")
        if name.endswith(self._biased) and layer is not None and not layer.has_bias:
            raise ValueError(f"{checkpoint.where(f'{name}.bias')} is missing")
        for key, wanted in () if layer else ((f"{name}.weight", shape), (f"{name}.bias", shape[:1])):
            entry = checkpoint.entries.get(key)
            if entry is None and (key.endswith("weight") or name.endswith(self._biased)):
                raise ValueError(f"{checkpoint.where(key)} is missing")
            if entry is not None and entry.shape != wanted:
                raise ValueError(f"{checkpoint.where(key)} has shape {entry.shape}, but config.json gives {wanted}")
            if entry is not None and (not entry.dtype.is_floating_point or entry.dtype.itemsize < 2):
                raise NotImplementedError(f"{checkpoint.where(key)} is {entry.dtype}, which ww.load cannot read")
