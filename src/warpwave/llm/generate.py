"""From prompts and settings to requests, and from their tokens to text."""

import contextlib
import dataclasses
import operator
import warnings
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import torch

from warpwave.llm.engine import Engine, Request
from warpwave.llm.reply import Reply
from warpwave.llm.sampling import Sampling
from warpwave.llm.vocabulary import Vocabulary

_HUGE = 2**20  # characters
_INSTEAD = {
    "do_sample": "temperature=0 is greedy, and any other samples",
    **dict.fromkeys(["max_length", "max_tokens"], "use max_new_tokens"),
    "stop_strings": "use stop",
    "eos_token_id": "use stop_tokens",
    **dict.fromkeys(["attention_mask", "pad_token_id"], "give a list of prompts, with no padding"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `generate`."""

    sampling: Sampling
    max_new_tokens: int
    seed: int
    stop: Sequence[str]
    stop_tokens: frozenset[int]

    @classmethod
    def of(
        cls,
        vocabulary: Vocabulary,
        *,
        max_new_tokens: int = 256,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        **sampling: Any,
    ) -> "Settings":
        if unknown := sampling.keys() - {field.name for field in dataclasses.fields(Sampling)}:
            advice = _INSTEAD.get(min(unknown), "Transformers' generate has more samplers")
            raise TypeError(f"generation has no setting {min(unknown)!r}; {advice}")
        chosen = Sampling(**{name: plain(value) for name, value in sampling.items() if value is not None})
        if _whole("max_new_tokens", max_new_tokens) < 0:
            raise ValueError(f"max_new_tokens is {max_new_tokens}; it must be 0 or more")
        stops = _several(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop is {stop!r}; it must be strings that are not empty")
        if seed is None:
            seed = 0 if chosen.greedy else int(torch.randint(2**62, (), device="cpu"))
        ids = [
            _whole("a stop token", x) for x in _several(vocabulary.stop_tokens if stop_tokens is None else stop_tokens)
        ]
        return cls(chosen, int(max_new_tokens), _whole("seed", seed), stops, frozenset(ids))


def request_of(engine: Engine, prompt: Sequence[int], settings: Settings, number: int = 0) -> Request:
    """The request that is `number` in its batch."""
    if not (tokens := checked(engine, prompt, "prompt")):
        raise ValueError("the prompt is empty, and this model's tokenizer has no token to start a text with")
    if len(tokens) >= engine.context:
        raise ValueError(f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in {room(engine)}")
    end = min(len(tokens) + settings.max_new_tokens, engine.context)
    return Request(tokens, end, settings.seed + number, settings.stop_tokens, ended=end == len(tokens))


def checked(engine: Engine, ids: Sequence[int], what: str) -> list[int]:
    tokens, vocab = [_whole("a token", token) for token in ids], engine.network.config.vocab
    if (stray := next((token for token in tokens if not 0 <= token < vocab), None)) is not None:
        raise ValueError(f"the {what} has token {stray}, and the model's vocabulary has {vocab}")
    return tokens


def check_length(engine: Engine, vocabulary: Vocabulary, text: str) -> None:
    """Refuse a huge text without counting its tokens."""
    if len(text) > _HUGE and len(vocabulary.beginning(text, engine.context)) == engine.context:
        raise ValueError(f"the prompt has {len(text)} characters, which leaves no room for a reply in {room(engine)}")


def room(engine: Engine) -> str:
    """The context, and how to get more, to end a message with."""
    reach = engine.network.config.rope.reach
    more = f"context= or --context raises it, up to {reach}" if engine.context < reach else "rope scaling extends it"
    return f"the context of {engine.context}; {more}"


def batch(
    engine: Engine, vocabulary: Vocabulary, prompts: Sequence[Sequence[int]], settings: Settings, as_text: bool = True
) -> list[tuple[str, list[int]]]:
    """The text and the tokens of each reply."""
    requests = [request_of(engine, tokens, settings, number) for number, tokens in enumerate(prompts)]
    texts = dict.fromkeys(requests, "")
    for request, piece in complete(engine, vocabulary, requests, settings, as_text):
        texts[request] += piece
    return [(texts[request], request.tokens[len(ids) :]) for request, ids in zip(requests, prompts, strict=True)]


def complete(
    engine: Engine, vocabulary: Vocabulary, requests: Sequence[Request], settings: Settings, as_text: bool = True
) -> Generator[tuple[Request, str], None, None]:
    """Run the requests, and yield the pieces of their text. With neither `as_text` nor stop strings there are none."""
    prompts = {request: len(request.tokens) for request in requests}
    decoded = requests if as_text or settings.stop else ()
    replies = {request: Reply(vocabulary.decode, request.tokens, settings.stop) for request in decoded}
    with contextlib.closing(engine.serve(requests, settings.sampling)) as served:
        for request in served:
            piece, closed = "", request.tokens[-1] in request.stop_tokens
            if reply := replies.get(request):
                piece = "" if closed else reply.add(request.tokens[-1])
                if reply.stopped:
                    request.ended = True
                piece += reply.finish() if request.ended else ""
                closed |= reply.stopped
            if request.ended and not closed and (made := request.end - prompts[request]) < settings.max_new_tokens:
                warnings.warn(f"the reply was cut off after {made} tokens, at the end of {room(engine)}", stacklevel=3)
            if piece:
                yield request, piece


def plain(given: Any) -> Any:
    """Python's numbers in place of NumPy's or PyTorch's."""
    return given.tolist() if hasattr(given, "tolist") else given


def _several(given: Any) -> list[Any]:
    given = plain(given)
    return [] if given is None else list(given) if isinstance(given, Iterable) and type(given) is not str else [given]


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)
