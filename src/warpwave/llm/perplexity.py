"""How well a model predicts a text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from warpwave.llm import generate
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine
from warpwave.llm.vocabulary import Vocabulary

_USUAL_WINDOW = 2048
_MOST_LOGITS = 2**24  # that are held at once


class Score(NamedTuple):
    perplexity: float
    tokens: int  # that were predicted


def encoded(vocabulary: Vocabulary, texts: Iterable[str], most: int | None = None) -> list[list[int]]:
    """The tokens of each text, until there are `most` in all."""
    if most is None:
        return [vocabulary.encode(text) for text in texts]
    documents = []
    for text in texts:
        documents.append(vocabulary.beginning(text, most))
        if not (most := most - len(documents[-1])):
            break
    return documents


def score(
    engine: Engine,
    documents: Sequence[Sequence[int]],
    window: int | None = None,
    stride: int | None = None,
    progress: bool | None = False,
) -> Score:
    """Each document is read in windows that start `stride` apart. A token counts in the first that can predict it."""
    window = min(engine.context, _USUAL_WINDOW) if window is None else window
    stride = window if stride is None else stride
    if type(window) is not int or not 2 <= window <= engine.context:
        raise ValueError(f"window is {window!r}; it must be 2 or more, and fit {generate.room(engine)}")
    if type(stride) is not int or not 1 <= stride <= window:
        raise ValueError(f"stride is {stride!r}; it must be from 1 to the window of {window}")
    documents = [generate.checked(engine, tokens, "text") for tokens in documents]
    windows = [(tokens, *place) for tokens in documents for place in _windows(len(tokens), window, stride)]
    count, total = sum(end - first for _, _, first, end in windows), 0.0
    if not count:
        raise ValueError("the text is too short: there is nothing to predict without two tokens")
    hidden = None if progress is None else not progress
    for tokens, start, first, end in tqdm(windows, "Scoring", leave=False, unit="window", disable=hidden):
        with engine.running():
            total += _loss(engine, list(tokens[start:end]), first - start)
        if not math.isfinite(total):
            raise FloatingPointError("the model's logits are not finite. If it overflows float16, load it as bfloat16")
    return Score(math.exp(min(total / count, 709)), count)


def _windows(length: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Where each starts, where its predictions start, and where it ends."""
    done = 0
    for start in range(0, length, stride):
        first, done = max(start + 1, done), min(start + window, length)
        if first < done:
            yield start, first, done


def _loss(engine: Engine, tokens: list[int], first: int) -> float:
    """Through the cache, a chunk at a time, as a prompt is read."""
    network, holding, total = engine.network, Holding(), 0.0
    rows = max(_MOST_LOGITS // network.config.vocab, 1)
    engine.cache.reserve(holding, len(tokens) - 1, ())
    try:
        for start in range(0, len(tokens) - 1, engine.chunk):
            hidden = engine.extend(holding, tokens[:-1][start : start + engine.chunk])
            targets = torch.tensor(tokens[start + 1 : start + 1 + len(hidden)], device=hidden.device)
            for row in range(max(first - 1 - start, 0), len(hidden), rows):
                logits = network.head(hidden[row : row + rows]).float()
                total += cross_entropy(logits, targets[row : row + rows], reduction="sum").item()
    finally:
        engine.cache.release(holding)
    return total
