"""The check that comes before any timing: every logit of every timed case, against the unfused reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpwave.bench.check import verdict
from warpwave.bench.generate.serving import Case, serve
from warpwave.bench.generate.subject import Work
from warpwave.bench.results import Result
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine

# Through 32 layers, rounding gives 0.03 in bf16, and 0.07 or 0.1 with a float8 cache. One wrong page of 33 gives 0.16.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.02, torch.bfloat16: 0.08}
FLOAT8_TOLERANCES = {torch.float8_e4m3fn: 0.15, torch.float8_e5m2: 0.25}
TRAINED_MARGIN = 1.5  # The errors of a trained model vary more from one position to the next.


class Trace(NamedTuple):
    tokens: tuple[int, ...]  # a prompt and its reply
    logits: Tensor  # on the host: those that each token of the reply came from


def tolerance_of(work: Work) -> float:
    usual = FLOAT8_TOLERANCES.get(work.layout.cache_dtype) or TOLERANCES[work.layout.dtype]
    return usual if work.subject.random else round(usual * TRAINED_MARGIN, 3)


def logit_error(got: Tensor, want: Tensor) -> float:
    """The largest |got - want| / |want| of any position, each less its mean. Infinite if either is not finite."""
    got, want = (x - x.mean(-1, keepdim=True) for x in (got.to(want.device).float(), want.float()))
    worst = ((got - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
    return math.inf if math.isnan(worst) else worst


def traces_of(engine: Engine, work: Work, case: Case) -> list[Trace]:
    requests = serve(engine, work.prompts(case.sequences), work.tokens, case.sampling, with_logits=True).requests
    return [Trace(tuple(request.tokens), torch.stack(request.logits or []).cpu()) for request in requests]


class Judge:
    """Holds the reference. It reads each distinct reply once, whole, behind a prompt that it keeps for the next."""

    def __init__(self, work: Work) -> None:
        self._work, self._engine = work, work.engine(backend="reference", fused=False, graphs=False)
        self._holding = Holding()
        self._known: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, case: Case, traces: Sequence[Trace]) -> Result:
        errors = [
            logit_error(trace.logits, self.logits(trace.tokens)) for trace in sorted(traces, key=lambda x: x.tokens)
        ]
        if case.sampling.greedy and not all(map(_is_greedy, traces)):
            return Result(True, "wrong", reason="a greedy token is not the one with the highest logit")
        return verdict(True, "the worst position", max(errors), tolerance_of(self._work))

    def logits(self, tokens: tuple[int, ...]) -> Tensor:
        if tokens not in self._known:
            engine, holding, start = self._engine, self._holding, self._work.length - 1
            prompt, reply = list(tokens[:start]), list(tokens[start:-1])
            with engine.running():
                engine.cache.reserve(holding, len(tokens) - 1, ())
                del holding.tokens[start if holding.tokens[:start] == prompt else 0 :]
                if holding.tokens != prompt:
                    engine.extend(holding, prompt)
                self._known[tokens] = engine.network.head(engine.extend(holding, reply))
        return self._known[tokens]


def _is_greedy(trace: Trace) -> bool:
    chosen = trace.logits.gather(1, torch.tensor(trace.tokens[-len(trace.logits) :])[:, None])
    return torch.equal(chosen, trace.logits.amax(1, keepdim=True))
