"""`warpwave bench step`: a LoRA training step of one model, with our attention and with SDPA in turn."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from warpwave.bench.lora import LEARNING_RATE, LLAMA_3_8B, LOSS_TOLERANCE, adapted, config_of, loss_of, versions
from warpwave.bench.meter import Meter, take_turns
from warpwave.bench.results import Result, Row
from warpwave.compat.transformers import register, watch

# Random weights give much the same loss whatever attention does, so the gradients are compared too.
# Rounding grows through 32 layers of bf16, hence the wide limit; a wrong attention is off by about 1.
GRADIENT_TOLERANCE = 0.5


def step_rows(meter: Meter, layers: int, tokens: int, shape: Mapping[str, Any] = LLAMA_3_8B) -> Iterator[Row]:
    trainer = Trainer(meter.device, layers, tokens, shape)
    sdpa_loss, sdpa_gradient = trainer.probe("sdpa")
    with watch() as seen:
        loss, gradient = trainer.probe("warpwave")
    if not seen.calls:
        raise RuntimeError("the model never called warpwave")
    error = ((gradient - sdpa_gradient).norm() / sdpa_gradient.norm()).item()
    del gradient, sdpa_gradient

    ours = "+".join(sorted(set(seen.backends)))
    contenders = {ours: "warpwave", "sdpa": "sdpa"}
    results = {ours: Result(True, error=error, default=True), "sdpa": Result(False)}
    if not (abs(loss - sdpa_loss) <= LOSS_TOLERANCE * sdpa_loss and error <= GRADIENT_TOLERANCE):
        reason = f"the loss is {loss:.4f} to SDPA's {sdpa_loss:.4f}, and the gradients differ by {error:.2g}"
        results[ours] = Result(True, "wrong", reason=reason)
        del contenders[ours]

    def row(measure: str, unit: str, values: Mapping[str, float]) -> Row:
        case = {"dim": trainer.model.config.head_dim, "layers": layers, "tokens": tokens, "dtype": "bfloat16"}
        case.update(versions())
        measured = {name: replace(result, value=values.get(name)) for name, result in results.items()}
        return Row("step", f"{layers} layers, {tokens} tokens", case, measure, unit, measured)

    def turn(instrument: Any, implementation: str) -> Any:
        trainer.model.set_attn_implementation(implementation)
        return instrument(trainer.step)

    yield row("first loss", "nats", {name: loss if name == ours else sdpa_loss for name in contenders})
    seconds = take_turns({name: partial(turn, meter.wall_seconds, how) for name, how in contenders.items()})
    yield row("speed", "tokens/s", {name: tokens / s for name, s in seconds.items()})
    yield row(
        "peak memory", "GiB", {name: turn(meter.memory_bytes, how)[1] / 2**30 for name, how in contenders.items()}
    )


class Trainer:
    """A Llama with random bf16 weights, rank-16 adapters and gradient checkpointing, and one sequence to learn."""

    def __init__(self, device: torch.device, layers: int, tokens: int, shape: Mapping[str, Any]) -> None:
        register()
        torch.manual_seed(0)
        config = config_of(layers, tokens, shape)
        with device:  # Initialising eight billion weights on the CPU would take minutes.
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.adapted = adapted(self.model)
            self.ids = torch.randint(config.vocab_size, (1, tokens))
        self.weights = [weight for weight in self.adapted.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=LEARNING_RATE)

    def probe(self, implementation: str) -> tuple[float, torch.Tensor]:
        """The loss and the adapters' gradients, flattened. The weights are left as they are."""
        self.model.set_attn_implementation(implementation)
        loss = loss_of(self.adapted, self.ids)
        return loss.item(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, self.weights)])

    def step(self) -> None:
        loss_of(self.adapted, self.ids).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
