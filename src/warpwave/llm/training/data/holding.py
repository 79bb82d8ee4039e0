"""Choosing the data that is scored and not trained on."""

import itertools
from collections.abc import Iterator

from warpwave.llm.training.data.order import shuffled
from warpwave.llm.training.data.store import Example, Store

MIN_TOKENS = 16
_SPARE_TRIES = 4096


class Split:
    """Holds out about a tenth of the tokens, and about `most` if that is less.

    Whole records are held out if enough short ones exist; otherwise the end of the longest text is too, or else one
    record that is longer. The choice depends on no seed, so that runs with different seeds are scored on the same text.
    """

    def __init__(self, store: Store, most: int) -> None:
        if store.total < MIN_TOKENS:
            raise ValueError(
                f"too little data: {store.total} tokens, and at least {MIN_TOKENS} are needed to hold some out"
            )
        self._store = store
        self.held_out: list[Example] = []
        self._kept: dict[int, int] = {}  # for each example that is held out, how many of its tokens are not
        room = wanted = max(min(store.total // 10, most), MIN_TOKENS // 2)
        shortest = (store.total + 1, 0)
        for index in itertools.islice(shuffled(len(store), "held out"), wanted + _SPARE_TRIES):
            if size := sum(store[member].length for member in self._record(index)):
                if size <= room:
                    self._hold(index)
                    room -= size
                shortest = min(shortest, (size, index))
            if room < 2:
                break

        longest = store.longest_text
        if room > wanted // 2 and longest is not None and longest not in self._kept and store[longest].length >= 4:
            text = store[longest]
            self._kept[longest] = kept = max(text.length - room, 2)
            self.held_out.append(Example(text.start + kept, text.length - kept))
        elif not self.held_out:
            if store.records < 2:
                raise ValueError("too little data: one example, and at least two are needed to hold one out")
            self._hold(shortest[1])

    def training(self, seed: int) -> Iterator[Example]:
        for index in shuffled(len(self._store), f"examples {seed}"):
            example = self._store[index]
            if length := self._kept.get(index, example.length):
                yield example._replace(length=length)

    def _record(self, index: int) -> range:
        """The examples that one conversation gave repeat each other's text, so they go together."""
        return range(index, index + self._store[index].group)

    def _hold(self, index: int) -> None:
        for member in self._record(index):
            self._kept[member] = 0
            self.held_out.append(self._store[member])
