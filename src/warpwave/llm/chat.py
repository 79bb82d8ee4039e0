"""A conversation, whose earlier turns stay in the cache."""

import contextlib
import dataclasses
import warnings
from collections.abc import Generator
from typing import Any

from warpwave.llm import generate
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine, Request
from warpwave.llm.generate import Settings
from warpwave.llm.sources import explained
from warpwave.llm.vocabulary import Vocabulary

_TRANSCRIPT = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(message.role, '') + message.content + '\\n' }}"
    "{% endfor %}Assistant:"
)
_NEXT_TURN = "\nUser:"


class Chat:
    """Made by `model.chat()`. `messages` is the conversation as Transformers takes it, and may be edited."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, system: str | None, template: str | None) -> None:
        self._engine, self._vocabulary, self._template, self._holding = engine, vocabulary, template, Holding()
        if not vocabulary.tokenizer.chat_template and template is None:
            warnings.warn(
                "the model has no chat template, so the turns are written as User: and Assistant:", stacklevel=3
            )
            self._template = _TRANSCRIPT
        self.messages: list[dict[str, str]] = [] if system is None else [{"role": "system", "content": system}]
        self.latest: Request | None = None
        self._left_out: list[dict[str, str]] = []

    def reply(self, message: str, **settings: Any) -> str:
        """Takes the settings of `generate`."""
        return "".join(self.stream(message, **settings))

    def stream(self, message: str, **settings: Any) -> Generator[str, None, None]:
        """The reply in pieces. If it is broken off, what has come stays in the conversation."""
        if not isinstance(message, str):
            raise TypeError(f"a message must be a string, not {type(message).__name__}")
        chosen, asked = Settings.of(self._vocabulary, **settings), {"role": "user", "content": message}
        if self._template is _TRANSCRIPT:
            chosen = dataclasses.replace(chosen, stop=[*chosen.stop, _NEXT_TURN])
        request = generate.request_of(self._engine, self._prompt(asked, chosen.max_new_tokens), chosen)
        request.holding, request.keeps_pages = self._holding, True
        return self._pieces(asked, request, chosen)

    def _pieces(self, asked: dict[str, str], request: Request, settings: Settings) -> Generator[str, None, None]:
        if self.latest is not None:  # Its stream may have been left open.
            self.latest.ended = True
        self.latest, answer = request, {"role": "assistant", "content": ""}
        with contextlib.closing(generate.complete(self._engine, self._vocabulary, [request], settings)) as pieces:
            for _, piece in pieces:
                if not answer["content"] and (piece := piece.lstrip(" ")):
                    self.messages += [asked, answer]
                if piece:
                    answer["content"] += piece
                    yield piece
        if not answer["content"] and self.latest is request:
            self.messages += [asked, answer]

    def _prompt(self, asked: dict[str, str], reply_tokens: int) -> list[int]:
        """When the context is full the oldest turns are left out, enough of them for the prefix to serve a while."""
        context = self._engine.context
        system = [message for message in self.messages[:1] if message["role"] == "system"]
        turns = [*self.messages[len(system) :], asked]
        first = len(self._left_out) if turns[:-1][: len(self._left_out)] == self._left_out else 0
        tokens = self._tokens(system + turns[first:])
        if len(tokens) + min(reply_tokens, context // 4) <= context:
            return tokens
        for first in (i for i in range(first + 1, len(turns)) if turns[i]["role"] == "user"):  # noqa: B020
            if len(tokens := self._tokens(system + turns[first:])) <= context // 2:
                break
        if first and len(tokens) < context:
            self._left_out = turns[:first]
            room = generate.room(self._engine)
            warnings.warn(f"the first {first} messages are left out, to fit {room}", stacklevel=3)
        return tokens

    def _tokens(self, messages: list[dict[str, str]]) -> list[int]:
        with explained("the chat template refuses the conversation"):
            text = self._vocabulary.tokenizer.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        return self._vocabulary.encode(text, opened=False)
