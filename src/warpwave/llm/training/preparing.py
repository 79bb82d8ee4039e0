"""From a model's files to an adapted, patched and checked model on this process's device."""

from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel

from warpwave.compat.transformers import patch, watch
from warpwave.llm.settings import Settings
from warpwave.llm.training import adapter, parallel, pretrained, recomputing
from warpwave.llm.training.advice import advised
from warpwave.llm.training.isolation import check_isolation
from warpwave.llm.training.team import Team
from warpwave.quant.linear import QuantLinear


def check_parallel(settings: Settings, team: Team) -> None:
    if settings.parallel == "fsdp" and not team.grouped:
        raise ValueError("--parallel fsdp needs several processes: torchrun --nproc-per-node N -m warpwave finetune")


def load(
    source: str, config: PreTrainedConfig, settings: Settings, team: Team, dtype: torch.dtype, top_id: int
) -> PreTrainedModel:
    """A model that is to be sharded stays in host memory until it is."""
    device = torch.device("cpu") if settings.parallel == "fsdp" else team.device
    network = pretrained.load_weights(source, config, settings.attention, device, dtype)
    embedding = network.get_input_embeddings()
    if isinstance(embedding, torch.nn.Embedding) and top_id >= embedding.num_embeddings:
        raise ValueError(f"the tokenizer gave id {top_id}, but the model has only {embedding.num_embeddings} tokens")
    return network


def adapt(network: PreTrainedModel, settings: Settings, team: Team, say: Callable[[str], None]) -> PeftModel:
    """Give the network an adapter, and check that it can then be trained as promised. Seeds torch."""
    if packed := [module.packing.bits for module in network.modules() if isinstance(module, QuantLinear)]:
        say(f"weights        {len(packed)} layers stay packed at {' or '.join(map(str, sorted({*packed})))} bits")
    if settings.checkpointing or settings.offload:
        recomputing.enable(network)
    torch.manual_seed(settings.seed)
    with advised("adapter", settings):
        adapted = adapter.attach(network, settings.rank)
    if team.rank:
        torch.manual_seed((settings.seed + team.rank) % 2**64)  # The same adapter, but dropout of its own.
    if settings.patch or settings.offload:
        _patch(adapted, settings, say)
    if settings.parallel == "fsdp":
        parallel.shard(adapted, team)

    with watch() as watched:
        check_isolation(adapted.eval(), network.get_input_embeddings(), team.device)
    parallel.release(adapted)
    if settings.attention == "warpwave" and not watched.calls:
        raise NotImplementedError(f"{type(network).__name__} computes attention itself and never reached warpwave's")
    return adapted


def _patch(adapted: PeftModel, settings: Settings, say: Callable[[str], None]) -> None:
    parts: dict[str, Any] = dict.fromkeys(("norm", "rotary", "mlp", "lora", "loss"), settings.patch)
    parts["attention"] = settings.patch and settings.attention == "warpwave"
    done = patch(adapted, **parts, offload=settings.offload, eval_logits=False)
    say(f"patched        {', '.join(f'{part} ({count})' for part, count in done.patched.items()) or 'nothing'}")
    for part, reason in done.left.items():
        say(f"not patched    {part}: {reason}")
