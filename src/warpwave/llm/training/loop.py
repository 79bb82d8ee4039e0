"""The steps of a run, with its checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpwave.llm.settings import Settings
from warpwave.llm.training import curve, output, schedule
from warpwave.llm.training.adapter import files_of
from warpwave.llm.training.advice import advised
from warpwave.llm.training.checkpoint import Checkpoint, Progress
from warpwave.llm.training.data import Batch
from warpwave.llm.training.stopping import Stop
from warpwave.llm.training.team import Team
from warpwave.llm.training.trainer import Trainer


@dataclass
class Loop:
    trainer: Trainer
    team: Team
    settings: Settings  # With nothing left to a default.
    identity: dict[str, Any]
    progress: Progress
    folder: Path
    say: Callable[[str], None]

    def train(self, batches: Iterator[Batch], stop: Stop, on_step: Callable[[int, int, float], None]) -> None:
        """Take the steps that remain. If a signal reaches any process, all of them save, and raise what it asks."""
        settings, progress, steps = self.settings, self.progress, self.settings.steps
        assert steps is not None
        first = len(progress.losses) + 1
        for step in range(first, steps + 1):
            with advised("data", settings):
                batch = next(batches)
            start = time.perf_counter()
            with advised("step", settings):
                loss = self.trainer.backward(batch)
                check_finite(loss, step)
                with advised("adapter", settings):
                    self.trainer.update(schedule.rate(settings, step - 1))
                signal = self.team.most(stop.number)  # Waits for the GPU, so the clock sees the whole step.
                if step > first or (step == steps and not progress.tokens):  # The first compiles kernels.
                    progress.tokens += batch.tokens
                    progress.seconds += time.perf_counter() - start
                progress.losses.append(loss)
                if signal or (settings.save_every and step % settings.save_every == 0):
                    self._save_checkpoint()
                on_step(step, steps, loss)
            if signal:
                self.say(f"stopped        after step {step:,} of {steps:,}; add --resume to go on")
                stop.number = signal
                stop.obey()

    def finish(self, loss_after: float) -> None:
        """Save the adapter and the losses."""
        losses = self.progress.losses
        check_finite(loss_after, len(losses))
        with advised("saving", self.settings):
            weights = self.trainer.weights()
            if self.team.leads:
                rates = [schedule.rate(self.settings, done) for done in range(len(losses))]
                files = files_of(self.trainer.adapted, weights) | {curve.TABLE: curve.table(losses, rates)}
                try:
                    files[curve.PLOT] = curve.plot(losses, self.progress.loss_before, loss_after)
                except Exception as error:  # No picture is worth the adapter.
                    self.say(f"note           no plot of the losses, which needs matplotlib: {error}")
                output.finish(self.folder, files)
        self.team.wait()

    def _save_checkpoint(self) -> None:
        with advised("saving", self.settings):
            state = Checkpoint(self.identity, self.settings.save_every, self.progress, self.trainer.state())
            if self.team.leads:
                output.save_checkpoint(self.folder, state)
        self.team.wait()  # torchrun ends every process as soon as one has exited.


def check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise ValueError(f"the loss became {loss} at step {step}, so no adapter was saved; try a lower learning rate")
