"""Each peer, built and checked. What comes back times one turn of it."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warpwave.bench.check import refusal, verdict
from warpwave.bench.decode import calls
from warpwave.bench.generate import dense
from warpwave.bench.generate.check import Trace, logit_error, tolerance_of
from warpwave.bench.generate.int4pack import Decoder
from warpwave.bench.generate.subject import Work, release
from warpwave.bench.meter import Meter, meter_of, take_turns
from warpwave.bench.results import Result
from warpwave.llm.engine import Engine

Turn = Callable[..., list[float]]
PEER_MARGIN = 1.5  # Peers round the unpacked weights too. To call that wrong would spare us a rival.


class Peer(NamedTuple):
    result: Result
    turn: Turn | None = None  # It has one only if it passed the check.
    form: str | None = None


def decoding(work: Work, engine: Engine, right: Trace) -> Peer:
    """In the fastest form of SDPA, halfway through the reply. A turn gives seconds a token."""
    meter, middle, forms = meter_of(work.devices[0]), work.tokens // 2, {}
    try:
        decoder = Decoder(engine, right.tokens[: work.length + middle])
    except Exception as error:
        return _absent(error)
    release()  # To free an old graph during a capture would spoil it.
    for form, attend in calls.peers().items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns of each kernel that it may not use.
                replay = meter.graph(partial(decoder.step, attend))
                decoder.rewind()
                turn = partial(_replays, meter, replay, count=work.tokens)
                forms[form] = _checked(work, replay(), right.logits[middle, None], turn)._replace(form=form)
        except Exception as error:
            forms[form] = _absent(error)
    seconds = take_turns({form: partial(peer.turn, count=8) for form, peer in forms.items() if peer.turn}, 1)
    return forms[min(seconds, key=seconds.__getitem__) if seconds else "flash gqa"]


def prompting(work: Work, right: Trace) -> Peer:
    """A turn gives the seconds until its first token is on the host."""
    try:
        ids = torch.tensor([right.tokens[: work.length]], device=work.devices[0])
        forward = partial(dense.last_logits, dense.model_of(work), ids)
        return _checked(work, forward(), right.logits[:1], partial(_first_token, forward))
    except Exception as error:
        return _absent(error)


def _checked(work: Work, got: Tensor, want: Tensor, turn: Turn) -> Peer:
    result = verdict(False, "its output", logit_error(got, want), PEER_MARGIN * tolerance_of(work))
    return Peer(result, turn if result.status == "ok" else None)


def _absent(error: Exception) -> Peer:
    return Peer(refusal(Result(False), error))


def _replays(meter: Meter, replay: Callable[[], Tensor], count: int) -> list[float]:
    """The host waits only for the last."""
    return [seconds / count for seconds in meter.wall_seconds(lambda: [replay() for _ in range(count)])]


def _first_token(forward: Callable[[], Tensor]) -> list[float]:
    start = time.perf_counter()
    forward().argmax().item()
    return [time.perf_counter() - start]
