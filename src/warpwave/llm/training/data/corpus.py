"""A run's data, from its file to its batches."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from warpwave.llm import documents
from warpwave.llm.training.data.holding import Split
from warpwave.llm.training.data.intake import Intake
from warpwave.llm.training.data.order import shuffled
from warpwave.llm.training.data.packing import Batch, Rows
from warpwave.llm.training.data.shapes import Text
from warpwave.llm.training.data.store import Store
from warpwave.llm.training.data.tokens import Encoder

_HELD_OUT_BATCHES = 8
_TABLES = (".csv", ".tsv")


class Corpus:
    """Examples are shuffled and packed once, and each pass takes the rows in a new order."""

    def __init__(self, store: Store, length: int, batch: int, seed: int) -> None:
        split = Split(store, _HELD_OUT_BATCHES * batch * length)
        held_out = Rows(store, split.held_out, length)
        self._rows, self._batch, self._seed = Rows(store, split.training(seed), length), batch, seed
        self.held_out = [held_out.batch(numbers) for numbers in _dealt(iter(range(len(held_out))), batch)]
        self.held_out_tokens = sum(example.length for example in split.held_out)
        self.training_tokens = store.total - self.held_out_tokens
        self.top_id = store.top_id
        self.first_pass = -(-len(self._rows) // batch)  # batches
        self.fingerprint = store.fingerprint  # of the tokens and of which are learnt

    def batches(self, start: int = 0) -> Iterator[Batch]:
        """From the `start`th on, without end. Each has a target; the last of a pass may have fewer rows."""
        first, skipped = divmod(start, self.first_pass)
        for number in itertools.count(first):
            order = shuffled(len(self._rows), f"rows {self._seed} {number}", skipped * self._batch)
            yield from map(self._rows.batch, _dealt(order, self._batch))
            skipped = 0


@contextmanager
def open_corpus(
    data: str | os.PathLike[str] | Iterable[Any],
    source: str | os.PathLike[str],
    *,
    length: int,
    batch: int,
    seed: int,
    scratch: str | os.PathLike[str] | None = None,
    say: Callable[[str], None] = print,
) -> Iterator[Corpus]:
    """Read `data`, a path or else documents or records, through once, with the tokenizer of the model `source`.

    The tokens are kept under `scratch` until the block ends. `say` is told of examples that were cut or left out.
    Raises ValueError, with the line's number, for a bad record.
    """
    if length < 2 or batch < 1:
        raise ValueError(f"length must be at least 2 and batch at least 1, got {length} and {batch}")
    with closing(Store(scratch)) as store:
        notes = _fill(store, data, os.fspath(source), length)
        for line in notes:
            say(f"note           {line}")
        yield Corpus(store, length, batch, seed)


def _fill(store: Store, data: str | os.PathLike[str] | Iterable[Any], source: str, length: int) -> list[str]:
    """Returns the notes."""
    with ExitStack() as stack:
        if isinstance(data, str | os.PathLike):
            path = Path(data).expanduser()
            name = str(path)
            is_json, pieces = documents.stream(stack.enter_context(path.open("rb")), path)
            records = ((f"line {line}", record) for line, record in documents.records(pieces, path))
        else:
            name, is_json = "the data", True
            records = ((f"item {number}", _given(item, number)) for number, item in enumerate(data, start=1))
        intake = Intake(name, Encoder(source), store, length)
        if is_json:
            intake.take_records(records)
        elif first := next(pieces, ""):
            if path.suffix.lower() in _TABLES:
                intake.notes.add("tables trained on as one plain text (save them as JSONL to learn answers)", name)
            intake.take_text(itertools.chain([first], pieces))
    notes = intake.notes.lines()
    if not len(store):
        raise ValueError(
            f"{name} has nothing to learn: {'; '.join(notes)}" if notes else f"{name} is empty: it has no text"
        )
    return notes


def _given(item: Any, number: int) -> Any:
    """A caller's string keeps its line ends."""
    if not isinstance(item, str):
        return item
    documents.checked_text(item, f"the data, item {number}: the text")
    return Text(item)


def _dealt(numbers: Iterator[int], count: int) -> Iterator[list[int]]:
    while chosen := list(itertools.islice(numbers, count)):
        yield chosen
