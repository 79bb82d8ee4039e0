"""Where Transformers changes a loaded model's attention, keep what runs the same as what was asked for."""

import warnings
from typing import Any

from transformers import PreTrainedModel

from warpwave.compat.transformers._models import NAME
from warpwave.compat.transformers._wrapping import in_place_of


def switch_whole_models() -> None:
    """Make `set_attn_implementation` reach the parts that hold a copy of the model's config, once.

    Transformers 5.17 skips them, so the encoder and decoder of a T5 would stay as they were without a word.
    """
    stock = PreTrainedModel.set_attn_implementation

    @in_place_of(PreTrainedModel, "set_attn_implementation")
    def switch(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        name = model.config._attn_implementation
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and type(part.config) is type(model.config):
                stale = part.config._attn_implementation
                if stale != name and NAME in (stale, name):
                    stock(part, name)


def return_after_timestamps() -> None:
    """Make Whisper's `generate` give back the attention that it takes away, once.

    Token timestamps need the attention weights, so it moves the model to eager attention, silently and for good.
    """
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    stock = WhisperGenerationMixin.generate

    @in_place_of(WhisperGenerationMixin, "generate")
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        before = model.config._attn_implementation
        try:
            return stock(model, *args, **kwargs)
        finally:
            if before == NAME and model.config._attn_implementation != NAME:
                model.config._attn_implementation = NAME
                warnings.warn(
                    "Whisper ran this call with eager attention instead of warpwave: token timestamps need the "
                    "attention weights",
                    stacklevel=2,
                )
