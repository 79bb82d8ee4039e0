"""From examples to batches of full rows."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from warpwave.llm.training.data.store import Example, Store

IGNORED = -100  # The label that Transformers leaves out of the loss.
_OPEN_ROWS = 64  # rows that wait for an example to fill their gap

Row = list[tuple[int, int]]  # the start and the length of each run of stored tokens


class Batch(NamedTuple):
    """Rows of documents laid end to end, as a causal Transformers model takes them. All are [rows, length]."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor  # Back to 0 at each document and each row: this is what keeps documents apart.
    labels: torch.Tensor  # Not shifted. IGNORED on prompts, on padding, and on first tokens, which nothing predicts.

    @property
    def targets(self) -> int:
        """How many tokens the loss is taken over."""
        return int((self.labels != IGNORED).sum())

    @property
    def tokens(self) -> int:
        """How many tokens are not padding, which is what follows a row's last target."""
        return int((self.labels != IGNORED).flip(1).cumsum(1).count_nonzero())


class Rows:
    """The examples, packed in rows of `length` tokens, or in one shorter row if they do not fill it."""

    def __init__(self, store: Store, examples: Iterable[Example], length: int) -> None:
        self._store, self._runs, self._rows = store, store.table(np.int64, 2), store.table(np.int64, 2)
        for row in pack(examples, length):
            self._rows.append((len(self._runs), len(row)))
            self._runs.append(row)
        self._length = sum(size for _, size in self._row(0)) if len(self) == 1 else length

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, numbers: Sequence[int]) -> Batch:
        ids, positions = np.zeros((2, len(numbers), self._length), np.int64)
        labels = np.full_like(ids, IGNORED)
        for row, number in enumerate(numbers):
            at = 0
            for start, size in self._row(number):
                stored = self._store.tokens(start, size)
                ids[row, at : at + size] = np.where(stored < 0, ~stored, stored)
                labels[row, at + 1 : at + size] = np.where(stored < 0, IGNORED, stored)[1:]
                positions[row, at : at + size] = np.arange(size)
                at += size
            positions[row, at:] = np.arange(self._length - at)  # The padding is a document of its own.
        return Batch(*map(torch.from_numpy, (ids, positions, labels)))

    def _row(self, number: int) -> Row:
        return self._runs.read(*self._rows.read(number)[0].tolist()).tolist()


def pack(examples: Iterable[Example], length: int) -> Iterator[Row]:
    """A text that crosses the end of a row goes on in the next as a new one. A whole example takes the tightest gap."""
    text: Row = []
    text_room = length
    waiting: list[tuple[int, Row]] = []  # each with its room, the fullest first
    for start, size, whole, _ in examples:
        if whole:
            fit = bisect.bisect_left(waiting, size, key=_room)
            room, row = waiting.pop(fit) if fit < len(waiting) else (length, [])
            row.append((start, size))
            bisect.insort(waiting, (room - size, row), key=_room)
            if len(waiting) > _OPEN_ROWS:
                yield waiting.pop(0)[1]
            continue
        while size > 1:  # A token alone has nothing to be predicted from.
            taken = min(size, text_room)
            text.append((start, taken))
            start, size, text_room = start + taken, size - taken, text_room - taken
            if text_room < 2:
                yield text
                text, text_room = [], length
    yield from (row for _, row in waiting)
    if text:
        yield text


def _room(waiting: tuple[int, Row]) -> int:
    return waiting[0]
