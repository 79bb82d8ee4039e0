"""What `ww.load` returns."""

import os
from collections.abc import Generator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from warpwave.llm import generate, lora, perplexity
from warpwave.llm.chat import Chat
from warpwave.llm.engine import Engine
from warpwave.llm.generate import Settings
from warpwave.llm.vocabulary import Vocabulary


class Model(nn.Module):
    """A language model for inference. It stays on the devices and in the dtype that it was loaded with."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.network, self.engine, self.vocabulary = engine.network, engine, vocabulary
        self.context, self.dtype, self.device = engine.context, self.network.dtype, self.network.stages[0].device
        self.eval()

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer

    def forward(self, input_ids: Tensor) -> Tensor:
        """Logits (batch, length, vocabulary) for ids (batch, length), on the last of the model's devices."""
        if isinstance(input_ids, str):
            raise TypeError("the model takes token ids; for a text, call model.generate")
        ids, vocab = torch.as_tensor(input_ids), self.network.config.vocab
        if ids.dim() != 2 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ValueError(f"input_ids is {ids.dtype} {tuple(ids.shape)}; it must be integers, (batch, length)")
        if ids.shape[1] > self.context:
            raise ValueError(f"input_ids has {ids.shape[1]} tokens, which is past {generate.room(self.engine)}")
        ids = ids.long()
        if len(stray := ids[(ids < 0) | (ids >= vocab)]):
            raise ValueError(f"input_ids has token {int(stray[0])}, and the model's vocabulary has {vocab}")
        with self.engine.running():
            return self.network.head(self.network(ids))

    def generate(self, prompt: Any, **settings: Any) -> Any:
        """The continuation of a text as text, or of token ids as a list of ids; for a list of prompts, a list of those.

        Args:
            max_new_tokens: 256 by default.
            temperature: 0.7 by default; 0 is greedy.
            top_k, top_p, min_p, repetition_penalty: as in Transformers, and off by default.
            seed: prompt i of a list takes `seed + i`. By default one is drawn from torch's generator.
            stop: a string or several. The text ends before the first.
            stop_tokens: ids that end a reply, in place of the model's own. A reply in ids includes the one that did.
        """
        chosen = Settings.of(self.vocabulary, **settings)
        prompts, batched = _listed(prompt)
        ids, as_text = [self._prompt(one) for one in prompts], any(isinstance(one, str) for one in prompts)
        replies = generate.batch(self.engine, self.vocabulary, ids, chosen, as_text)
        results = [text if isinstance(one, str) else new for one, (text, new) in zip(prompts, replies, strict=True)]
        return results if batched else results[0]

    def stream(self, prompt: Any, **settings: Any) -> Generator[str, None, None]:
        """`generate` for one prompt, in pieces of text as they come."""
        chosen = Settings.of(self.vocabulary, **settings)
        prompts, _ = _listed(prompt)
        if len(prompts) != 1:
            raise ValueError(f"stream takes one prompt, not {len(prompts)}; generate takes a list")
        request = generate.request_of(self.engine, self._prompt(prompts[0]), chosen)
        return (piece for _, piece in generate.complete(self.engine, self.vocabulary, [request], chosen))

    def chat(self, system: str | None = None, *, template: str | None = None) -> Chat:
        """A new conversation. `template` is Jinja, in place of the tokenizer's."""
        return Chat(self.engine, self.vocabulary, system, template)

    def perplexity(self, text: str | Sequence[Any], *, window: int | None = None, stride: int | None = None) -> float:
        """Of a text or of token ids, or of a list of those, each read in windows that start `stride` apart."""
        documents = [self._ids(document) for document in _listed(text)[0]]
        return perplexity.score(self.engine, documents, window, stride).perplexity

    def load_adapter(self, folder_or_hub_id: str | os.PathLike[str] | None) -> None:
        """Use a LoRA adapter in PEFT's format from now on, in place of any other; or with None, none."""
        updates = {} if folder_or_hub_id is None else lora.read(folder_or_hub_id, self.network.config)
        with self.engine.running():
            self.engine.forget()
            lora.apply(self.network, updates)

    def _prompt(self, prompt: Any) -> Sequence[int]:
        if isinstance(prompt, str):
            generate.check_length(self.engine, self.vocabulary, prompt)
        return self._ids(prompt)

    def _ids(self, prompt: Any) -> Sequence[int]:
        prompt = generate.plain(prompt)
        if not isinstance(prompt, str | list | tuple):
            hint = "; for a conversation, use model.chat()" if isinstance(prompt, dict) and "role" in prompt else ""
            raise TypeError(f"a prompt must be a string or a list of token ids, not {type(prompt).__name__}{hint}")
        return self.vocabulary.encode(prompt) if isinstance(prompt, str) else prompt

    def _apply(self, fn: Any, recurse: bool = True) -> "Model":
        """`.to()`, `.half()` and the like: graphs and the cache could not follow a change."""
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        if ((changed := fn(probe)).device, changed.dtype) != (probe.device, probe.dtype):
            raise NotImplementedError("a loaded model cannot be moved or converted; give ww.load a device and a dtype")
        return self


def _listed(given: Any) -> tuple[Sequence[Any], bool]:
    """The prompts, and whether they came as a list."""
    given = generate.plain(given)
    if isinstance(given, list | tuple) and not any(isinstance(x, Number) or getattr(x, "ndim", 1) == 0 for x in given):
        return given, True
    return [given], False
