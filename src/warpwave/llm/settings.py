"""What a fine-tuning run can be told. Free of torch, so that a mistake is reported before anything heavy loads."""

import math
from dataclasses import dataclass
from numbers import Real

ATTENTIONS = ("warpwave", "sdpa", "eager")
SCHEDULES = ("linear", "cosine", "constant")
PARALLELS = ("ddp", "fsdp")
DEFAULT_LENGTH = 1024

_LEAST = {"steps": 1, "length": 2, "batch": 1, "rank": 1, "seed": 0, "accumulate": 1, "warmup": 0, "save_every": 1}


@dataclass(frozen=True)
class Settings:
    """The options of `warpwave finetune`, under the same names."""

    steps: int | None = None  # None: one pass over the data
    length: int | None = None  # tokens a row; None: DEFAULT_LENGTH, or the model's limit if that is lower
    batch: int = 1  # rows in one forward pass of one process
    learning_rate: float = 2e-4
    rank: int = 16
    seed: int = 0
    attention: str = "warpwave"
    checkpointing: bool = False
    accumulate: int = 1  # forward and backward passes a step
    schedule: str = "linear"
    warmup: int | None = None  # steps; None: a tenth of them
    patch: bool = True  # False is --no-patch
    offload: bool = False
    parallel: str = "ddp"
    save_every: int | None = None  # steps; None: a checkpoint only on Ctrl-C or SIGTERM
    resume: bool = False

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is None and getattr(Settings, name) is None:
                continue
            if not isinstance(value, Real) or value % 1:
                raise ValueError(f"{name} must be a whole number, got {value!r}")
            if value < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
            object.__setattr__(self, name, math.floor(value))  # A checkpoint's JSON cannot hold NumPy's numbers.
        if self.seed >= 2**64:
            raise ValueError(f"seed must be below 2^64, got {self.seed}")
        if self.rank >= 2**31:  # Torch would fail to count the bytes, before it could run out of them.
            raise ValueError(f"rank must be below 2^31, got {self.rank}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"the learning rate must be positive and finite, got {self.learning_rate}")
        object.__setattr__(self, "learning_rate", float(self.learning_rate))
        for name in ("checkpointing", "patch", "offload", "resume"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.warmup and self.steps and self.warmup > self.steps:
            raise ValueError(f"warmup must be at most the {self.steps} steps of the run, got {self.warmup}")
        for name, choices in (("attention", ATTENTIONS), ("schedule", SCHEDULES), ("parallel", PARALLELS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
