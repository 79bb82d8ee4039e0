"""From logits to tokens, with nothing read on the host, so that it can be part of a graph."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

_RUN = 256  # values that are summed or compared first
_STRIDE = 0x9E3779B97F4A7C15  # These three are SplitMix64's.
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_COLDEST = 1e-5


@dataclasses.dataclass(frozen=True)
class Sampling:
    """They apply in this order, and mean what they do in Transformers."""

    repetition_penalty: float = 1.0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int,) if name == "top_k" else (int, float)
            if isinstance(value, bool) or not isinstance(value, kinds) or not 0 <= value < math.inf:
                raise ValueError(f"{name} is {value!r}; it must be a {'whole ' * (name == 'top_k')}number, 0 or more")
            if name.endswith("_p") and value > 1:
                raise ValueError(f"{name} is {value}; it must be from 0 to 1")
        if not self.repetition_penalty:
            raise ValueError("repetition_penalty is 0; it must be positive, and 1 is no penalty")

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1


class Sampler:
    """For a fixed number of rows. A draw depends on its seed, its position and the logits, and on nothing else."""

    def __init__(self, sampling: Sampling, rows: int, vocab: int, device: torch.device) -> None:
        self._sampling, self._vocab = sampling, vocab
        self._keys = torch.zeros(rows, 1, dtype=torch.int64, device=device)
        self._ids = torch.arange(vocab, device=device)
        penalised = sampling.repetition_penalty != 1
        self._seen = torch.zeros(rows, vocab, dtype=torch.bool, device=device) if penalised else None

    def start(self, sequences: Sequence[Sequence[int]], seeds: Sequence[int]) -> None:
        """The first rows go on from these tokens."""
        if not self._sampling.greedy:
            starts = _mixed(torch.tensor([_signed(seed) for seed in seeds]) * _signed(_STRIDE))
            self._keys[: len(seeds), 0] = starts + torch.tensor([len(tokens) * self._vocab for tokens in sequences])
        if self._seen is not None:
            seen = torch.zeros(self._seen.shape, dtype=torch.bool)
            for row, tokens in zip(seen, sequences, strict=False):
                row[torch.tensor(tokens)] = True
            self._seen.copy_(seen)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token and its score, which is finite if the logits were. Both are (rows, 1)."""
        if self._seen is not None:
            logits, penalty = logits.float(), self._sampling.repetition_penalty
            logits = torch.where(self._seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        best, tokens = _highest(logits) if self._sampling.greedy else self._draw(logits)
        if self._seen is not None:
            self._seen.scatter_(1, tokens, True)
        return tokens, best

    def _draw(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The token with the highest score, once each has Gumbel noise of its own."""
        scores, ids = candidates(logits, self._ids, self._sampling)
        bits = _mixed((self._keys + ids) * _signed(_STRIDE)) & (2**62 - 1)
        self._keys += self._vocab
        # Winners have small numbers here, which is where a float is finest.
        waits = -torch.log1p((bits.float() * -(2.0**-62)).clamp_(2.0**-24 - 1, -(2.0**-62)))
        best, place = _highest(scores - waits.log_())
        return best, ids.gather(1, place)


def candidates(logits: Tensor, ids: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Float32 scores, -inf for the tokens that are ruled out, and the id of each. `ids` counts the vocabulary."""
    if 0 < sampling.top_k < len(ids):
        logits, ids = logits.topk(sampling.top_k)
    elif sampling.top_p < 1:
        logits, ids = logits.sort(descending=True, stable=True)
    scores = logits.float() / sampling.temperature
    if sampling.top_p < 1 or sampling.min_p:
        scores = scores - scores.amax(-1, keepdim=True)
    if sampling.top_p < 1:
        weights = scores.exp()
        before = _running_sum(weights) - weights
        scores[:, 1:].masked_fill_(before[:, 1:] >= sampling.top_p * weights.sum(-1, keepdim=True), -math.inf)
    if sampling.min_p:
        scores.masked_fill_(scores < math.log(sampling.min_p), -math.inf)
    return scores, ids.expand_as(scores)


def _highest(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest value and the first place that has it. On a GPU, `max` of a long row is slow."""
    run = math.gcd(x.shape[1], _RUN)
    if not 32 <= run < x.shape[1]:
        return x.max(1, keepdim=True)
    values, places = x.unflatten(1, (-1, run)).max(2)
    best, which = values.max(1, keepdim=True)
    return best, places.gather(1, which).add_(which, alpha=run)


def _running_sum(x: Tensor) -> Tensor:
    """On a GPU, `cumsum` of one long row adds in any order, and of several is slow."""
    runs = pad(x, (0, -x.shape[1] % _RUN + _RUN)).unflatten(1, (-1, _RUN)).cumsum(2)
    earlier = torch.ones(runs.shape[1], runs.shape[1], dtype=torch.bool, device=x.device).tril_(-1)
    return (runs + (runs[:, None, :, -1] * earlier).sum(2, keepdim=True)).flatten(1)[:, : x.shape[1]]


def _mixed(x: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift & (2 ** (64 - shift) - 1))) * _signed(factor)
    return x


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
