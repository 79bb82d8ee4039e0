"""From tokenised documents to batches of full rows. A document is a 1-D tensor of two or more token ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

IGNORED = -100  # The label that Transformers leaves out of the loss.
MIN_TOKENS = 16


class Batch(NamedTuple):
    """Rows of documents laid end to end, as a causal Transformers model takes them. All are [rows, length]."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor  # Back to 0 at each document and each row: this is what keeps documents apart.
    labels: torch.Tensor  # Not shifted. IGNORED on padding, and on first tokens, which nothing may predict.

    @property
    def targets(self) -> int:
        """How many tokens the loss is taken over."""
        return int((self.labels != IGNORED).sum())

    @property
    def tokens(self) -> int:
        """How many tokens are not padding."""
        predicted = self.labels != IGNORED
        return int((predicted | predicted.roll(-1, dims=1)).sum())


def count_tokens(documents: Sequence[torch.Tensor]) -> int:
    return sum(len(document) for document in documents)


def hold_out(documents: Sequence[torch.Tensor], most: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Split into (training, held out), holding out about a tenth of the tokens, and about `most` if that is less.

    Whole documents are held out if enough short ones exist; otherwise the end of the longest is too. The choice
    depends on no seed, so that runs with different seeds are scored on the same text.
    """
    total = count_tokens(documents)
    if total < MIN_TOKENS:
        raise ValueError(f"too little data: {total} tokens, and at least {MIN_TOKENS} are needed to hold some out")
    room = wanted = max(min(total // 10, most), MIN_TOKENS // 2)
    training, held_out = [], []
    for index in torch.randperm(len(documents), generator=torch.Generator().manual_seed(0)).tolist():
        document = documents[index]
        if len(document) <= room:
            held_out.append(document)
            room -= len(document)
        else:
            training.append(document)
    if room > wanted // 2:
        longest = max(range(len(training)), key=lambda index: len(training[index]))
        cut = max(len(training[longest]) - room, 2)
        held_out.append(training[longest][cut:])
        training[longest] = training[longest][:cut]
    return training, held_out


def pack(documents: Sequence[torch.Tensor], length: int) -> Batch:
    """Lay the documents end to end in rows of `length` tokens, or in one shorter row if they do not fill it.

    A document that crosses the end of a row goes on in the next as a new one. Only the last row has padding.
    """
    tokens = torch.cat(list(documents)).long()
    total, length = len(tokens), min(length, len(tokens))
    tokens = pad(tokens, (0, -total % length))
    index = torch.arange(len(tokens))

    # The last of these ends makes the padding a document of its own.
    ends = torch.tensor([len(document) for document in documents]).cumsum(0)
    is_first = index % length == 0
    is_first[ends[ends < len(tokens)]] = True
    positions = index - torch.where(is_first, index, 0).cummax(0).values
    labels = tokens.masked_fill(is_first | (index >= total), IGNORED)

    useful = (labels.view(-1, length) != IGNORED).any(dim=1)  # The mean loss of a row with no target is NaN.
    return Batch(*(column.view(-1, length)[useful] for column in (tokens, positions, labels)))


def batches(packed: Batch, rows: int, order: torch.Tensor | None = None) -> list[Batch]:
    """Deal packed rows into batches of `rows`, in the given order. The last batch may have fewer."""
    order = torch.arange(len(packed.input_ids)) if order is None else order
    return [Batch(*(column[chosen] for column in packed)) for chosen in order.split(rows)]


def passes(documents: Sequence[torch.Tensor], length: int, rows: int, seed: int) -> Iterator[list[Batch]]:
    """The batches of one pass over the documents after another, without end, shuffled and packed anew each time."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        packed = pack([documents[i] for i in torch.randperm(len(documents), generator=generator).tolist()], length)
        yield batches(packed, rows, torch.randperm(len(packed.input_ids), generator=generator))
