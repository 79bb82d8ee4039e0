"""What is done to logits before their softmax."""

from typing import NamedTuple


class Squash(NamedTuple):
    """`scale * x`, or with a cap, `cap * tanh(scale * x)`. A softcap of c is `Squash(1 / c, c)`."""

    scale: float = 1.0
    cap: float | None = None
