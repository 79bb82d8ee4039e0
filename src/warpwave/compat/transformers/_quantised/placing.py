"""Which of a model's modules each quantised layer of a checkpoint replaces."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from warpwave.quant.formats import layout
from warpwave.quant.formats.checkpoint import Checkpoint


class CannotPlace(NotImplementedError):
    """The checkpoint can be read, but its layers cannot go where this load would put them."""


class Names:
    """From a tensor's name in a checkpoint to its name in the model, as Transformers renames it."""

    def __init__(self, model: Any, key_mapping: Mapping[str, str] | None) -> None:
        steps = get_model_conversion_mapping(model, None if key_mapping is None else dict(key_mapping))
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._prefix, self.known = model.base_model_prefix, model.state_dict()

    def renamed(self, name: str) -> tuple[str, bool]:
        """Also whether the tensor is merged with others, split or reshaped on its way."""
        new, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self.known)
        return (name, False) if new not in self.known and name in self.known else (new, pattern is not None)


class Reserved(nn.Module):
    """Stands in for a layer while Transformers loads the plain tensors, and takes as much room in its device map."""

    room: torch.Tensor

    def __init__(self, source: str, nbytes: int, needs_bias: bool) -> None:
        super().__init__()
        self.source, self.needs_bias = source, needs_bias
        self.register_buffer("room", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)
        self.weight, self.bias = torch.empty(1, 1, device="meta"), None  # For a model to initialise, to no effect.


def reserve(model: nn.Module, checkpoint: Checkpoint, names: Names) -> Iterator[tuple[str, Reserved]]:
    """The path of each module to replace, and its stand-in. Layers that this model has no use for are passed over."""
    for source, layer in checkpoint.layers.items():
        codes = checkpoint.where(f"{source}.{layout.PARTS[layer.layout][0]}")
        target, converted = names.renamed(f"{source}.weight")
        if target not in names.known:
            continue
        path = target.rpartition(".")[0]
        module = model.get_submodule(path)
        if converted or not target.endswith(".weight") or (sizes := _sizes(module)) is None:
            raise CannotPlace(
                f"{codes} belongs in a {type(module).__name__} of {type(model).__name__}, and warpwave can replace "
                "only a plain linear layer"
            )
        if sizes != (layer.inputs, layer.outputs):
            raise ValueError(
                f"{codes} has {layer.inputs} inputs and {layer.outputs} outputs at {layer.bits} bits, "
                f"but by config.json the layer has {sizes[0]} and {sizes[1]}"
            )
        if module.bias is not None and not layer.has_bias:
            raise ValueError(f"{checkpoint.where(f'{source}.bias')} is missing, and by config.json the layer has one")
        yield path, Reserved(source, layer.nbytes, module.bias is not None)
    for name in checkpoint.plain:
        if name.endswith(".scales") and names.renamed(name)[0] not in names.known:
            raise CannotPlace(f"{checkpoint.where(name)} scales an activation, which warpwave cannot apply")


def check_plain_shapes(checkpoint: Checkpoint, names: Names) -> None:
    """Transformers 5.17 checks no shape in a quantised model, and later ones do not name the file."""
    for name in checkpoint.plain:
        (target, converted), stored = names.renamed(name), checkpoint.entries[name].shape
        if target in names.known and not converted and stored != (wanted := tuple(names.known[target].shape)):
            raise ValueError(f"{checkpoint.where(name)} has shape {stored}, but by config.json it must be {wanted}")


def _sizes(module: nn.Module) -> tuple[int, int] | None:
    """Inputs and outputs, if all that the module does is to multiply and add."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) and plain else None
