"""Tiny models whose greedy replies are text, and the ways in which the tests of text load them."""

import math
import string

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

import warpwave as ww
from tests.llm.generation import checkpoints

LETTERS = string.ascii_lowercase.encode()
WORDS = ["the", "cat", "café", "naïve", "日本語", "😀", "👩‍💻", "€5", "Ωμέγα", "END", "a", ".", "\n", "  "]


def save(folder, says=LETTERS, **options):
    """A model in floats whose other tokens all have the logit 0, which is almost never the best."""
    saved = checkpoints.save(folder, **options)
    head = saved.twin.lm_head.weight
    head[sorted(set(range(len(head))) - set(says))] = 0
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": head.half()}, folder / "model.safetensors", {"format": "pt"})
    return saved


def load(folder, device, **options):
    """In float32, to agree with the twin. A GPU runs the kernels; the interpreter would be too slow."""
    backend = "reference" if device == "cpu" else "portable"
    return ww.load(folder, **{"device": device, "dtype": torch.float32, "backend": backend} | options)


def flags(device):
    """As `load`, for a command."""
    return ["--device", device, "--dtype", "float32", "--backend", "reference" if device == "cpu" else "portable"]


def continuation(twin, text, count):
    return bytes(checkpoints.greedy(twin, [checkpoints.BOS, *text.encode()], count)).decode()


def answer(twin, messages, count):
    """What the twin says next, by Transformers' own use of the template."""
    tokens = checkpoints.byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return bytes(checkpoints.greedy(twin, tokens, count)).decode()


def perplexity(twin, documents, window, stride):
    """Transformers' perplexity and the count of tokens, with the labels of earlier windows masked."""
    total = count = 0
    for tokens in documents:
        labels = torch.tensor([tokens])
        for start in range(0, len(tokens), stride):
            wanted = labels[:, start : start + window]
            if predicted := int((wanted[:, 1:] >= 0).sum()):
                loss = twin(torch.tensor([tokens[start : start + window]]), labels=wanted.clone()).loss
                total, count = total + predicted * loss.item(), count + predicted
            wanted[:] = -100
    return math.exp(total / count), count


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def merged_bytes():
    """Byte-level BPE, as in Llama 3 and Qwen. Some tokens end one character and begin the next."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=285, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(WORDS), "本語", "日月", "日本"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def byte_fallback():
    """As in Llama 2 and Mistral: a word's token holds the space before it, and rare characters are spelt in bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "a"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), *"▁thecaEND."]
    return LlamaTokenizer({piece: number for number, piece in enumerate(pieces)}, merges, add_bos_token=True)
