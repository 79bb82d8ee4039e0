"""The requests that are checked and then timed, through the engine as `generate` uses it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from warpwave.bench.generate.subject import Work
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine, Request
from warpwave.llm.sampling import Sampling

GREEDY = Sampling(temperature=0)


class Case(NamedTuple):
    sequences: int
    kind: str
    sampling: Sampling

    @property
    def name(self) -> str:
        return f"{self.sequences} x {self.kind}"


class Served(NamedTuple):
    requests: list[Request]
    times: list[float]  # seconds from the start until every request had one token, two tokens, and so on


ALONE = Case(1, "greedy", GREEDY)


def cases_of(work: Work) -> list[Case]:
    batch = [ALONE._replace(sequences=work.batch)] if work.batch > 1 else []
    return [ALONE, *batch, Case(1, "top-p", Sampling(top_p=0.9)), Case(1, "top-k", Sampling(top_k=40))]


def serve(
    engine: Engine,
    prompts: Sequence[list[int]],
    tokens: int,
    sampling: Sampling = GREEDY,
    *,
    holdings: Sequence[Holding] = (),
    with_logits: bool = False,
) -> Served:
    """Given `holdings`, the sequences stay in them, so that the same prompts are not read a second time."""
    requests = [Request(list(x), len(x) + tokens, logits=[] if with_logits else None) for x in prompts]
    for request, holding in zip(requests, holdings, strict=False):
        request.holding, request.keeps_pages = holding, True
    start = time.perf_counter()
    times = [time.perf_counter() - start for _ in engine.serve(requests, sampling)]
    return Served(requests, times[len(requests) - 1 :: len(requests)])
