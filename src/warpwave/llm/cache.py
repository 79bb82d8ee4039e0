"""The paged cache of keys and values, and who holds each page."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpwave.llm.config import Config

PAGE = 64
"""Tokens. Page 0 is never held: the idle rows of a graph write there."""


class Past(NamedTuple):
    """The cache as one stage sees it."""

    pages: Mapping[int, tuple[Tensor, Tensor]]  # keys and values, by layer
    lengths: Tensor
    table: Tensor


@dataclasses.dataclass(eq=False)
class Holding:
    """One sequence's pages, and the tokens whose keys and values are in them."""

    pages: list[int] = dataclasses.field(default_factory=list)
    tokens: list[int] = dataclasses.field(default_factory=list)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def layer_bytes(config: Config, tokens: int, dtype: torch.dtype) -> int:
    return 2 * (pages_for(tokens) + 1) * PAGE * config.kv_heads * config.head_dim * dtype.itemsize


class Cache:
    """Free pages are worked out from the holdings, so an interrupt at any point can lose none."""

    def __init__(self, config: Config, devices: Sequence[torch.device], tokens: int, dtype: torch.dtype) -> None:
        """`devices` has one for each layer."""
        self.count, self.dtype = pages_for(tokens), dtype
        shape = (self.count + 1, PAGE, config.kv_heads, config.head_dim)
        self.pages = {
            layer: (torch.zeros(shape, dtype=dtype, device=device), torch.zeros(shape, dtype=dtype, device=device))
            for layer, device in enumerate(devices)
        }
        self._holdings: dict[Holding, None] = {}  # the least recently reserved first

    def reserve(self, holding: Holding, tokens: int, spared: Collection[Holding]) -> bool:
        """Give `holding` room for `tokens`, if taking the pages of all but `spared` is enough."""
        wanted = pages_for(tokens)
        if wanted + sum(len(other.pages) for other in spared) > self.count:
            return False
        del holding.tokens[tokens:], holding.pages[wanted:]
        others = [other for other in self._holdings if other is not holding]
        spare = (other for other in others if other not in spared)
        while wanted + sum(len(other.pages) for other in others) > self.count:
            self.release(next(spare))
        self._holdings = dict.fromkeys([*(other for other in others if other.pages), holding])
        held = {page for other in self._holdings for page in other.pages}
        free = (page for page in range(1, self.count + 1) if page not in held)
        holding.pages += itertools.islice(free, wanted - len(holding.pages))
        return True

    def release(self, holding: Holding) -> None:
        holding.tokens.clear()
        holding.pages.clear()
        self._holdings.pop(holding, None)

    def clear(self) -> None:
        for holding in list(self._holdings):
            self.release(holding)

    def past(self, holding: Holding, added: int, device: torch.device) -> Past:
        """Of one sequence, about to be given `added` more tokens."""
        length = len(holding.tokens)
        table = torch.tensor([holding.pages[: pages_for(length + added)]], dtype=torch.int32, device=device)
        return Past(self.pages, torch.tensor([length], dtype=torch.int32, device=device), table)
