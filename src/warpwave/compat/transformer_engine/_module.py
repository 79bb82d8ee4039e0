"""The module: its settings, its state and its call."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from warpwave.attn.api import attention
from warpwave.attn.inputs import Sequences
from warpwave.compat.transformer_engine._masks import mask_type, masking, sequences, window_of
from warpwave.compat.transformer_engine._packed import unpack
from warpwave.compat.transformer_engine._scores import SOFTMAX_TYPES, for_each_head, scoring

_FORMATS = ("sbhd", "bshd", "thd")
_NO_WINDOWS = ((-1, 0), (-1, -1))
_MERGED = {name: f"{name} merged" for name in _FORMATS}


class DotProductAttention(torch.nn.Module):
    """Attention whose output has its heads merged. docs/coming-from.md lists how it differs from the original."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if return_max_logit:
            raise NotImplementedError("return_max_logit is not supported: the kernels keep no maximum of the scores")
        _require_one_of("qkv_format", qkv_format, _FORMATS)
        _require_one_of("attention_type", attention_type, ("self", "cross"))
        _require_one_of("softmax_type", softmax_type, SOFTMAX_TYPES)
        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout is {attention_dropout}; it must be at least 0 and under 1")
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        if groups < 1 or num_attention_heads % groups:
            raise ValueError(f"num_gqa_groups is {groups}; it must divide num_attention_heads, {num_attention_heads}")
        self.tp_size = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
        if self.tp_size < 1 or groups % self.tp_size:
            raise ValueError(f"tp_size is {self.tp_size}; it must divide num_gqa_groups, {groups}")
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = groups
        self.num_gqa_groups_per_partition = groups // self.tp_size
        dims = kv_channels if isinstance(kv_channels, (tuple, list)) else (kv_channels, kv_channels)
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = dims
        self.softmax_scale = 1 / math.sqrt(dims[0]) if softmax_scale is None else softmax_scale
        self.softcap = softcap
        self.qkv_format = qkv_format
        kind = mask_type(attn_mask_type)
        self.attn_mask_type = kind.name
        left, right = (None if window_size is None else window_of(window_size)) or (None, None)
        self.window_size = (-1 if left is None else left, 0 if kind.causal else -1 if right is None else right)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.attention_type = attention_type
        self.attention_dropout = attention_dropout
        self.rng_states_tracker = None
        if get_rng_state_tracker is not None and not sequence_parallel:
            self.rng_states_tracker = get_rng_state_tracker()
        self.deterministic = not int(os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1"))
        self.layer_number = 1 if layer_number is None else layer_number
        self.name = name
        self.softmax_type = softmax_type
        self.softmax_offset = None
        if softmax_type == "learnable":  # Programs count on finding it on the GPU without moving the module.
            device = "cuda" if torch.cuda.is_available() else None
            self.softmax_offset = torch.nn.Parameter(torch.zeros(num_attention_heads // self.tp_size, device=device))

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: Callable[..., Any] | None = None,
        score_mod_bprop: Callable[..., Any] | None = None,
        score_mod_tensors: dict[str, Tensor] | None = None,
        score_mod_bprop_tensors: dict[str, Tensor] | None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: list[dict[str, Any]] | None = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Tensor:
        """The output, in q's format with the last two axes merged. None takes a setting from the constructor.

        `fast_zero_fill`, `pad_between_seqs` and `bf16_backward` choose among ways to one result, which every value
        gets: padding is 0, the offsets say where it lies, and nothing runs in FP8.
        """
        if not (score_mod is score_mod_bprop is score_mod_tensors is score_mod_bprop_tensors is None):
            raise NotImplementedError(
                "score_mod, score_mod_bprop, score_mod_tensors and score_mod_bprop_tensors build cuDNN graphs; "
                "use ww.attention(score_mod=...)"
            )
        if inference_params is not None:
            raise NotImplementedError("inference_params is not supported; use ww.cached_attention")
        if thd_attention_policies is not None or thd_attention_policy_dispatch != "auto":
            raise NotImplementedError(
                "thd_attention_policies and thd_attention_policy_dispatch are not supported; "
                "ww.attention(mask=...) takes a mask that differs between sequences"
            )
        if fp8_output:
            raise NotImplementedError("fp8_output is not supported: attention runs in 16 or 32 bits")
        if num_splits != 1 and num_splits is not None:
            raise NotImplementedError(f"num_splits is {num_splits}; only ww.cached_attention takes a number of splits")

        layout = self.qkv_format if qkv_format is None else qkv_format
        if layout not in _FORMATS:
            _require_one_of("qkv_format", layout, _FORMATS)
        q, k, v = query_layer, key_layer, value_layer
        if q is None or k is None or v is None or qkv_layer is not None or kv_layer is not None:
            q, k, v = unpack(q, k, v, qkv_layer, kv_layer, qkv_interleave_dim, layout)
        shape = k.shape
        if (
            len(shape) != len(layout)
            or shape[-2] != self.num_gqa_groups_per_partition
            or shape[-1] != self.hidden_size_per_attention_head_k
            or v.shape[-1] != self.hidden_size_per_attention_head_v
        ):
            raise ValueError(
                f"key_layer has shape {tuple(shape)} and value_layer {tuple(v.shape)}; they must be {layout!r}, with "
                f"{self.num_gqa_groups_per_partition} heads (num_gqa_groups / tp_size) of "
                f"{self.hidden_size_per_attention_head_k} and {self.hidden_size_per_attention_head_v} kv_channels"
            )

        kind = mask_type(self.attn_mask_type if attn_mask_type is None else attn_mask_type)
        window_size = self.window_size if window_size is None else window_size
        window = None if window_size in _NO_WINDOWS else window_of(window_size)
        corner = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        align = kind.align or ("bottom_right" if corner is None or corner else "top_left")
        seqs = sequences("q", layout, q, cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        alike = cu_seqlens_kv is cu_seqlens_q and cu_seqlens_kv_padded is cu_seqlens_q_padded
        if alike and max_seqlen_kv is max_seqlen_q and (seqs is not None or max_seqlen_q is None):
            kv_seqs: Sequences | None = seqs
        else:
            kv_seqs = sequences("kv", layout, k, cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
        if (seqs is None) != (kv_seqs is None):
            raise ValueError("cu_seqlens_q and cu_seqlens_kv go together; give both or neither")
        mask = None
        if attention_mask is not None:
            seqs, kv_seqs, mask = masking(kind, layout, attention_mask, seqs, kv_seqs, q, k)
        elif kind.name == "arbitrary":
            raise ValueError("attn_mask_type 'arbitrary' needs attention_mask")
        elif kind.padding and seqs is None:
            raise ValueError(f"attn_mask_type {kind.name!r} needs attention_mask, or cu_seqlens_q and cu_seqlens_kv")
        softcap = self.softcap if softcap is None else softcap
        scale, cap, slopes, finish = self.softmax_scale, None, None, None
        if softcap != 0 or core_attention_bias_type != "no_bias" or not (core_attention_bias is alibi_slopes is None):
            scale, cap, slopes, finish = scoring(
                core_attention_bias_type, core_attention_bias, alibi_slopes, scale, softcap, q
            )
        sinks = None
        if self.softmax_type != "vanilla":
            sinks = self.softmax_offset if self.softmax_type == "learnable" else for_each_head("zeros", q)
        dropout = self.attention_dropout if self.training else 0.0
        run: Callable[..., Tensor] = _checkpointed if checkpoint_core_attention else attention
        if dropout and self.rng_states_tracker is not None:
            run = _forked(run, self.rng_states_tracker)  # Outermost, so that a checkpoint keeps the tracker's state.
        return run(
            q,
            k,
            v,
            layout=_MERGED[layout],
            causal=kind.causal,
            align=align,
            window=window,
            scale=None if scale == 1 / math.sqrt(shape[-1]) else scale,
            seqs=seqs,
            kv_seqs=None if kv_seqs is seqs else kv_seqs,
            dropout=dropout,
            alibi=slopes,
            softcap=cap,
            sinks=sinks,
            bias=core_attention_bias,
            mask=mask,
            score_mod=finish,
            deterministic=self.deterministic,
        )

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Each rank attends with its own heads, so nothing is sent over the group."""
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Any = None,
    ) -> None:
        """Takes only None or groups of one rank, for which the other arguments have nothing to describe."""
        groups = cp_group if isinstance(cp_group, (list, tuple)) else [cp_group]
        if any(group is not None and torch.distributed.get_world_size(group) > 1 for group in groups):
            raise NotImplementedError("cp_group has several ranks; for context parallelism use warpwave.parallel")
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type

    def get_extra_state(self) -> Tensor:
        """What the original saves when it has not run in FP8."""
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """The original's holds FP8 scales alone, for which there is no use here."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any) -> None:
        # Releases 1.6 and 1.7 kept the extra state in a submodule, and earlier ones had none.
        state_dict.pop(f"{prefix}fused_attention._extra_state", None)
        state_dict.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


def _checkpointed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return checkpoint(lambda *qkv: attention(*qkv, **options), q, k, v, use_reentrant=False)


def _forked(attend: Callable[..., Tensor], tracker: Any) -> Callable[..., Tensor]:
    def run(*qkv: Tensor, **options: Any) -> Tensor:
        with tracker.fork():
            return attend(*qkv, **options)

    return run


def _require_one_of(name: str, value: Any, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(allowed)}")
