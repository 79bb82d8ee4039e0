"""Models in the shapes of real ones, whose random weights are made on the device, already packed."""

import math
import zlib

import torch
from torch import Tensor, nn

from warpwave.llm import config
from warpwave.llm.projection import dense
from warpwave.llm.weights import EMBEDDINGS, Shape
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import Packed
from warpwave.quant.problem import Packing

GROUP = 128
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SHAPES = {
    "8b": ((128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8, "rope_theta": 500000.0}),
    "65b": ((32000, 8192, 22016, 80, 64), {}),
}
_CODE_DEVIATION = 4.64  # of a uniform code less a zero point of 7 or 8


def settings_of(name: str) -> dict[str, object]:
    """As a `config.json` would hold them."""
    sizes, others = _SHAPES[name]
    common = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    return common | dict(zip(_KEYS, sizes, strict=True)) | others


class RandomWeights:
    """4 bits in groups of 128, with the head in floats. A module's weights depend only on its name and the device."""

    tied = False

    def __init__(self, shape: config.Config) -> None:
        # Attention is sharp enough to matter, and no layer outweighs the stream, which would amplify rounding.
        self._gains = {"q_proj": 3.0} | dict.fromkeys(["o_proj", "down_proj"], shape.layers**-0.5)

    def gain(self, name: str) -> float:
        """The size of a projection's outputs, over that of its inputs."""
        return self._gains.get(name.rpartition(".")[2], 1)

    def nbytes(self, name: str, shape: Shape, dtype: torch.dtype) -> int:
        weights = math.prod(shape)
        return weights // 2 + 4 * weights // GROUP if name.endswith("_proj") else weights * dtype.itemsize

    def tensor(self, name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Tensor:
        x, generator = torch.empty(shape, device=device, dtype=dtype), _generator(name, device)
        if len(shape) == 1:
            return x.uniform_(0.75, 1.25, generator=generator)
        return x.normal_(0, 1 if name == EMBEDDINGS else shape[1] ** -0.5, generator=generator)

    def linear(
        self, name: str, shape: Shape, device: torch.device, dtype: torch.dtype, backend: str | None
    ) -> nn.Linear:
        if not name.endswith("_proj"):
            return dense(self.tensor(name, shape, device, dtype))
        (outputs, inputs), generator = shape, _generator(name, device)
        packing = Packing(4, inputs, outputs, GROUP, inputs // GROUP)
        words, zeros = (
            torch.empty(x, dtype=torch.int32, device=device) for x in (packing.words_shape, packing.pairs_shape)
        )
        words.view(torch.uint8).random_(generator=generator)
        mean = self.gain(name) / (_CODE_DEVIATION * math.sqrt(inputs))
        scales = torch.empty_like(zeros, dtype=torch.bfloat16).uniform_(mean / 2, mean * 1.5, generator=generator)
        pairs = scales.float().view(torch.int32) | zeros.random_(7, 9, generator=generator)
        return QuantLinear(Packed(words, pairs, None, None, packing), backend=backend)


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
