"""The learning rate of each step. It depends on nothing but the step's number, so a checkpoint need not hold it."""

import math

from warpwave.llm.settings import Settings


def rate(settings: Settings, done: int) -> float:
    """The rate of the step that follows `done` others. No step is wasted on a rate of 0."""
    assert settings.steps is not None and settings.warmup is not None
    warmup = max(settings.warmup, 1)  # The step that runs at the peak.
    if done < warmup:
        return settings.learning_rate * ((done + 1) / warmup)
    left = (settings.steps - done) / (settings.steps - warmup + 1)
    factors = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1.0}
    return settings.learning_rate * factors[settings.schedule]
