"""Checkpoints and text small enough to train on in a second."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 320
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
_FAMILIES = {
    "llama": {**_SIZES, "intermediate_size": 64, "num_key_value_heads": 1},
    "gemma2": {**_SIZES, "intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16},
    "gpt2": _SIZES,
    "bert": {**_SIZES, "intermediate_size": 64},
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 2},
    "lfm2": {**_SIZES, "intermediate_size": 64, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
}


def sentences(count=60):
    """Documents of a few sentences each, regular enough to be learnt in a few steps."""
    choose = random.Random(0)
    words = (["The cat", "A dog", "One café"], ["sees", "likes", "finds"], ["the sea.", "a tree.", "some milk."])
    return [
        " ".join(" ".join(map(choose.choice, words)) for _ in range(choose.randint(1, 4))) + "\nThe end."
        for _ in range(count)
    ]


def save_model(folder, family="llama", **overrides):
    """Write a randomly initialised model of that family, with a tokenizer, and return the folder."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(), trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)

    options = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**options, **_FAMILIES[family], **overrides})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
