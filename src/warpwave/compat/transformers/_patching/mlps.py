"""Gated MLPs, `down(act(gate(x)) * up(x))`, with SiLU or GELU's tanh form. Gate and up may be one projection."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from warpwave.compat.transformers._patching import inspection, lora
from warpwave.compat.transformers._patching.inspection import agree, attempt, is_hooked, noise
from warpwave.compat.transformers._patching.swap import Stock, is_rewritten, stock_class, twin
from warpwave.layers.autocast import dtype_followed
from warpwave.layers.pieces import rows_within
from warpwave.layers.swiglu import reference
from warpwave.layers.swiglu.ops import swiglu
from warpwave.layers.tiled import Block, tiled

_FORMS = (("gate_proj", "up_proj"), ("gate_up_proj",))
_DOWN = "down_proj"

Tile = int | Literal["auto"] | None
TILE_BYTES = 2**26
"""Of one activation. With twice this, Llama-3-8B at 8k tokens overflows 19 GiB; with half, an H100 waits."""


@dataclass(frozen=True)
class Mlp:
    first: tuple[str, ...]  # the projections before the activation
    gelu: bool
    tile: Tile
    backend: str | None

    def __call__(self, module: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not inspection.is_plain(args[0]) or any(map(is_hooked, module.children())):
            return stock(module, *args, **kwargs)
        x, down = args[0], module.down_proj
        tile = self._tile(down, x)
        if tile is None or any(is_hooked(part) for part in module.modules() if part is not module):
            return self._forward(module, x)
        graph = inspection.in_present_mode(module, partial(self._graph, module))
        block = Block(partial(self._forward, module), graph, partial(inspection.trained, module), down.out_features)
        return tiled(block, x, tile)

    def _tile(self, down: Any, x: Tensor) -> int | None:
        """None if x goes whole."""
        if self.tile is None or not (hasattr(down, "in_features") and hasattr(down, "out_features")):
            return None
        tile = self.tile if isinstance(self.tile, int) else rows_within(TILE_BYTES, down.in_features, dtype_followed(x))
        return tile if x.numel() > tile * x.shape[-1] else None

    def _forward(self, module: Any, x: Tensor) -> Tensor:
        return module.down_proj(self._activated(module, x))

    def _graph(self, module: Any, x: Tensor) -> Tensor:
        return lora.graph_of(module.down_proj, self._activated(module, x))

    def _activated(self, module: Any, x: Tensor) -> Tensor:
        return swiglu(*_projected(module._modules, self.first, x), self.gelu, self.backend)


def _projected(children: Any, names: tuple[str, ...], x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Gate and up, or both in one."""
    return children[names[0]](x), children[names[1]](x) if len(names) == 2 else None


def is_candidate(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("MLP", "Mlp", "Experts")) or _DOWN in module._modules


def recognise(module: Any, tile: Tile, backend: str | None) -> Mlp | None:
    first = next((form for form in _FORMS if {*form, _DOWN} <= module._modules.keys()), None)
    if first is None or not inspection.takes_one_tensor(module) or [*module.parameters(recurse=False)]:
        return None
    others = {name: child for name, child in module.named_children() if name not in (*first, _DOWN)}
    if any(is_rewritten(child) or [*child.parameters()] for child in others.values()):
        return None
    # Gates from 0.01 to 1000 tell the activations apart, and meet any clamp.
    x = noise(0, 1, 6, 8) * noise(0, 1).new_tensor([0.01, 0.3, 1, 3, 30, 1000])[:, None]
    made = {name: _Mixer(seed, 2 // len(first)) for seed, name in enumerate(first, 1)} | {_DOWN: _Mixer(0, 1)}

    def stock() -> Any:
        training = {name: copy.deepcopy(twin(x)).train() for name, x in others.items()}  # Dropout must show.
        return stock_class(module).forward(twin(module, _modules=made | training, training=True), x)

    got = attempt(stock)
    for gelu in (False, True):
        if agree(got, made[_DOWN](reference.swiglu(*_projected(made, first, x), gelu))):
            return Mlp(first, gelu, tile, backend)
    return None


class _Mixer(nn.Module):
    """Stands for a projection: it scales each channel, so that no sum hides a small value behind a large one."""

    def __init__(self, seed: int, copies: int) -> None:
        super().__init__()
        self.weight, self.copies = noise(seed, 8 * copies), copies

    def forward(self, x: Tensor) -> Tensor:
        return x.tile(self.copies) * self.weight
