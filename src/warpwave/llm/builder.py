"""From a config and its weights to an engine: what it needs, where it goes, and then a module at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from warpwave.llm import cache, placement
from warpwave.llm.config import Config
from warpwave.llm.engine import MOST_ROWS, Engine
from warpwave.llm.network import Block, Kernels, Network, Norm, Stage
from warpwave.llm.placement import Needs, Share, Split
from warpwave.llm.projection import Projection, dense
from warpwave.llm.weights import EMBEDDINGS, FINAL_NORM, HEAD, Shape, Weights, modules_of, norms_of, products_of
from warpwave.runtime import backends, queues

USUAL_CONTEXT = 8192
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_FLOAT8 = {"float8": torch.float8_e4m3fn, "float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_LIBRARIES_BYTES = 160 * 2**20  # BLAS's workspaces and the graphs' pools
_WITH_GAPS = 1.02  # The allocator rounds blocks up, and leaves holes where parts were joined.


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `load` that shape the engine."""

    device: torch.device | str | int | None = None
    dtype: torch.dtype | str | None = None
    backend: str | None = None
    gpu_split: Split | None = None
    context: int | None = None
    cache_tokens: int | None = None
    cache_dtype: torch.dtype | str | None = None
    chunk: int = 2048
    fused: bool = True
    graphs: bool = True
    progress: bool | None = None

    def __post_init__(self) -> None:
        backends.check_name(self.backend)
        for name in ("device", "dtype", "cache_dtype"):
            if getattr(self, name) == "auto":  # as Transformers spells the default
                object.__setattr__(self, name, None)
        for name in ("context", "cache_tokens", "chunk"):
            value = getattr(self, name)
            if (value is not None or name == "chunk") and (type(value) is not int or value < 1):
                raise ValueError(f"{name} is {value!r}; it must be a whole number of tokens, 1 or more")
        _named("dtype", self.dtype, _DTYPES)
        _named("cache_dtype", self.cache_dtype, _FLOAT8)


@dataclasses.dataclass(frozen=True)
class Layout:
    shares: Sequence[Share]
    dtype: torch.dtype
    context: int
    cache_tokens: int
    cache_dtype: torch.dtype
    weight_bytes: int


def lay_out(config: Config, weights: Weights, options: Options) -> Layout:
    """Reads no weight. Raises MemoryError if the model will not fit."""
    context = options.context or min(config.rope.usual, options.cache_tokens or USUAL_CONTEXT, USUAL_CONTEXT)
    cache_tokens = options.cache_tokens or context
    if context > config.rope.reach:
        raise ValueError(f"context is {context}, but the model reaches {config.rope.reach}; rope_scaling extends that")
    if cache_tokens < context:
        raise ValueError(f"cache_tokens is {cache_tokens}; it must hold at least the context of {context}")
    dtype = _named("dtype", options.dtype, _DTYPES) or _usual_dtype(config, options)
    cache_dtype = _named("cache_dtype", options.cache_dtype, _FLOAT8) or dtype
    table = (config.vocab, config.hidden)
    embeddings, head = (weights.nbytes(EMBEDDINGS if weights.tied else x, table, dtype) for x in (EMBEDDINGS, HEAD))
    layers = [
        sum(weights.nbytes(name, shape, dtype) for name, shape in modules_of(config, layer).items())
        for layer in range(config.layers)
    ]
    cached = cache.layer_bytes(config, cache_tokens, cache_dtype)
    scratch = _scratch_bytes(config, min(options.chunk, context), context, dtype)
    needs = Needs(embeddings, [int((size + cached) * _WITH_GAPS) for size in layers], head, weights.tied, scratch)
    shares = placement.place(needs, options.device, options.gpu_split)
    total = embeddings + sum(layers) + head * (not weights.tied or len(shares) > 1) + config.hidden * dtype.itemsize
    return Layout(shares, dtype, context, cache_tokens, cache_dtype, total)


@torch.inference_mode(False)
def build(config: Config, weights: Weights, options: Options) -> Engine:
    layout = lay_out(config, weights, options)
    targets = [queues.queue_of(share.device).target for share in layout.shares]
    for target in targets if options.backend else ():  # Raises now, and not once the weights are read.
        backends.choose(options.backend, None, target, lambda _: None)
    kernels = [backends.runs_kernels(options.backend, target) for target in targets]
    graphed = [options.graphs and x and not target.interpreted for x, target in zip(kernels, targets, strict=True)]
    hidden = None if options.progress is None else not options.progress  # None shows it on a terminal.
    with tqdm(desc="Loading", total=layout.weight_bytes, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        network = _Reader(config, weights, layout, Kernels(options.backend, options.fused), bar).network()
    for device in {share.device for share in layout.shares if share.device.type == "cuda"}:
        with torch.cuda.device(device):
            torch.cuda.empty_cache()  # What the layers were unpacked and joined in.
    devices = [share.device for share in layout.shares for _ in share.layers]
    pages = cache.Cache(config, devices, layout.cache_tokens, layout.cache_dtype)
    return Engine(network, pages, layout.context, options.chunk, graphed)


class _Reader:
    def __init__(self, config: Config, weights: Weights, layout: Layout, kernels: Kernels, bar: Any) -> None:
        self._config, self._weights, self._layout, self._kernels, self._bar = config, weights, layout, kernels, bar
        self._dtype = layout.dtype

    def network(self) -> Network:
        config, shares = self._config, self._layout.shares
        table, last = (config.vocab, config.hidden), shares[-1].device
        embeddings = nn.Parameter(self._tensor(EMBEDDINGS, table, shares[0].device), requires_grad=False)
        cos, sin = config.rope.tables(self._layout.context)
        stages: list[Stage] = []
        for device, layers, _ in shares:
            blocks = [self._block(layer, device) for layer in layers]
            stages.append(Stage(None if stages else embeddings, blocks, cos.to(device), sin.to(device)))
        if self._weights.tied:
            head = dense(embeddings if len(shares) == 1 else self._tensor(EMBEDDINGS, table, last))
        else:
            head = self._linear(HEAD, table, last)
        return Network(config, stages, self._norm(FINAL_NORM, table[1:], last), Projection({HEAD: head}, False))

    def _block(self, layer: int, device: torch.device) -> Block:
        products = {
            product: Projection({name: self._linear(name, x, device) for name, x in parts.items()}, self._kernels.fused)
            for product, parts in products_of(self._config, layer).items()
        }
        norms = [self._norm(name, shape, device) for name, shape in norms_of(self._config, layer).items()]
        return Block(layer, self._config, self._kernels, products, norms)

    def _norm(self, name: str, shape: Shape, device: torch.device) -> Norm:
        return Norm(self._tensor(name, shape, device), self._config.eps, self._kernels)

    def _tensor(self, name: str, shape: Shape, device: torch.device) -> Tensor:
        self._bar.update(self._weights.nbytes(name, shape, self._dtype))
        return self._weights.tensor(name, shape, device, self._dtype)

    def _linear(self, name: str, shape: Shape, device: torch.device) -> nn.Linear:
        self._bar.update(self._weights.nbytes(name, shape, self._dtype))
        return self._weights.linear(name, shape, device, self._dtype, self._kernels.backend)


def _named(argument: str, given: torch.dtype | str | None, known: dict[str, torch.dtype]) -> torch.dtype | None:
    name = str(given).removeprefix("torch.")
    if given is not None and name not in known:
        raise ValueError(f"{argument} is {name}; it must be one of {', '.join(known)}")
    return known.get(name)


def _usual_dtype(config: Config, options: Options) -> torch.dtype:
    """A CPU is quickest in float32. A GPU gets the model's own 16-bit type."""
    if not placement.uses_gpu(options.device, options.gpu_split):
        return torch.float32
    return torch.float16 if config.dtype == "float16" else torch.bfloat16


def _scratch_bytes(config: Config, chunk: int, context: int, dtype: torch.dtype) -> int:
    """An estimate: a chunk in the MLP beside a piece of unpacked weights, or a batch's logits, whichever is more."""
    unpacked = min(2 * config.mlp * config.hidden, 2**26)
    gathered = 2 * context * config.kv_heads * config.head_dim
    prompt = (chunk * (3 * config.mlp + 4 * config.hidden) + max(unpacked, gathered)) * dtype.itemsize
    return min(prompt, _LIBRARIES_BYTES) + max(prompt, 32 * MOST_ROWS * config.vocab) + 4 * context * config.head_dim
