"""Taking the data in: each record is read, written out, tokenised, fitted to a row and stored, in the file's order."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from warpwave.llm.documents import checked_text
from warpwave.llm.training.data.notes import Notes
from warpwave.llm.training.data.shapes import Chat, Completion, Text, has_blank_text, parse
from warpwave.llm.training.data.store import Store
from warpwave.llm.training.data.tokens import WINDOW, Encoder
from warpwave.llm.training.data.turns import Marked, under_headings

_MOST_WAITING = 1000  # records


class _Answered(NamedTuple):
    place: str
    texts: list[Marked]
    plain: bool  # not written by a chat template


class Intake:
    """`name` is the data's, for errors."""

    def __init__(self, name: str, encoder: Encoder, store: Store, length: int) -> None:
        self._name, self._encoder, self._store, self._length = name, encoder, store, length
        self.notes = Notes()

    def take_text(self, pieces: Iterable[str]) -> None:
        self._store.add(self._encoder.long_text(pieces))

    def take_records(self, records: Iterable[tuple[str, Any]]) -> None:
        """Each comes with its place, such as "line 3"."""
        for group in _groups(self._written(records)):
            texts = [item for item in group if isinstance(item, str)]
            if not texts:
                self._take_answered([item for item in group if isinstance(item, _Answered)])
            elif len(texts[0]) > WINDOW:
                self.take_text(texts)
            else:
                for ids in self._encoder.texts(texts):
                    self._store.add([ids])

    def _written(self, records: Iterable[tuple[str, Any]]) -> Iterator[str | _Answered]:
        for place, record in records:
            try:
                written = self._write(record if isinstance(record, Text) else parse(record), place)
            except ValueError as error:
                if not has_blank_text(record):
                    raise ValueError(f"{self._name}, {place}: {error}") from None
                # In a file of texts, the other fields may mean anything.
                self.notes.add('records left out, with a blank "text" and nothing else to learn', f"{place} ({error})")
                continue
            if written:
                yield written

    def _write(self, shape: Text | Completion | Chat, place: str) -> str | _Answered | None:
        def note(what: str) -> None:
            self.notes.add(what, place)

        if isinstance(shape, Text):
            if shape.hides_answer:
                note('records trained on as plain text, prompt and all, since they have a "text" field')
            return shape.text if shape.text.strip() else None
        if not (shape.completion.strip() if isinstance(shape, Completion) else shape.answers):
            note("records left out, since they have no answer to learn")
            return None
        if isinstance(shape, Completion):
            for key in shape.unused:
                note(f'records whose "{key}" field is not used, since they have "prompt" and "completion"')
            text = shape.prompt + shape.completion
            return _Answered(place, [Marked(text, [(len(shape.prompt), len(text))])], plain=True)
        if self._encoder.tokenizer.chat_template:
            texts = self._encoder.writer.write(shape, note)
            for text, _ in texts:  # Tools and reasoning reach the template unchecked.
                checked_text(text, "the conversation")
            return _Answered(place, texts, plain=False)
        if not shape.is_instruction:
            raise ValueError(
                f"this is a conversation, and {self._encoder.source} has no chat template; use an instruction-tuned "
                'model, put a chat_template.jinja in its folder, or write the data as "prompt" and "completion"'
            )
        note('records written under "### Instruction:" and "### Response:", since the model has no chat template')
        return _Answered(place, [under_headings(shape, self._encoder.tokenizer.eos_token or "")], plain=True)

    def _take_answered(self, records: list[_Answered]) -> None:
        texts = [text for record in records for text in record.texts]
        encoded = self._encoder.answers(texts, [record.plain for record in records for _ in record.texts])
        for record in records:
            fitted = (self._fitted(ids, record.place) for ids in itertools.islice(encoded, len(record.texts)))
            kept = list(filter(len, fitted))
            for index, ids in enumerate(kept):
                self._store.add([ids], whole=True, group=0 if index else len(kept))

    def _fitted(self, ids: np.ndarray, place: str) -> np.ndarray:
        """Up to the last target that a row has room for. A cut answer is not closed, so it teaches no early stop."""
        targets = np.flatnonzero(ids[1:] >= 0) + 1
        inside = targets[targets < self._length]
        if len(inside) < len(targets):
            fate = "cut to" if len(inside) else "left out, since the prompt alone fills"
            self.notes.add(f"examples {fate} a row of {self._length:,} tokens (raise --length)", place)
        return ids[: inside[-1] + 1 if len(inside) else 0]


def _groups(items: Iterable[str | _Answered]) -> Iterator[list[str | _Answered]]:
    """Neighbours of one kind, which the tokenizer takes together, on every core. A long text comes alone."""
    group: list[str | _Answered] = []
    held = 0
    for item in items:
        size = len(item) if isinstance(item, str) else sum(len(text) for text, _ in item.texts)
        if group and (type(item) is not type(group[0]) or held + size > WINDOW or len(group) == _MOST_WAITING):
            yield group
            group, held = [], 0
        group.append(item)
        held += size
    if group:
        yield group
