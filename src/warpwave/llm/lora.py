"""Reading a LoRA adapter in PEFT's format, and putting it on a network's projections unmerged."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from warpwave.llm.config import Config
from warpwave.llm.network import Network
from warpwave.llm.projection import Update
from warpwave.llm.sources import folder_at
from warpwave.llm.weights import HEAD, Shape, products_of
from warpwave.quant.formats import shards

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Each changes the arithmetic, and some leave no trace among the tensors.
_VARIANTS = (
    *("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "target_parameters"),
)
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal")  # The rest, such as PiSSA, take a part out of the base's weights.
_ELSEWHERE = "PEFT can load it on a Transformers model"


def read(source: str | os.PathLike[str], config: Config) -> dict[str, Update]:
    """By module name, in float32 on the CPU. Raises ValueError if it was made for another model."""
    folder = folder_at(source, "adapter")
    if _CONFIG not in folder.names:
        raise ValueError(f"{folder.place} is not an adapter: it has no {_CONFIG}")
    settings = folder.read_json(_CONFIG)
    _check_kind(settings, folder.path(_CONFIG))
    pickled = _WEIGHTS not in folder.names and "adapter_model.bin" in folder.names
    entries = shards.find(folder, "adapter_model.bin" if pickled else _WEIGHTS)
    shapes = {HEAD: (config.vocab, config.hidden)} | {
        name: shape
        for layer in range(config.layers)
        for parts in products_of(config, layer).values()
        for name, shape in parts.items()
    }
    file, base = folder.path(_WEIGHTS), settings.get("base_model_name_or_path") or "another"
    factors: dict[str, dict[str, str]] = {}
    for key in entries:
        if found := _FACTOR.fullmatch(key):
            factors.setdefault(found[1], {})[found[2]] = key
        elif not key.endswith(f"{HEAD}.base_layer.weight"):  # PEFT saves the frozen head beside its adapter.
            raise NotImplementedError(f"{file}: {key} is not a factor of a linear layer's LoRA. {_ELSEWHERE}")
    for name, keys in factors.items():
        if len(keys) < 2:
            raise ValueError(f"{file}: {name} has only lora_{min(keys)}")
        fault = _misfit(shapes.get(name), entries[keys["A"]].shape, entries[keys["B"]].shape)
        if fault:
            raise ValueError(f"{file}: the adapter does not fit this model (it was made for {base}): {name} {fault}")
    if bare := next((name for name in shapes if name not in factors and _targeted(settings, name)), None):
        raise ValueError(
            f"{file}: the adapter does not fit this model (it was made for {base}): "
            f"it has nothing for {bare}, which its target_modules include"
        )
    with shards.opened(folder.fetch(_WEIGHTS)) as tensors:
        pairs = {name: [tensors.get_tensor(keys[x]).float().clone() for x in "AB"] for name, keys in factors.items()}
    if broken := next((name for name, pair in pairs.items() if not all(x.isfinite().all() for x in pair)), None):
        raise ValueError(f"{file}: {broken} holds numbers that are not finite")
    return {name: Update(a, b * _scale(settings, name, a, folder.path(_CONFIG))) for name, (a, b) in pairs.items()}


def apply(network: Network, updates: Mapping[str, Update]) -> None:
    """In place of any earlier ones. If there is no room for them, nothing changes."""
    placed = []
    with torch.inference_mode(False):
        for projection, device in network.projections():
            update = projection.joined_update(updates)
            placed.append((projection, update and Update(*(x.to(device, network.dtype) for x in update))))
    for projection, update in placed:
        projection.update = update


def _check_kind(settings: Mapping[str, Any], file: str) -> None:
    if (kind := str(settings.get("peft_type", "LORA"))).upper() != "LORA":
        raise NotImplementedError(f"{file}: the adapter is {kind}, and ww.load takes LoRA. {_ELSEWHERE}")
    if variant := next((key for key in _VARIANTS if settings.get(key)), None):
        raise NotImplementedError(f"{file} sets {variant}, and ww.load takes plain LoRA. {_ELSEWHERE}")
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise NotImplementedError(
            f"{file}: an adapter begun by {start} may need the base's weights changed. {_ELSEWHERE}"
        )


def _targeted(settings: Mapping[str, Any], name: str) -> bool:
    """Whether the config plainly names this module. So an adapter for a model with fewer layers is noticed."""
    targets = settings.get("target_modules")
    if (
        not isinstance(targets, list)
        or settings.get("exclude_modules")
        or settings.get("layers_to_transform") is not None
    ):
        return False
    return name != HEAD and any(f".{name}".endswith(f".{target}") for target in targets)


def _misfit(shape: Shape | None, down: Shape, up: Shape) -> str | None:
    if shape is None:
        return "is not among its linear layers"
    if len(down) != 2 or not down[0] or (down[1], up) != (shape[1], (shape[0], down[0])):
        return f"has {shape[1]} inputs and {shape[0]} outputs, but lora_A is {down} and lora_B is {up}"
    return None


def _scale(settings: Mapping[str, Any], name: str, down: Tensor, file: str) -> float:
    rank, alpha = (
        _setting(settings, "r", "rank_pattern", name, file),
        _setting(settings, "lora_alpha", "alpha_pattern", name, file),
    )
    if rank != len(down):
        raise ValueError(f"{file} gives {name} a rank of {rank}, but its tensors have {len(down)}")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _setting(settings: Mapping[str, Any], usual: str, exceptions: str, name: str, file: str) -> float:
    """As in PEFT, the first pattern that matches the end of the name wins."""
    try:
        patterns = (settings.get(exceptions) or {}).items()
        value: Any = next((x for key, x in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), settings.get(usual))
    except (re.error, AttributeError):
        raise ValueError(f"{file}: {exceptions} must map regular expressions to numbers") from None
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{file}: {usual} is {'missing' if value is None else repr(value)}; it must be a number")
    return value
