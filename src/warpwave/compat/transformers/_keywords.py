"""Account for every keyword that a model hands its attention: one that we neither use nor know to be idle raises."""

from typing import Any

from transformers.utils import output_capturing

# Read by the attention layer.
_USED = frozenset({"cu_seq_lens_k", "cu_seq_lens_q", "position_ids", "seq_idx"})

# Meant for other parts of the model. They arrive because each layer hands its keywords down.
_IDLE = frozenset(
    {
        "cache",
        "cache_position",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "interpolate_pos_encoding",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "past_key_values",
        "position_embeddings",
        "return_dict",
        "shift_labels",
        "special_tokens_mask",
        "token_type_ids",
        "use_cache",
    }
)
_ACCEPTED = _USED | _IDLE

_LACKING = {
    "head_mask": "head masks",
    "output_attentions": "returning the attention weights",
}


def check(module: object, keywords: dict[str, Any]) -> None:
    """Raise if `module` asks for anything that we would not do. None and False ask for nothing."""
    for name, value in keywords.items():
        if name in _ACCEPTED or value is None or value is False:
            continue
        if name in _LACKING:
            problem = f"asks for {_LACKING[name]} ({name}), which warpwave lacks"
        else:
            problem = f"was given the keyword {name}, which warpwave does not know"
        raise NotImplementedError(f'{type(module).__name__} {problem}; use attn_implementation="eager"')


def check_outputs() -> None:
    """Raise if this forward is collecting attention weights. GPT-2 drops `output_attentions` before its layers."""
    collector = getattr(output_capturing, "_active_collector", None)  # Private, so a later release may lack it.
    collected = None if collector is None else collector.get()
    if collected is not None and "attentions" in collected:
        raise NotImplementedError(
            'warpwave cannot return attention weights (output_attentions); use attn_implementation="eager"'
        )
