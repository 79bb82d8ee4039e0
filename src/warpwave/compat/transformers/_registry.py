"""Making warpwave known to Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from warpwave.compat.transformers._layer import attend
from warpwave.compat.transformers._masks import build_mask
from warpwave.compat.transformers._models import NAME, refuse_unreachable_models
from warpwave.compat.transformers._quantised.routing import route_quantised_checkpoints
from warpwave.compat.transformers._switching import return_after_timestamps, switch_whole_models


def register() -> None:
    """Make "warpwave" a valid `attn_implementation`, and load quantised checkpoints onto `QuantLinear`.

    Calling it again changes nothing.
    """
    AttentionInterface.register(NAME, attend)
    # With no mask builder under the same name, Transformers would drop padding without a word.
    AttentionMaskInterface.register(NAME, build_mask)
    refuse_unreachable_models()
    switch_whole_models()
    return_after_timestamps()
    route_quantised_checkpoints()
