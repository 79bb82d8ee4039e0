"""Tiny seeded checkpoints for `ww.load`, each with a Transformers twin in float32 that has the very same weights.

The weights are large enough that attention, positions, biases and norm weights all change the greedy tokens.
"""

import copy
import random
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.quant.formats import written

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
VOCAB, BOS, EOS, END_OF_TURN = 272, 256, 257, 258
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPECIAL = ["<s>", "</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]


class Saved(NamedTuple):
    folder: Path
    twin: hf.PreTrainedModel


def save(folder, family="llama", format=None, *, act_order=False, layers=None, tokenizer=True, seed=0, **overrides):
    """`format` is None for float16, or one of `written.FORMATS` for 4 bits in groups of 32.

    `layers` maps ends of names to `written.matrix`'s options, or to None for a layer that stays in floats.
    `overrides` go to the config.
    """
    folder, settings = Path(folder), copy.deepcopy(SIZES | overrides)
    config = hf.AutoConfig.for_model(family, architectures=[f"{family.title()}ForCausalLM"], **settings)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        twin = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
        for name, x in twin.named_parameters():
            x.copy_(_drawn(name, x).half())
        made = _quantise(twin, {"lm_head": None} | (layers or {}), act_order) if format else {}
    plain = {name: x.half() for name, x in twin.named_parameters() if name.removesuffix(".weight") not in made}
    content = config.to_diff_dict() | {"dtype": "float16"}
    if format:
        order = {"desc_act": act_order} if format.startswith("gptq") else {}
        written.save(folder, made, format, written.settings_of(format) | order, plain, content)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(plain, folder / "model.safetensors", {"format": "pt"})
        written.write_json(folder / "config.json", content)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return Saved(folder, twin)


def byte_tokenizer():
    """A token for each byte, whose id is its value, and then the special ones. A text starts with BOS."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(byte): byte for byte in shown} | {chr(256 + place): byte for place, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL + [f"<|spare{number}|>" for number in range(VOCAB - 256 - len(_SPECIAL))])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def logits(twin, tokens):
    """(tokens, vocabulary)"""
    with torch.no_grad():
        return twin(torch.tensor([tokens], device=twin.device), use_cache=False).logits[0]


def greedy(twin, tokens, count):
    """The twin's next `count` tokens, with no cache and no stop."""
    reply = []
    for _ in range(count):
        reply.append(int(logits(twin, [*tokens, *reply])[-1].argmax()))
    return reply


def _drawn(name, like):
    if "norm" in name:
        return torch.rand_like(like) + 0.5
    if name.endswith("bias"):
        return torch.randn_like(like) * 0.5
    return torch.randn_like(like) * 1.2 / like.shape[1] ** 0.5


def _quantise(twin, layers, act_order):
    """As in real checkpoints, layers that share an input share an order, unless `layers` gives them one."""
    made, orders = {}, {}
    for name, module in twin.named_modules():
        own = next((own for end, own in layers.items() if name.endswith(end)), {})
        if isinstance(module, torch.nn.Linear) and own is not None:
            matrix = written.matrix(module.in_features, module.out_features, **own)
            if act_order and "order" not in own:
                shared = name if name.endswith(("o_proj", "down_proj")) else name.rpartition(".")[0]
                order = orders.setdefault(shared, torch.randperm(module.in_features))
                matrix = matrix._replace(g_idx=matrix.g_idx[order])
            made[name] = matrix
            module.weight = torch.nn.Parameter(matrix.weights, requires_grad=False)
    return made
