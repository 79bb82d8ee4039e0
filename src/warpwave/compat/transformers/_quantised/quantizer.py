"""The quantizer: Transformers loads a checkpoint's plain tensors, and we load its quantised layers, one at a time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer

from warpwave.compat.transformers._quantised import saving
from warpwave.compat.transformers._quantised.placing import CannotPlace, Names, Reserved, check_plain_shapes, reserve
from warpwave.quant.formats import layout
from warpwave.quant.formats.checkpoint import Checkpoint

_PARTS = {part for parts in layout.PARTS.values() for part in parts}


class Quantizer(HfQuantizer):
    """To Transformers and PEFT the model is GPTQ's, whatever it was read from: that is how it is saved."""

    def __init__(self, checkpoint: Checkpoint, key_mapping: Mapping[str, str] | None, any_sizes: bool) -> None:
        # A "pre-quantized" model's plain tensors keep the file's dtype if they are renamed, as in `AutoModel`.
        super().__init__(saving.first_config(checkpoint), pre_quantized=False)
        self._checkpoint, self._key_mapping, self._any_sizes = checkpoint, key_mapping, any_sizes
        self._keeps_format = all(layer.layout == "gptq" for layer in checkpoint.layers.values())

    def files(self) -> tuple[list[str], dict[str, Any] | None]:
        """The weights' files and their index, as Transformers would have found them."""
        entries = self._checkpoint.entries
        files = sorted({str(entry.file) for entry in entries.values()})
        homes = {name: entry.file.name for name, entry in entries.items()}
        return files, {"all_checkpoint_keys": list(homes), "weight_map": homes} if len(files) > 1 else None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"dtype is {dtype}; a quantised model runs in float16, bfloat16 or float32")
        self._dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, device_map: Any = None, **_: Any) -> None:
        self._names = Names(model, self._key_mapping)
        self._reserved = dict(reserve(model, self._checkpoint, self._names))
        if not self._any_sizes:
            check_plain_shapes(self._checkpoint, self._names)
        for path, stand_in in self._reserved.items():
            model.set_submodule(path, stand_in)
            _untie(model, f"{path}.weight")
        self.validate_environment(device_map=device_map)
        stock = model._adjust_missing_and_unexpected_keys

        # The last step before Transformers reports on the load, and hooks the modules to their devices.
        def finish(loading: Any) -> None:
            del model._adjust_missing_and_unexpected_keys
            stock(loading)
            self._check_plain_tensors(model, loading)
            self._load_layers(model)

        model._adjust_missing_and_unexpected_keys = finish

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Accelerate offloads only parameters, so our buffers would all end up on the GPU that was to be spared."""
        if not isinstance(device_map, dict):
            return
        has_gpu = any(str(device) not in ("cpu", "disk") for device in device_map.values())
        for path in self._reserved:
            key = max((key for key in device_map if f"{path}.".startswith(f"{key}.") or not key), key=len, default=None)
            if (device := str(device_map.get(key))) == "disk" or (device == "cpu" and has_gpu):
                raise CannotPlace(
                    f"device_map offloads {path} to the {device}, and a quantised layer must stay where it runs; "
                    'give the model more GPU memory, or use device_map="cpu"'
                )

    def _check_plain_tensors(self, model: Any, loading: Any) -> None:
        """Transformers would fill a missing one with random numbers, which is right only for a new head."""
        loading.unexpected_keys = {key for key in loading.unexpected_keys if not self._is_ours(model, key)}
        trained = {*model.base_model.modules(), model.get_output_embeddings()}
        for key in sorted(loading.missing_keys):
            if model.get_submodule(key.rpartition(".")[0]) in trained and "pooler" not in key:
                raise ValueError(f"{self._checkpoint.where(key)} is missing, and {type(model).__name__} needs it")

    def _is_ours(self, model: Any, key: str) -> bool:
        module, _, part = key.rpartition(".")
        prefix = f"{model.base_model_prefix}."  # Transformers adds or drops it only for the names that it expects.
        return part in _PARTS and any(
            x in self._reserved for x in (module, module.removeprefix(prefix), prefix + module)
        )

    def _load_layers(self, model: Any) -> None:
        for path, stand_in in self._reserved.items():
            device = stand_in.room.device
            del stand_in.room
            layer = self._checkpoint.linear(stand_in.source, device, self._dtype)
            if stand_in.needs_bias and layer.bias is None:
                zeros = torch.zeros(layer.out_features, dtype=self._dtype, device=device)
                layer.bias = nn.Parameter(zeros, requires_grad=False)
            for held in (layer, layer.qweight, *layer.parameters()):
                held._is_hf_initialized = True  # type: ignore[attr-defined]
            model.set_submodule(path, layer)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if any(isinstance(module, Reserved) for module in model.modules()):
            raise NotImplementedError("warpwave cannot load quantised checkpoints in this version of Transformers")
        del self._checkpoint, self._names, self._reserved
        self.pre_quantized = True
        saving.describe(model, self.quantization_config, self._keeps_format)
        if hasattr(model.config, "transformers_weights"):
            del model.config.transformers_weights  # It would name a file that a saved copy does not have.
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        saving.describe(model, self.quantization_config, self._keeps_format)
        model.config.quantization_config = self.quantization_config
        return saving.state_dict(model, self.quantization_config), {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _untie(model: Any, weight: str) -> None:
    """A quantised head no longer shares the embeddings, whatever the config says."""
    if not any(weight in pair for pair in model.all_tied_weights_keys.items()):
        return
    for prefix, part in model.named_modules():
        if ties := getattr(part, "all_tied_weights_keys", None):
            own = weight.removeprefix(f"{prefix}.")
            part.all_tied_weights_keys = {tied: to for tied, to in ties.items() if own not in (tied, to)}
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
