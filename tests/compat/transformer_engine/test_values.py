import dataclasses

import pytest
import torch

from tests.compat.transformer_engine.cases import Case, assert_right, build, random_case
from warpwave.compat.transformer_engine import DotProductAttention

RAGGED = {"q_lengths": (70, 1, 33), "kv_lengths": (40, 5, 90)}
ON_KERNELS = {
    "defaults": Case(q_lengths=(70, 70), kv_lengths=(70, 70)),
    "packed with gaps": Case("thd", "padding_causal_bottom_right", gap=3, **RAGGED),
    "padding masks": Case("bshd", "padding", by_mask=True, window=(20, 7), bias_type="alibi", **RAGGED),
    "bias inside the cap": Case("bshd", "arbitrary", (40, 40), (70, 70), bias_type="pre_scale_bias", softcap=4.0),
}


@pytest.mark.parametrize("name", ON_KERNELS)
def test_each_backend_gives_the_maths(name, backend, device, launched):
    case = dataclasses.replace(ON_KERNELS[name], heads=2, groups=1)
    assert_right(case, device, torch.bfloat16 if device == "cuda" else torch.float32)
    assert bool(launched) == (backend != "reference")


@pytest.mark.parametrize("seed", range(150))
def test_random_calls_give_the_maths(seed, device, on_reference):
    assert_right(random_case(seed), device)


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "padding_causal_bottom_right"])
def test_a_padding_mask_may_hide_any_token_and_the_others_keep_their_positions(mask_type, device, on_reference):
    hidden = torch.tensor([[1, 1, 0, 0, 0, 0], [0, 1, 0, 0, 1, 1], [1] * 6], dtype=torch.bool, device=device)
    hidden, bias = hidden[:, None, None], torch.randn(1, 2, 6, 6, device=device)
    q, k, v = torch.randn(3, 3, 6, 2, 8, device=device)
    module = DotProductAttention(2, 8, qkv_format="bshd", attn_mask_type=mask_type)
    out = module(q, k, v, hidden, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    later = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1) & ("causal" in mask_type)
    s = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 + bias
    p = s.masked_fill(hidden | hidden.mT | later, -torch.inf).softmax(-1).nan_to_num()
    torch.testing.assert_close(out, torch.einsum("bhqk,bkhd->bqhd", p, v).flatten(2))


def test_a_mask_given_with_a_causal_type_is_applied_too(device, on_reference):
    q, k, v = torch.randn(3, 6, 2, 2, 8, device=device)
    hidden = (torch.rand(6, 6, device=device) < 0.4).expand(2, 2, 6, 6)
    module = DotProductAttention(2, 8)
    both = hidden | torch.ones_like(hidden).triu(1)
    torch.testing.assert_close(module(q, k, v, hidden), module(q, k, v, both, attn_mask_type="arbitrary"))


@pytest.mark.parametrize("spelling", ["padding,causal", "causal,padding"])
def test_the_older_spellings_of_a_mask_type_are_understood(spelling, device, on_reference):
    module, qkv, call = build(Case("bshd", "padding_causal", (4, 9), (7, 5)), device)
    assert DotProductAttention(4, 64, attn_mask_type=spelling).attn_mask_type == "padding_causal"
    assert torch.equal(module(*qkv, **call, attn_mask_type=spelling), module(*qkv, **call))


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
@pytest.mark.parametrize("axis", [-3, -2])
def test_interleaved_inputs_equal_their_parts(layout, axis, device, on_reference):
    module, (q, k, v), call = build(Case(layout, "padding_causal", groups=4), device)
    wanted = module(q, k, v, **call)
    dout = torch.randn_like(wanted)
    for given in (
        {"qkv_layer": torch.stack([q, k, v], axis)},
        {"query_layer": q, "kv_layer": torch.stack([k, v], axis)},
    ):
        out = module(**given, qkv_interleave_dim=axis, **call)
        results = [(x, torch.autograd.grad(x, (q, k, v), dout, retain_graph=True)) for x in (out, wanted)]
        torch.testing.assert_close(*results)


def test_a_tensor_parallel_rank_computes_its_share_of_the_heads(device, on_reference):
    whole, rank = (DotProductAttention(8, 16, 4, tp_size=size, softmax_type="learnable") for size in (1, 2))
    torch.nn.init.normal_(whole.softmax_offset)
    rank.load_state_dict({"softmax_offset": whole.softmax_offset[4:]})
    q, (k, v) = torch.randn(7, 2, 8, 16, device=device), torch.randn(2, 7, 2, 4, 16, device=device)
    torch.testing.assert_close(rank(q[:, :, 4:], k[:, :, 2:], v[:, :, 2:]), whole(q, k, v)[..., 64:])
    with pytest.raises(ValueError, match="with 2 heads"):
        rank(q, k, v)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_lengths():
    module, qkv, call = build(ON_KERNELS["packed with gaps"], "cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    module(*qkv, **call)
    with torch.cuda.graph(graph):
        out = module(*qkv, **call)
    call["cu_seqlens_q"][1:] -= 30
    graph.replay()
    assert torch.equal(out, module(*qkv, **call))
    assert out[39].any() and not out[40:70].any()
