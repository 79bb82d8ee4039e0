"""Loading a Transformers checkpoint, from a folder or the Hub, without unpickling it or running its code."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file

from warpwave.llm.sources import explained, local_folder

# Model families have not agreed on a name for it.
_ATTENTION_DROPOUTS = (
    "attention_dropout",
    "attention_dropout_prob",
    "attention_probs_dropout_prob",
    "attn_dropout",
    "attn_pdrop",
)
_HOLDS_ADAPTER = "{} holds an adapter; give the base model instead"


def locate(model: str) -> str:
    """A folder's absolute path, which a saved adapter can refer to from anywhere, or else the Hub id as it is."""
    if (path := local_folder(model, "model")) is None:
        return model
    if (path / "adapter_config.json").is_file():
        raise ValueError(_HOLDS_ADAPTER.format(model))
    if not (path / "config.json").is_file():
        raise ValueError(f"{model} is not a model folder: it has no config.json")
    return str(path.resolve())


def load_config(model: str) -> PreTrainedConfig:
    local = Path(model).is_dir()
    problem = f"cannot read the config of {model}" if local else f"model {model!r} not found as a folder or on the Hub"
    with explained(f"cannot load {model}", unreadable=problem):
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        # Transformers would load it on top of the model, and ours would then fit neither.
        has_adapter = find_adapter_config_file(model) is not None
    if has_adapter:
        raise ValueError(_HOLDS_ADAPTER.format(model))
    if config.is_encoder_decoder:
        raise ValueError(f"{model} is an encoder-decoder model; only causal language models can be fine-tuned")
    return config


def disable_attention_dropout(config: PreTrainedConfig) -> float:
    """Set the config's attention dropout to 0, and return what it was."""
    text_config = config.get_text_config()
    rates = {name: rate for name in _ATTENTION_DROPOUTS if (rate := getattr(text_config, name, 0))}
    for name in rates:
        setattr(text_config, name, 0.0)
    return max(rates.values(), default=0.0)


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32


def load_weights(
    model: str, config: PreTrainedConfig, attention: str, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    with explained(f"cannot load {model}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model,
            config=config,
            attn_implementation=attention,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # Newer Transformers would fetch code from the Hub, for the layers that we patch.
            output_loading_info=True,
        )
    network, loading = loaded
    # Transformers fills these with random numbers and carries on.
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"{model} lacks {len(missing)} weights of a {type(network).__name__}, such as {missing[0]}")
    return network
