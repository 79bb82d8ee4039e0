"""The adapters, the optimizer and the tokens, which all contenders share: an idle one then holds no memory."""

import contextlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpwave.bench.finetune.weights import DTYPE, Frozen
from warpwave.bench.lora import LEARNING_RATE, RANK, adapted, loss_of

B_DEVIATION = 0.02  # PEFT starts B at zero, where A has no gradient and the update changes nothing.
MOST_NORM = 1.0


class Contender(NamedTuple):
    model: Any
    autocast: bool = False
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext  # around a forward and its backward


class Probe(NamedTuple):
    """What a first step found. The gradients are on the host, by name, and not clipped."""

    tokens: int
    loss: float
    gradients: dict[str, Tensor]


class Job:
    def __init__(self, frozen: Frozen, tokens: int) -> None:
        self.frozen, generator = frozen, torch.Generator().manual_seed(0)
        self.ids = torch.randint(frozen.config.vocab_size, (1, tokens), generator=generator).to(frozen.device)
        self.adapters = {
            f"{name}.{factor}": nn.Parameter(torch.empty(size, dtype=torch.float32, device=frozen.device))
            for name, shape in frozen.shapes.items()
            if name.endswith("_proj")
            for factor, size in (("lora_A", (RANK, shape[1])), ("lora_B", (shape[0], RANK)))
        }
        self.optimizer = torch.optim.AdamW(self.adapters.values(), lr=LEARNING_RATE, fused=True)
        self.restart()

    def model(self) -> Any:
        """A new PEFT model, unpatched, on the shared weights and adapters."""
        inner = self.frozen.model()
        model = adapted(inner, low_cpu_mem_usage=True)  # Its own adapters stay on the meta device.
        for name, weight in self.adapters.items():
            inner.get_submodule(name)["default"].weight = weight
        return model

    @torch.no_grad()
    def restart(self) -> None:
        """Go back to the first adapters, with no gradients and no state in the optimizer."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        generator = torch.Generator(self.frozen.device).manual_seed(0)
        for name, weight in self.adapters.items():
            weight.normal_(0, B_DEVIATION if name.endswith("B") else weight.shape[1] ** -0.5, generator=generator)

    def probe(self, contender: Contender, tokens: int) -> Probe:
        """Restart, and take a whole step on the first `tokens` tokens."""
        self.restart()
        loss = self._differentiate(contender, self.ids[:, :tokens]).item()
        gradients = {
            name: torch.zeros(x.shape) if x.grad is None else x.grad.to("cpu", copy=True)
            for name, x in self.adapters.items()
        }
        self._update()
        return Probe(tokens, loss, gradients)

    def step(self, contender: Contender) -> None:
        self._differentiate(contender, self.ids)
        if not math.isfinite(self._update().item()):
            raise FloatingPointError("the gradients of a step are not finite")

    def _differentiate(self, contender: Contender, ids: Tensor) -> Tensor:
        self.optimizer.zero_grad()  # Another's step may have failed halfway.
        with contender.context():
            with torch.autocast(ids.device.type, DTYPE, enabled=contender.autocast):
                loss = loss_of(contender.model, ids)
            loss.backward()
        return loss.detach()

    def _update(self) -> Tensor:
        """Returns the norm of the gradients."""
        norm = nn.utils.clip_grad_norm_(self.adapters.values(), MOST_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
