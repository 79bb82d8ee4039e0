"""The job that `bench step` and `bench finetune` both measure: LoRA on every projection of a Llama."""

from collections.abc import Mapping
from typing import Any

import peft
import torch
import transformers

from warpwave.llm.training import recomputing

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RANK = 16
LEARNING_RATE = 1e-5
LOSS_TOLERANCE = 0.005


def config_of(layers: int, tokens: int, shape: Mapping[str, Any]) -> Any:
    return transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=tokens, **shape)


def adapted(model: Any, **options: Any) -> Any:
    """The model with adapters and gradient checkpointing, in training mode. `options` go to `get_peft_model`."""
    recomputing.enable(model, {"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=PROJECTIONS), **options).train()


def loss_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def versions() -> dict[str, str]:
    return {"transformers": transformers.__version__, "peft": peft.__version__}
