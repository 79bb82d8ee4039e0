"""A model's rotary angles, and the ways of stretching them past the length that it was trained on."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

KINDS = ("default", "linear", "ntk", "dynamic", "llama3", "yarn")
_NUMBERS = (
    *("rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)


class Rope(NamedTuple):
    dim: int
    trained: int  # the config's max_position_embeddings
    parameters: dict[str, Any]  # as Transformers names them

    @property
    def reach(self) -> int:
        """The positions that the model is meant to serve."""
        kind, factor = self.parameters["rope_type"], self.parameters.get("factor", 1)
        original = self.parameters.get("original_max_position_embeddings", self.trained)
        if kind == "default" or (kind == "llama3" and original < self.trained):  # Llama 3.2's factor overshoots.
            return self.trained
        return max(int(original * factor), self.trained)

    @property
    def usual(self) -> int:
        """The reach, unless so long a context would change the angles of short texts too."""
        return self.trained if self.parameters["rope_type"] == "dynamic" else self.reach

    def tables(self, context: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, as float32 (context, dim / 2).

        Cached keys cannot be turned again, so "dynamic" takes the base that Transformers has at `context` tokens.
        """
        kind, base = self.parameters["rope_type"], self.parameters["rope_theta"]
        if kind in ("default", "ntk"):
            base *= self.parameters["factor"] ** (self.dim / (self.dim - 2)) if kind == "ntk" else 1
            frequencies, amplitude = base ** -(torch.arange(0, self.dim, 2, dtype=torch.float64) / self.dim), 1.0
        else:
            config = LlamaConfig(head_dim=self.dim, max_position_embeddings=self.trained)
            config.rope_parameters = dict(self.parameters)  # type: ignore[assignment, unused-ignore]
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=context)
        angles = torch.arange(context, dtype=torch.float64)[:, None] * frequencies.double()
        return (angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()


def take_parameters(
    config: dict[str, Any], file: str, scaling: Mapping[str, Any] | None, theta: float | None
) -> dict[str, Any]:
    """Remove the rotary settings from `config`, old or new in form, and put `scaling` and `theta` over them."""
    old, new = config.pop("rope_scaling", None), config.pop("rope_parameters", None)
    for name, value in ((f"{file}: rope_scaling", old), (f"{file}: rope_parameters", new), ("rope_scaling", scaling)):
        if value is not None and not isinstance(value, Mapping):
            raise ValueError(f'{name} is {value!r}; it must be like {{"rope_type": "linear", "factor": 2}}')
    own = dict(old or new or {})
    if any(isinstance(value, Mapping) for value in own.values()):
        raise NotImplementedError(f"{file} has rotary settings for each kind of layer, and ww.load takes one set")
    outside = {key: config.pop(key, None) for key in ("rope_theta", "original_max_position_embeddings")}
    if (config.pop("partial_rotary_factor", None) or own.get("partial_rotary_factor") or 1) != 1:
        raise NotImplementedError(f"{file} has a partial_rotary_factor, and ww.load turns whole heads")
    base = ({"rope_theta": 10_000.0} | _given(outside) | _given(new or {}) | _given(own))["rope_theta"]
    chosen = outside | {"rope_theta": base} | _given(own if scaling is None else scaling)
    chosen = _given(chosen | _given({"rope_theta": theta}))
    source = f"{file}: " if scaling is None and theta is None else ""
    kind = chosen["rope_type"] = chosen.get("rope_type") or chosen.get("type") or "default"
    if kind not in KINDS:
        raise NotImplementedError(f"{source}the rope_type is {kind!r}, and ww.load has {', '.join(KINDS)}")
    if kind == "default" and scaling is not None and chosen.get("factor", 1) != 1:
        raise ValueError(f"rope_scaling has a factor but no rope_type: one of {', '.join(KINDS[1:])}")
    if kind != "default" and "factor" not in chosen:
        raise ValueError(f"{source}rope scaling of type {kind!r} needs a factor")
    if kind == "llama3":
        chosen = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} | chosen
    for key in _NUMBERS:
        value = chosen.get(key, 1)
        if type(value) not in (int, float) or not 0 <= value < math.inf or (not value and "mscale" not in key):
            raise ValueError(f"{source}the rope's {key} is {value!r}; it must be a positive number")
    if chosen["rope_theta"] <= 1:
        raise ValueError(f"{source}the rope's rope_theta is {chosen['rope_theta']}; it must be more than 1")
    return chosen


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
