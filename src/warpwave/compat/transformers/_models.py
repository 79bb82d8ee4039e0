"""Refuse, as it loads, a model whose attention layers would never call us.

Transformers lets such a model (BLOOM, MPT, GPT-Neo) take any registered name. It would then run its own attention
code on a mask that it cannot read.
"""

import sys
from typing import Any

import torch
from transformers import PreTrainedModel

from warpwave.compat.transformers._wrapping import in_place_of

NAME = "warpwave"


def refuse_unreachable_models() -> None:
    """Add our check to the one that Transformers makes of every model's `attn_implementation`, once."""
    stock = PreTrainedModel.get_correct_attn_implementation

    @in_place_of(PreTrainedModel, "get_correct_attn_implementation")
    def checked(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = stock(model, *args, **kwargs)
        if name == NAME and _has_own_attention(type(model)):
            raise NotImplementedError(
                f"{type(model).__name__} does not call Transformers' attention interface, so warpwave cannot run "
                'its attention; load it with attn_implementation="eager"'
            )
        return name


def _has_own_attention(model_class: type) -> bool:
    """Whether the files that define the model hold attention layers, and none of them imports the interface."""
    files = {
        base.__module__: vars(sys.modules[base.__module__])
        for base in model_class.__mro__
        if issubclass(base, PreTrainedModel) and base is not PreTrainedModel and base.__module__ in sys.modules
    }
    if any("ALL_ATTENTION_FUNCTIONS" in names for names in files.values()):
        return False
    return any(
        "Attention" in name and isinstance(value, type) and issubclass(value, torch.nn.Module)
        for file, names in files.items()
        for name, value in names.items()
        if getattr(value, "__module__", None) == file
    )
