"""From text to token ids, under the tokenizer that generation uses. The id of a token with no loss is stored as ~id."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from warpwave.llm import tokenizer_files
from warpwave.llm.sources import explained, folder_at
from warpwave.llm.training.data.turns import Marked, Writer
from warpwave.llm.vocabulary import Vocabulary

WINDOW = 1 << 16  # Characters tokenised at a time. The tokenizer's own records take some hundred bytes for each.
_OVERLAP = 2048  # characters that two windows share


class Encoder:
    def __init__(self, source: str) -> None:
        self.source, self._folder = source, folder_at(source, "model")
        self._config = self._folder.read_json("config.json") if "config.json" in self._folder.names else {}
        self.tokenizer = tokenizer = self._load()
        probe = tokenizer("a", return_special_tokens_mask=True)
        own = [index for index, added in enumerate(probe["special_tokens_mask"]) if not added] or [0]
        self._opening, self._suffix = probe["input_ids"][: own[0]], probe["input_ids"][own[-1] + 1 :]
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def _load(self) -> Any:
        if not self._folder.names.isdisjoint(tokenizer_files.VOCABULARIES):
            return tokenizer_files.read(self._folder, self._config.get("model_type", ""))
        with explained(f"cannot load the tokenizer of {self.source}"):  # Its files may have yet other names.
            tokenizer: Any = AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        # With no files to read, Transformers makes a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"cannot load the tokenizer of {self.source}: it has no tokenizer files")
        return tokenizer

    @functools.cached_property
    def writer(self) -> Writer:
        stops = Vocabulary.of(self._folder, self._config, self.tokenizer).stop_tokens
        return Writer(self.tokenizer, [self.tokenizer.decode([stop]) for stop in stops if stop < len(self.tokenizer)])

    def texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Each text, closed by the end-of-text token."""
        for ids in self.tokenizer(list(texts), verbose=False)["input_ids"]:
            yield np.array(self._closed(ids), np.int32)

    def long_text(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """What `texts` gives for the pieces joined, a part at a time."""
        if not self.tokenizer.is_fast:
            yield from self.texts(["".join(pieces)])
            return
        ids = self._opening
        for following in self._windows(pieces):
            yield np.array(ids, np.int32)
            ids = following
        yield np.array(self._closed(ids + self._suffix), np.int32)

    def _windows(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Tokens near a window's edges may not be the whole text's, so the next takes over well inside both."""
        text, ids, starts = "", list[int](), np.zeros(0, np.int64)
        for piece in _even(pieces):
            # Starting on a token keeps a run of digits or of one letter in step.
            kept = int(np.searchsorted(starts, len(text) - _OVERLAP))
            shift = int(starts[kept]) if kept < len(starts) else len(text)
            shared, text, starts = len(text) - shift, text[shift:] + piece, starts - shift
            encoded = self._encode([text])
            new_ids, new_starts = encoded["input_ids"][0], _offsets(encoded, 0)[:, 0]
            both = np.intersect1d(starts, new_starts)
            seam = both[np.abs(both - shared // 2).argmin()] if len(both) else 0
            yield ids[: np.searchsorted(starts, seam)]
            first = np.searchsorted(new_starts, seam)
            ids, starts = new_ids[first:], new_starts[first:]
        yield ids

    def answers(self, texts: Sequence[Marked], plain: Sequence[bool]) -> Iterator[np.ndarray]:
        """Each is tokenised whole, and a token is learnt if any of it lies in an answer.

        A plain one is opened and closed as any text is. The others are a chat template's, which sees to that itself.
        """
        if not self.tokenizer.is_fast:
            raise ValueError(f"the tokenizer of {self.source} cannot tell where an answer starts; it takes only text")
        encoded = self._encode([text for text, _ in texts])
        for index, ids in enumerate(encoded["input_ids"]):
            starts, ends = _offsets(encoded, index).T
            starts = np.minimum(starts, ends - 1)  # Some tokenizers give a token of spaces no width, at its end.
            learnt = np.any([(ends > start) & (starts < end) for start, end in texts[index].answers], axis=0)
            stored = np.where(learnt, ids, np.invert(np.array(ids, np.int32))).tolist()
            if plain[index]:
                opening = [] if ids[: len(self._opening)] == self._opening else self._opening
                stored = self._closed([~token for token in opening] + stored)
            yield np.array(stored, np.int32)

    def _encode(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == self._end else ids + self._end


def _offsets(encoded: Any, index: int) -> np.ndarray:
    return np.array(encoded["offset_mapping"][index], np.int64).reshape(-1, 2)


def _even(pieces: Iterable[str]) -> Iterator[str]:
    """The same text in pieces of one size, so that no token can depend on the file's encoding."""
    rest = ""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % WINDOW
        yield from (rest[start : start + WINDOW] for start in range(0, whole, WINDOW))
        rest = rest[whole:]
    if rest:
        yield rest
