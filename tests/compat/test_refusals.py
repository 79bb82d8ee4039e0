"""What warpwave cannot do for a model raises one line that names it."""

import contextlib

import pytest
import torch
import transformers as hf

from tests.compat.models import VOCAB, build, packed_positions, tokens
from warpwave.compat.transformers import register
from warpwave.compat.transformers._layer import attend
from warpwave.compat.transformers._masks import build_mask


@contextlib.contextmanager
def refused(cause, error=NotImplementedError):
    with pytest.raises(error, match=cause) as caught:
        yield
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("keyword", ["output_attentions", "head_mask", "sparsity_pattern"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_keyword_that_we_would_not_act_on_is_refused(family, keyword, device):
    with refused(keyword):
        build(family, device)(tokens(1, 4, device), **{keyword: True})


def test_keywords_that_ask_nothing_of_attention_pass(device):
    model, ids = build("llama", device), tokens(1, 4, device)
    idle = {"output_hidden_states": True, "output_attentions": False, "head_mask": None, "token_type_ids": ids * 0}
    assert torch.equal(model(ids, labels=ids, num_items_in_batch=3, **idle).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("make", "cause", "error"),
    [
        (lambda: torch.zeros(1, 3, 4, 4), r"shape \(1, 3, 4, 4\).*\(1, 2, 4, 4\)", NotImplementedError),
        (lambda: torch.zeros(2, 1, 4, 4), r"shape \(2, 1, 4, 4\)", NotImplementedError),
        (lambda: torch.zeros(1, 1, 4, 5), r"shape \(1, 1, 4, 5\)", NotImplementedError),
        (lambda: torch.ones(1, 1, 4, 4, dtype=torch.int32), "int32", ValueError),
    ],
)
def test_a_callers_mask_that_does_not_fit_the_scores_is_refused(make, cause, error, device):
    with refused(cause, error):
        build("llama", device)(tokens(1, 4, device), attention_mask=make().to(device))


@pytest.mark.parametrize("family", ["bloom", "mpt", "gpt_neo"])
def test_a_model_with_attention_of_its_own_is_refused_as_it_loads(family):
    register()
    with torch.device("meta"), refused("does not call Transformers' attention interface"):
        hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family), attn_implementation="warpwave")


@pytest.mark.parametrize("mask", [None, [[0, 1, 1, 1]]])
def test_alibi_that_a_model_folds_into_the_mask_is_refused(mask):
    register()
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    # Falcon has attention of its own in Transformers 5.17, and calls the interface in 5.27.
    with refused("attention interface|attention_mask of shape"):
        model = hf.AutoModelForCausalLM.from_config(
            hf.FalconConfig(alibi=True, **sizes), attn_implementation="warpwave"
        )
        model(tokens(1, 4, "cpu"), attention_mask=mask and torch.tensor(mask))


@pytest.mark.parametrize("mask", [None, [[0, 1, 1, 1]]])
def test_a_model_that_applies_our_mask_itself_fails(mask):
    register()
    model = hf.BloomForCausalLM(hf.BloomConfig(vocab_size=VOCAB, n_layer=1))
    model.config._attn_implementation = "warpwave"  # Past the check at load.
    with pytest.raises(RuntimeError, match="size"):
        model(tokens(1, 4, "cpu"), attention_mask=mask and torch.tensor(mask))


@pytest.mark.parametrize("padding", [None, [[0, 1, 1, 1]]])
@pytest.mark.parametrize("name", ["causal", "bidirectional"])
def test_our_mask_is_refused_once_a_model_has_padded_it_out_to_its_keys(name, padding, device):
    # DeepSeek-V4 does so in Transformers 5.17.
    function = getattr(hf.masking_utils, f"{name}_mask_function")
    padding = padding and torch.tensor(padding, device=device)
    mask = build_mask(1, 4, 4, mask_function=function, attention_mask=padding, device=device)
    q = torch.randn(1, 2, 4, 16, device=device)
    with refused("attention_mask of shape"):
        attend(torch.nn.Module(), q, q, q, torch.nn.functional.pad(mask, (0, 4 - mask.shape[-1])))


@pytest.mark.parametrize("route", ["position_ids", "cu_seq_lens"])
def test_packing_under_chunked_attention_is_refused(route, device):
    offsets = torch.tensor([0, 3, 9], device=device)
    inputs = {
        "position_ids": {"position_ids": packed_positions([[3, 6]], device), "use_cache": False},
        "cu_seq_lens": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    }[route]
    with refused("chunked attention"):
        build("llama4_text", device)(tokens(1, 9, device), **inputs)


@pytest.mark.parametrize("static", [False, True])
def test_packing_after_cached_tokens_is_refused(static, device, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    model, ids = build("llama", device), tokens(1, 5, device)
    cache = hf.StaticCache(model.config, max_cache_len=16) if static else hf.DynamicCache()
    with torch.no_grad():
        model(ids, past_key_values=cache)
        with refused("already holds tokens"):
            model(ids, past_key_values=cache, position_ids=torch.tensor([[5, 6, 0, 1, 2]], device=device))


@pytest.mark.parametrize(
    ("queries", "keys", "cause", "error"),
    [
        ([0, 2, 6], None, "both be given", ValueError),
        ([0, 2, 6], [0, 3, 6], "cu_seq_lens_k to equal", NotImplementedError),
        ([0, 2, 9], [0, 2, 9], "rise from 0 to 6", ValueError),
        ([0, 4, 2, 6], [0, 4, 2, 6], "rise from 0 to 6", ValueError),
    ],
)
def test_wrong_cu_seq_lens_are_refused(queries, keys, cause, error, device, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    queries, keys = torch.tensor(queries, device=device), keys and torch.tensor(keys, device=device)
    with refused(cause, error):
        build("llama", device)(tokens(1, 6, device), cu_seq_lens_q=queries, cu_seq_lens_k=keys)


@pytest.mark.parametrize("cause", ["cross-attention", "as many keys as queries"])
def test_cu_seq_lens_are_refused_where_the_keys_are_other_tokens(cause, device):
    model, ids = build("bert", device, is_decoder=True, add_cross_attention=True), tokens(1, 6, device)
    offsets = torch.tensor([0, 2, 6], device=device)
    if cause == "cross-attention":
        inputs = {"encoder_hidden_states": torch.randn(1, 6, 128, device=device)}
    else:
        inputs = {"past_key_values": model.bert(ids, use_cache=True).past_key_values}
    with refused(cause):
        model(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, **inputs)


def test_continuous_batching_is_refused(device):
    with refused("warpwave.* is not supported", ValueError):
        build("llama", device).init_continuous_batching()
