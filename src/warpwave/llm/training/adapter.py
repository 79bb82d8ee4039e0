"""The LoRA adapter: putting one on a model, and its files in PEFT's format."""

import json
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

FILES = ("adapter_model.safetensors", "adapter_config.json")


def attach(network: PreTrainedModel, rank: int) -> PeftModel:
    """Freeze the network, and give every linear layer but the output head a float32 adapter."""
    transposed = any(isinstance(module, Conv1D) for module in network.modules())  # GPT-2 stores weights [in, out].
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    adapted = get_peft_model(network, config)
    assert isinstance(adapted, PeftModel)
    return adapted


def files_of(adapted: PeftModel, weights: dict[str, torch.Tensor]) -> dict[str, bytes]:
    """The contents of `FILES`. `weights` are the adapter's whole parameters, of which the model may hold shards."""
    # PEFT writes in place, and also rewrites any README.md it finds, so it gets a folder to itself.
    with tempfile.TemporaryDirectory() as scratch:
        adapted.save_pretrained(scratch, state_dict=weights, save_embedding_layers=False)
        tensors, text = (Path(scratch, name).read_bytes() for name in FILES)
    config = json.loads(text)
    config["target_modules"] = sorted(config["target_modules"])  # PEFT's order differs from process to process.
    return dict(zip(FILES, (tensors, json.dumps(config, indent=2).encode()), strict=True))
