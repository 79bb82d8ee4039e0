"""The peer for decoding: the same weights under `_weight_int4pack_mm` and SDPA, compiled, as gpt-fast has them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm, silu

from warpwave.bench.decode.cases import Cache
from warpwave.bench.generate.serving import serve
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine
from warpwave.llm.projection import Projection
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import unpack

_GROUPS = (32, 64, 128, 256)


class Matrix(NamedTuple):
    words: Tensor
    pairs: Tensor
    bias: Tensor | None


class Layer(NamedTuple):
    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Matrix
    o: Matrix
    gate_up: Matrix
    down: Matrix
    keys: Tensor  # (1, length, kv heads, dim)
    values: Tensor


class Decoder:
    """Decodes at the position of the last of `tokens`, and stays there: its cache is full, so SDPA needs no mask."""

    def __init__(self, engine: Engine, tokens: Sequence[int]) -> None:
        if reason := _cannot_mirror(engine):
            raise NotImplementedError(f"it is not built for {reason}")
        self._network, stage = engine.network, engine.network.stages[0]
        serve(engine, [list(tokens)], 1, holdings=[holding := Holding()])
        self._layers = [_layer(block, engine, holding.pages, len(tokens)) for block in stage.blocks]
        engine.cache.release(holding)
        self._first = tokens[-1]
        self._token, self._position = (torch.tensor([x], device=stage.device) for x in (tokens[-1], len(tokens) - 1))
        self._zeros = torch.zeros(1, self._network.config.hidden, dtype=self._network.dtype, device=stage.device)
        # Nothing fuses into SDPA, so to compile the two sides apart costs no launch, and serves each form of it.
        self._before, self._after = (
            torch.compile(half, fullgraph=True, dynamic=False, options={"compile_threads": 1})
            for half in (_before_attention, _after_attention)
        )

    def rewind(self) -> None:
        """The next step must write its own keys and values."""
        self._token.fill_(self._first)
        for layer in self._layers:
            layer.keys[:, -1], layer.values[:, -1] = torch.nan, torch.nan

    @torch.no_grad()
    def step(self, attend: Callable[[Cache], Tensor]) -> Tensor:
        """Returns the logits, and keeps their best token for the next step."""
        network, stage, eps = self._network, self._network.stages[0], self._network.config.eps
        assert stage.embeddings is not None
        x, residual = embedding(self._token, stage.embeddings), self._zeros
        for layer in self._layers:
            q, residual = self._before(x, residual, layer, stage.cos, stage.sin, self._position, eps)
            attended = attend(Cache(q, layer.keys, layer.values, self._position, None, None))
            x, residual = self._after(attended.reshape(1, -1), residual, layer, eps)
        logits = network.head(rms_norm(x + residual, x.shape[1:], network.norm.weight, eps))
        self._token.copy_(logits.argmax(-1))
        return logits


def _before_attention(
    x: Tensor, residual: Tensor, layer: Layer, cos: Tensor, sin: Tensor, position: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    residual, kv_heads, dim = x + residual, layer.keys.shape[2], layer.keys.shape[3]
    heads = _product(_normed(residual, layer.attention_norm, eps), layer.qkv).view(1, 1, -1, dim)
    q, k, v = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    cos, sin = cos[position], sin[position]
    layer.keys[:, position] = _turned(k, cos, sin)
    layer.values[:, position] = v
    return _turned(q, cos, sin), residual


def _after_attention(attended: Tensor, residual: Tensor, layer: Layer, eps: float) -> tuple[Tensor, Tensor]:
    residual = _product(attended, layer.o) + residual
    gate, up = _product(_normed(residual, layer.mlp_norm, eps), layer.gate_up).chunk(2, -1)
    return _product(silu(gate) * up, layer.down), residual


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With no `cat`, which Inductor may give launches of its own."""
    halves = x.float().unflatten(-1, (2, -1))
    sign = torch.arange(2, device=x.device)[:, None] * 2 - 1
    return (halves * cos + halves.flip(-2) * sign * sin).flatten(-2).to(x.dtype)


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    multiply = torch.ops.aten._weight_int4pack_mm if x.is_cuda else torch.ops.aten._weight_int4pack_mm_for_cpu
    out = multiply(x, matrix.words, x.shape[1] // matrix.pairs.shape[0], matrix.pairs)
    return out if matrix.bias is None else out + matrix.bias


def _cannot_mirror(engine: Engine) -> str | None:
    network, config = engine.network, engine.network.config
    projections = [projection for projection, _ in network.projections()]
    parts = [part for projection in projections[:-1] for part in projection.parts]
    reasons = {
        "a model that is split over devices": len(network.stages) > 1,
        "an adapter": any(projection.update is not None for projection in projections),
        "a float8 cache": engine.cache.dtype != network.dtype,
        "windows or norms on the heads": config.norms_heads
        or any((x or 2**62) < engine.context for x in config.windows),
        "weights other than 4 bits in order, in groups of 32 to 256": not all(map(_is_plain, parts)),
        "a quantised head": isinstance(network.head.parts[0], QuantLinear),
        "dtypes other than bfloat16 on a GPU": network.stages[0].cos.is_cuda and network.dtype != torch.bfloat16,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_plain(part: object) -> bool:
    if not isinstance(part, QuantLinear) or part.order is not None:
        return False
    bits, inputs, _, size, _ = part.packing
    return bits == 4 and size in _GROUPS and inputs % size == 0


def _layer(block: Any, engine: Engine, pages: list[int], length: int) -> Layer:
    """The keys and values of the prompt are ours, since only decoding is compared."""
    qkv, o, gate_up, down = (_matrix(x, engine.network.dtype) for x in (block.qkv, block.o, block.gate_up, block.down))
    keys, values = (x[pages].flatten(0, 1)[None, :length].clone() for x in engine.cache.pages[block.number])
    return Layer(block.attention_norm.weight, block.mlp_norm.weight, qkv, o, gate_up, down, keys, values)


def _matrix(projection: Projection, dtype: torch.dtype) -> Matrix:
    """Its weight is `(code - 8) * scale + offset`. On a GPU the first code of a byte is the high one."""
    parts: list[Any] = list(projection.parts)
    sources = [unpack(part.packed) for part in parts]
    codes = torch.cat([source.codes(0, len(source.scales)) for source in sources])
    zeros, scales = torch.cat([x.zeros for x in sources]).float(), torch.cat([x.scales for x in sources])
    if codes.is_cuda:
        words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    else:
        words = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    pairs = torch.stack([scales.T, ((8 - zeros) * scales).T], -1).to(dtype).contiguous()
    return Matrix(words, pairs, None if parts[0].bias is None else torch.cat([part.bias for part in parts]))
