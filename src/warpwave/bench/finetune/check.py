"""A contender's first step beside the unpatched model's."""

import math

from torch import Tensor

from warpwave.bench.check import verdict
from warpwave.bench.finetune.card import Card, is_out_of_memory
from warpwave.bench.finetune.job import Contender, Job, Probe
from warpwave.bench.lora import LOSS_TOLERANCE
from warpwave.bench.results import Result

GRADIENT_TOLERANCE = 0.25  # Rounding through 32 narrow layers of bf16 gives 0.09, at 512 tokens and at 8k.
PEER_MARGIN = 1.5  # To call a peer wrong for its rounding would spare us a rival.
FEWEST_TOKENS = 32


def reference(job: Job, unpatched: Contender, card: Card) -> Probe:
    """On all the tokens, or on the first half, quarter and so on if the unpatched model does not fit."""
    tokens = job.ids.shape[1]
    while True:
        try:
            return job.probe(unpatched, tokens)
        except Exception as error:
            tokens //= 2
            if not is_out_of_memory(error) or tokens < FEWEST_TOKENS:
                raise
        card.empty()


def compare(got: Probe, want: Probe, *, ours: bool) -> Result:
    """Each adapter matrix is judged alone: one norm over all of them would hide a wrong one."""
    margin = 1 if ours else PEER_MARGIN
    if not abs(got.loss - want.loss) <= margin * LOSS_TOLERANCE * want.loss:
        return Result(ours, "wrong", reason=f"the loss is {got.loss:.4f}, and the unpatched model's {want.loss:.4f}")
    errors = {name: _error(got.gradients[name], right) for name, right in want.gradients.items()}
    name = max(errors, key=errors.__getitem__)
    return verdict(ours, f"the gradient of {name}", errors[name], margin * GRADIENT_TOLERANCE)


def _error(got: Tensor, want: Tensor) -> float:
    error = ((got - want).norm() / want.norm()).item()
    return math.inf if math.isnan(error) else error
