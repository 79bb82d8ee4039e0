"""Tiny random models, batches for them, and the comparison with eager attention."""

import copy

import torch
import transformers as hf

from warpwave.compat.transformers import register, watch
from warpwave.llm.training import recomputing

VOCAB = 61
LAYERS = 2
WINDOW = 5
DECODERS = ["llama", "qwen2", "mistral", "gpt2"]
FAMILIES = [*DECODERS, "bert"]
FRAMES = 70  # that Whisper's encoder attends to
IMAGE_TOKEN = VOCAB
IMAGE_LENGTH = 9  # Gemma 3's tokens for one image; more than the window

_COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
# Head dim 64, for hopper. Weights larger than the default make a wrong mask move the logits by a lot.
_SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": LAYERS, "initializer_range": 0.08}
_LLAMA = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 64}
# Every token takes both of two experts, so that rounding cannot change its route.
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
_SMALL_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, **_MIXED, "use_sliding_window": True},
    "mistral": {**_LLAMA, "sliding_window": WINDOW},
    "gpt2": {
        "n_inner": 64,
        "attn_pdrop": 0,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "bert": {"intermediate_size": 64, "attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "modernbert": {"intermediate_size": 64, "local_attention": 6, "global_attn_every_n_layers": 2},
    "persimmon": {"intermediate_size": 64},
    "qwen2_moe": {**_LLAMA, **_MIXED, **_EXPERTS, **_SMALL_EXPERTS, "num_experts": 2, "use_sliding_window": True},
    "gemma2": {**_LLAMA, **_MIXED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 20},  # A cap that bites.
    "gemma3_text": {**_LLAMA, **_MIXED},
    "gpt_oss": {**_LLAMA, **_MIXED, **_EXPERTS, "num_local_experts": 2, "num_attention_heads": 8},
    "llama4_text": {**_LLAMA, "intermediate_size_mlp": 64, "moe_layers": [], "attention_chunk_size": WINDOW},
    "t5": {
        "d_kv": 64,
        "d_ff": 64,
        "num_decoder_layers": LAYERS,
        "dropout_rate": 0,
        "decoder_start_token_id": 0,
        "feed_forward_proj": "gated-gelu",  # Rounding can switch a ReLU, and so its whole gradient.
    },
    "vit": {"intermediate_size": 64, "image_size": 24, "patch_size": 2, "num_labels": VOCAB},
    "whisper": {
        "decoder_layers": LAYERS,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "num_mel_bins": 8,
        "max_source_positions": FRAMES,
        "init_std": 0.08,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
}
_AUTO = {
    "bert": hf.AutoModelForMaskedLM,
    "modernbert": hf.AutoModelForMaskedLM,
    "gemma3": hf.AutoModelForImageTextToText,
    "t5": hf.AutoModelForSeq2SeqLM,
    "vit": hf.AutoModelForImageClassification,
    "whisper": hf.AutoModelForSpeechSeq2Seq,
}


def configure(family, **settings):
    if family != "gemma3":
        return hf.AutoConfig.for_model(family, **{**_COMMON, **_SIZES, **_SETTINGS[family], **settings})
    return hf.Gemma3Config(
        text_config=configure("gemma3_text", vocab_size=VOCAB + 1, **settings),
        vision_config={**_SIZES, "intermediate_size": 64, "image_size": 12, "patch_size": 2, "vision_use_head": False},
        mm_tokens_per_image=IMAGE_LENGTH,
        image_token_index=IMAGE_TOKEN,
    )


def build(family, device, attention="warpwave", **settings):
    """A float32 model in eval mode. Models of one family have the same weights."""
    register()
    auto = _AUTO.get(family, hf.AutoModelForCausalLM)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        model = auto.from_config(configure(family, **settings), attn_implementation=attention)
        for name, weight in model.named_parameters():
            if name.endswith(("sinks", "relative_attention_bias.weight", "mm_input_projection_weight")):
                torch.nn.init.normal_(weight, std=0.08 if "projection" in name else 1)  # They start at or near 0.
    return model.to(device).eval()


def checkpointed(model, reentrant=False):
    recomputing.enable(model, {"use_reentrant": reentrant})
    return model


def cast(inputs, model):
    """The inputs, with those that are floating in the model's dtype."""
    floats = [name for name, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point()]
    return inputs | {name: inputs[name].to(model.dtype) for name in floats}


def tokens(batch, length, device):
    return torch.randint(1, VOCAB, (batch, length)).to(device)


def padding_mask(side, lengths, device):
    index, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    return ((index if side == "right" else index.flip(0)) < lengths).long().to(device)


def packed_positions(rows, device):
    """Positions for rows that each hold documents of the given lengths."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device)


def separate_logits(model, ids, rows):
    """The logits of a packed batch, with each document run on its own."""
    documents = [row.split(lengths) for row, lengths in zip(ids, rows, strict=True)]
    return torch.stack([torch.cat([model(document[None]).logits[0] for document in row]) for row in documents])


def with_gradients(model, logits):
    """The logits, and the gradient of every trainable weight under a loss on them.

    Those of sinks and bias tables come again on their own, or the larger gradients would set their tolerance.
    """
    targets = torch.arange(logits[..., 0].numel(), device=logits.device) % VOCAB
    torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), targets).backward()
    weights = dict(model.named_parameters())
    everything = [weight.grad.flatten() for weight in weights.values() if weight.grad is not None]
    own = [weight.grad.flatten() for name, weight in weights.items() if "sinks" in name or "attention_bias" in name]
    return logits, *(torch.cat(group) for group in (everything, own) if group)


def generation_logits(model, inputs, steps, **settings):
    """The logits of each step of `generate`. The tokens are dictated, since rounding can flip a close choice."""
    result = model.generate(
        **inputs,
        max_new_tokens=steps,
        prefix_allowed_tokens_fn=lambda row, ids: [2 + len(ids)],
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True, **settings},
    )
    return (torch.stack(result.logits),)


def assert_matches_eager(model, run, expected=None, *, backend, dtype=None):
    """`run(model)`, a tuple of tensors, is what `expected` (or `run`) gives with eager attention in float32.

    In float32 the error may be 2e-5 of the largest value. In bfloat16, the only choice on hopper, it may be three
    times that of eager attention, plus epsilon times the largest value. Returns the watch.
    """
    dtype = dtype or (torch.bfloat16 if backend == "hopper" else torch.float32)

    def eager(precision):
        twin = copy.deepcopy(model).to(precision)
        twin.set_attn_implementation("eager")
        with watch() as stray:
            results = (expected or run)(twin)
        assert stray.calls == 0
        return results

    with watch() as seen:
        results = run(copy.deepcopy(model).to(dtype))
    assert seen.backends == {backend}

    # Not float64: eager takes its softmax in float32, where float64's mask value is -inf and padded rows turn NaN.
    exact = eager(torch.float32)
    if dtype == torch.float32:
        limits = [2e-5 * value.abs().max() for value in exact]
    else:
        limits = [
            3 * (rough - value).abs().max() + torch.finfo(dtype).eps * value.abs().max()
            for rough, value in zip(eager(dtype), exact, strict=True)
        ]
    for result, value, limit in zip(results, exact, limits, strict=True):
        assert result.shape == value.shape
        assert (result - value).abs().max() <= limit
    return seen
