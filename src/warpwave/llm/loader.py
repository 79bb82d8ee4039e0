"""`ww.load`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from warpwave.llm import config, lora
from warpwave.llm.builder import Options, build
from warpwave.llm.model import Model
from warpwave.llm.placement import Split
from warpwave.llm.sources import folder_at
from warpwave.llm.vocabulary import Vocabulary
from warpwave.llm.weights import Stored
from warpwave.quant.formats.checkpoint import Checkpoint
from warpwave.quant.formats.folder import Folder


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    backend: str | None = None,
    gpu_split: Split | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: torch.dtype | str | None = None,
    chunk: int = 2048,
    rope_scaling: Mapping[str, Any] | None = None,
    rope_theta: float | None = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    fused: bool = True,
    graphs: bool = True,
    progress: bool | None = None,
) -> Model:
    """A Llama, Mistral, Qwen2 or Qwen3 model for generation, quantised or not.

    Args:
        device: by default the first GPU, and the next ones if it is too small; or else the CPU.
        dtype: of all but the quantised weights. By default the model's own on a GPU, and float32 on a CPU.
        backend: "hopper", "portable" or "reference": run there, or raise.
        gpu_split: GiB for each GPU, as in "20,24" or [20, 24]. An entry may name a device: "20,cpu=64".
        context: the most tokens in one sequence. By default the model's own, up to 8192.
        cache_tokens: the room that a batch's sequences share. By default `context`.
        cache_dtype: "float8" halves the cache.
        chunk: tokens of a prompt that are read at once.
        rope_scaling, rope_theta: replace the config's, as in {"rope_type": "yarn", "factor": 4}.
        adapter: a LoRA adapter in PEFT's format.
        tokenizer: a folder, a Hub id or a Transformers tokenizer, if not the model's own.
        revision: a branch or commit on the Hub.
        fused, graphs: turn these off to find a fault.
        progress: whether to show a bar. By default only on a terminal.
    """
    options = Options(
        device, dtype, backend, gpu_split, context, cache_tokens, cache_dtype, chunk, fused, graphs, progress
    )
    folder, content, shape = find(folder_or_hub_id, revision, rope_scaling, rope_theta)
    vocabulary = Vocabulary.of(folder, content, tokenizer)
    updates = {} if adapter is None else lora.read(adapter, shape)
    model = Model(build(shape, Stored(Checkpoint(folder), shape), options), vocabulary)
    lora.apply(model.network, updates)
    return model


def find(
    name: str | os.PathLike[str], revision: str | None, rope_scaling: Mapping[str, Any] | None, rope_theta: float | None
) -> tuple[Folder, dict[str, Any], config.Config]:
    """A model's files, and its config as saved and as understood. No weights are downloaded yet."""
    folder = folder_at(name, "model", revision)
    if "config.json" not in folder.names:
        hint = "holds an adapter, which goes in adapter= or --adapter" if "adapter_config.json" in folder.names else ""
        raise ValueError(f"{folder.place} {hint or 'is not a model: it has no config.json'}")
    # Mistral's repositories hold the weights a second time, for its own code. They must not be downloaded too.
    folder = folder._replace(names=frozenset(file for file in folder.names if not file.startswith("consolidated.")))
    content = folder.read_json("config.json")
    return folder, content, config.parse(content, folder.path("config.json"), rope_scaling, rope_theta)
