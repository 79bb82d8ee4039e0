"""What a `config.json` says of a model's shape. Transformers supplies each family's defaults."""

import copy
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from warpwave.llm import rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_READ = (
    *_SIZES,
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings", "sliding_window"),
    *("use_sliding_window", "max_window_layers", "layer_types", "max_position_embeddings", "partial_rotary_factor"),
    *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    *("attention_bias", "mlp_bias"),
)
_NULLABLE = ("sliding_window", "num_key_value_heads")  # For any other key, null is as if it were left out.
# Merged models may name a relative's class, and FSDP puts its own name in front.
_CLASSES = re.compile(f"(fsdp)?({'|'.join(FAMILIES)})forcausallm", re.IGNORECASE)
_ELSEWHERE = (
    "Transformers can run it on warpwave's kernels: call warpwave.compat.transformers.register(), "
    'and then from_pretrained(..., attn_implementation="warpwave")'
)


@dataclasses.dataclass(frozen=True)
class Config:
    family: str
    vocab: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    tied: bool
    windows: tuple[int | None, ...]  # for each layer, the keys that a query sees, its own included
    dtype: str | None
    rope: rope.Rope
    biased: tuple[str, ...] = ()  # ends of the names of the layers that must have a bias

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def norms_heads(self) -> bool:
        """Whether each head of q and k has an RMSNorm."""
        return self.family == "qwen3"

    @property
    def projections(self) -> dict[str, dict[str, tuple[int, int]]]:
        """For each product of a layer, the checkpoint's modules that it joins, with their outputs and inputs."""
        hidden, mlp, queries, keys = self.hidden, self.mlp, self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q": queries, "k": keys, "v": keys}
        return {
            "qkv": {f"self_attn.{name}_proj": (width, hidden) for name, width in widths.items()},
            "o": {"self_attn.o_proj": (hidden, queries)},
            "gate_up": {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden)},
            "down": {"mlp.down_proj": (hidden, mlp)},
        }


def parse(
    content: Mapping[str, Any],
    file: str = "config.json",
    rope_scaling: Mapping[str, Any] | None = None,
    rope_theta: float | None = None,
) -> Config:
    """The last two replace the file's own."""
    family = _family(content, file)
    given = copy.deepcopy({key: content[key] for key in _READ if key in content})
    given = {key: value for key, value in given.items() if value is not None or key in _NULLABLE}
    if given.get("num_key_value_heads", 1) is None:
        given["num_key_value_heads"] = given.get("num_attention_heads")
    if content.get("max_sequence_length") is not None:  # The first conversions of Llama.
        given.setdefault("max_position_embeddings", content["max_sequence_length"])
    _check_counts({key: given.get(key) for key in _SIZES}, file)
    if type(eps := given.get("rms_norm_eps", 0)) not in (int, float) or not 0 <= eps < math.inf:
        raise ValueError(f"{file}: rms_norm_eps is {eps!r}; it must be a number, 0 or more")
    if (layers := given["num_hidden_layers"]) > 10_000:
        raise ValueError(f"{file}: num_hidden_layers is {layers}, and the most is 10000")
    parameters = rope.take_parameters(given, file, rope_scaling, rope_theta)
    try:
        known: Any = AutoConfig.for_model(family, **given)
    except Exception as error:  # Which kind depends on the version, and on the field.
        raise ValueError(f"{file}: {' '.join(str(error).split())}") from error
    if known.hidden_act not in ("silu", "swish"):
        raise NotImplementedError(f"{file}: hidden_act is {known.hidden_act!r}, and ww.load has silu. {_ELSEWHERE}")
    heads, kv_heads = known.num_attention_heads, known.num_key_value_heads
    head_dim = getattr(known, "head_dim", None) or known.hidden_size // heads
    window = None if family == "llama" else known.sliding_window
    counts = {"num_key_value_heads": kv_heads, "max_position_embeddings": known.max_position_embeddings}
    _check_counts(counts | {"head_dim": head_dim, "sliding_window": 1 if window is None else window}, file)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(f"{file}: {heads} heads cannot share {kv_heads} kv heads of {head_dim} channels, in pairs")
    kinds = getattr(known, "layer_types", None) or ["sliding_attention"] * layers
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError(f"{file}: layer_types must be full_attention or sliding_attention for each of {layers} layers")
    return Config(
        family,
        known.vocab_size,
        known.hidden_size,
        known.intermediate_size,
        heads,
        kv_heads,
        head_dim,
        known.rms_norm_eps,
        known.tie_word_embeddings,
        tuple(window if kind == "sliding_attention" else None for kind in kinds),
        content.get("dtype") or content.get("torch_dtype"),
        rope.Rope(head_dim, known.max_position_embeddings, parameters),
        _biased(family, known),
    )


def _biased(family: str, known: Any) -> tuple[str, ...]:
    if family in ("mistral", "qwen2"):
        return ("q_proj", "k_proj", "v_proj") * (family == "qwen2")
    attention = ("q_proj", "k_proj", "v_proj", "o_proj") * known.attention_bias
    return attention + ("gate_proj", "up_proj", "down_proj") * (family == "llama" and known.mlp_bias)


def _family(content: Mapping[str, Any], file: str) -> str:
    family, classes = content.get("model_type"), content.get("architectures") or []
    if not isinstance(family, str):
        raise ValueError(f"{file} has no model_type")
    classes = [str(name) for name in (classes if isinstance(classes, list) else [classes])]
    if family not in FAMILIES or not all(map(_CLASSES.fullmatch, classes)):
        raise NotImplementedError(
            f"{file}: ww.load runs the causal language models of Llama, Mistral, Qwen2 and Qwen3, "
            f"not {family}{f' ({classes[0]})' if classes else ''}. {_ELSEWHERE}"
        )
    return family


def _check_counts(counts: Mapping[str, Any], file: str) -> None:
    for key, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(
                f"{file}: {key} is {'missing' if count is None else repr(count)}; it must be a whole number, 1 or more"
            )
