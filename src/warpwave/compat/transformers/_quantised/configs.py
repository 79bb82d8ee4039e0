"""Let Transformers read config files that have a byte-order mark, or numbers and booleans saved as strings."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from warpwave.compat.transformers._wrapping import in_place_of
from warpwave.quant.formats.folder import typed

# A string that spells a number may be meant as one. Under these keys it never is, so they show a file to be retyped.
# The model's own config class adds more.
_NEVER_TEXT = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps"),
    *("tie_word_embeddings", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


def accept_resaved_configs() -> None:
    """Once. A file that Transformers reads rightly is read as before."""
    for config_class in (PreTrainedConfig, GenerationConfig):
        _wrap(config_class)


def _wrap(config_class: Any) -> None:
    stock = config_class._dict_from_json_file.__func__

    @in_place_of(config_class, "_dict_from_json_file")
    def read(cls: type, json_file: str | os.PathLike[str]) -> Any:
        try:
            content = stock(cls, json_file)
        except (json.JSONDecodeError, UnicodeDecodeError):
            content = json.loads(Path(json_file).read_bytes())
            content = getattr(cls, "_decode_special_floats", lambda same: same)(content)
        return typed(content) if config_class is GenerationConfig or _has_strings_for_numbers(content) else content


def _has_strings_for_numbers(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    spelt = {key for key, value in typed(content).items() if value != content[key]}
    if not spelt:
        return False
    return not spelt.isdisjoint(_never_text(content.get("model_type"))) or any(
        map(_has_strings_for_numbers, content.values())
    )


def _never_text(model_type: Any) -> set[str]:
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    fields = dataclasses.fields(CONFIG_MAPPING[model_type] if known else PreTrainedConfig)
    kinds = {field.name: set(re.findall(r"\w+", str(field.type))) for field in fields}
    return {*_NEVER_TEXT, *(name for name, x in kinds.items() if x & {"int", "float", "bool"} and "str" not in x)}
