"""A conversation, whose earlier turns stay in the cache."""

import bisect
import contextlib
import dataclasses
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from warpwave.llm import generate
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine, Request
from warpwave.llm.generate import Settings
from warpwave.llm.template import Template
from warpwave.llm.vocabulary import Vocabulary


class _Cut(NamedTuple):
    """How many messages the model no longer sees. It holds while the conversation begins with those that forced it."""

    hidden: int = 0
    forced_by: Sequence[dict[str, str]] = ()


class Chat:
    """Made by `model.chat()`. `messages` is the conversation as Transformers takes it, and may be edited."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, system: str | None, template: str | None) -> None:
        for name, given in (("system", system), ("template", template)):
            if not isinstance(given, str | None):
                raise TypeError(f"{name} must be a string, not {type(given).__name__}")
        self.messages: list[dict[str, str]] = [] if system is None else [{"role": "system", "content": system}]
        self.latest: Request | None = None
        self._engine, self._vocabulary, self._holding = engine, vocabulary, Holding()
        self._template = Template(vocabulary, template, self.messages)
        self._cut = _Cut()

    def reply(self, message: str, **settings: Any) -> str:
        """Takes the settings of `generate`."""
        return "".join(self.stream(message, **settings))

    def stream(self, message: str, **settings: Any) -> Generator[str, None, None]:
        """The reply in pieces. If it is broken off, what has come stays in the conversation."""
        chosen = self._settings(settings)
        asked = {"role": "user", "content": message}
        prompt, cut = self._prompt(asked, chosen.max_new_tokens)
        request = generate.request_of(self._engine, prompt, chosen)
        request.holding, request.keeps_pages = self._holding, True
        return self._pieces(asked, cut, request, chosen)

    def alternatives(self, messages: Sequence[str], **settings: Any) -> list[str]:
        """The reply that each would get as the next message, as one batch. The conversation stays as it is."""
        if isinstance(messages, str):
            raise TypeError("alternatives takes a list of messages, not one string")
        chosen, prompts = self._settings(settings), []
        for message in messages:  # Before Python 3.12 a comprehension would take the blame for a warning.
            prompts.append(self._prompt({"role": "user", "content": message}, chosen.max_new_tokens)[0])
        return [text.lstrip(" ") for text, _ in generate.batch(self._engine, self._vocabulary, prompts, chosen)]

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        chosen = Settings.of(self._vocabulary, **given)
        ids = self._template.stop_tokens if given.get("stop_tokens") is None else chosen.stop_tokens
        return dataclasses.replace(chosen, stop=[*chosen.stop, *self._template.stop], stop_tokens=ids)

    def _pieces(
        self, asked: dict[str, str], cut: _Cut, request: Request, settings: Settings
    ) -> Generator[str, None, None]:
        if self.latest is not None:  # Its stream may have been left open.
            self.latest.ended = True
        self.latest, self._cut, answer = request, cut, {"role": "assistant", "content": ""}
        with contextlib.closing(generate.complete(self._engine, self._vocabulary, [request], settings)) as pieces:
            for _, piece in pieces:
                if not answer["content"] and (piece := piece.lstrip(" ")):
                    self.messages += [asked, answer]
                if piece:
                    answer["content"] += piece
                    yield piece
        if not answer["content"] and self.latest is request:
            self.messages += [asked, answer]

    def _prompt(self, asked: dict[str, str], reply_tokens: int) -> tuple[list[int], _Cut]:
        """When the context is full the oldest turns are left out, enough of them for the prefix to serve a while."""
        self._check(asked["content"])
        context, tokens_of = self._engine.context, self._template.tokens
        system = [first for first in self.messages[:1] if first["role"] == "system"]
        turns = [*self.messages[len(system) :], asked]
        holds = turns[:-1][: len(self._cut.forced_by)] == self._cut.forced_by
        cut = self._cut if holds else _Cut()
        tokens = tokens_of(system + turns[cut.hidden :])
        starts = [i for i in range(cut.hidden + 1, len(turns)) if turns[i]["role"] == "user"]
        if len(tokens) + max(min(reply_tokens, context // 4), 1) <= context or not starts:
            return tokens, cut
        fitting = bisect.bisect_left(starts[:-1], True, key=lambda i: len(tokens_of(system + turns[i:])) <= context / 2)
        first = starts[fitting]
        if len(tokens := tokens_of(system + turns[first:])) < context:
            room = generate.room(self._engine)
            warnings.warn(f"the first {first} messages are left out, to fit {room}", stacklevel=3)
        return tokens, _Cut(first, turns)

    def _check(self, message: str) -> None:
        if not isinstance(message, str):
            raise TypeError(f"a message must be a string, not {type(message).__name__}")
        generate.check_length(self._engine, self._vocabulary, message)
        for number, earlier in enumerate(self.messages):
            if not isinstance(earlier, Mapping) or not isinstance(earlier.get("role"), str):
                raise ValueError(f'messages[{number}] must be like {{"role": "user", "content": "Hello"}}')
