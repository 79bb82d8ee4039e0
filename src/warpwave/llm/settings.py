"""What a fine-tuning run can be told. Free of torch, so that a mistake is reported before anything heavy loads."""

import math
from dataclasses import dataclass

ATTENTIONS = ("warpwave", "sdpa", "eager")
DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class Settings:
    """The options of `warpwave finetune`, under the same names."""

    steps: int | None = None  # None: one pass over the data
    length: int | None = None  # tokens a row; None: DEFAULT_LENGTH, or the model's limit if that is lower
    batch: int = 1  # rows a step
    learning_rate: float = 2e-4
    rank: int = 16
    seed: int = 0
    attention: str = "warpwave"
    checkpointing: bool = False

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("length", 2), ("batch", 1), ("rank", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
        if self.seed >= 2**64:
            raise ValueError(f"seed must be below 2^64, got {self.seed}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"the learning rate must be positive and finite, got {self.learning_rate}")
        if self.attention not in ATTENTIONS:
            raise ValueError(f"attention must be one of {', '.join(ATTENTIONS)}, got {self.attention!r}")
