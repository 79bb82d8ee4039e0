"""The counterpart of `flash_attn.bert_padding`: between padded batches and packed tokens. All are differentiable."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` of `input`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows `indices` of `input`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: (batch, seqlen, ...), with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of (batch, length, ...) that either mask marks. This waits for the device.

    Returns:
        The tokens, their indices in the flattened batch, cu_seqlens, the longest length, and how many tokens of each
        sequence `attention_mask` marks.
    """
    marked = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_pack(hidden_states, marked, marked.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where each batch row holds several sequences end to end.

    A row of `attention_mask_in_length` lists their lengths, and is filled up with zeros.
    """
    lengths = attention_mask_in_length
    marked = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, marked, lengths[lengths != 0])


def _pack(hidden_states: Tensor, marked: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = marked.flatten().nonzero()[:, 0]
    cu_seqlens = torch.cat((lengths.new_zeros(1), lengths)).cumsum(0, dtype=torch.int32)
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, int(lengths.max())
