"""LoRA fine-tuning of a Transformers model on packed documents."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from warpwave.compat.transformers import register, watch
from warpwave.llm.settings import DEFAULT_LENGTH, Settings
from warpwave.llm.training import determinism, preparing, pretrained, stopping
from warpwave.llm.training import output as outputs
from warpwave.llm.training.advice import advised
from warpwave.llm.training.checkpoint import Progress
from warpwave.llm.training.data import Corpus, open_corpus
from warpwave.llm.training.identity import Identity
from warpwave.llm.training.loop import Loop
from warpwave.llm.training.report import Report, peak_memory
from warpwave.llm.training.team import Team, join
from warpwave.llm.training.trainer import Trainer


def finetune(
    model: str | os.PathLike[str],
    documents: Sequence[str] | os.PathLike[str],
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    say: Callable[[str], None] = lambda line: None,
    on_step: Callable[[int, int, float], None] = lambda step, steps, loss: None,
) -> Report:
    """Train an adapter for `model` (a folder or a Hub id) on `documents`, and save it in the folder `output`.

    `documents` is a list of strings, or the `Path` of a file, which is read as a stream. Runs on the GPU if there is
    one, and seeds torch. `say` is given lines that describe the run, and `on_step` is called after each step, counting
    from 1. Until the run finishes, nothing is written but its checkpoint.

    Under torchrun, or in a process group, every process must make this call; only rank 0 calls `say` and `on_step`.
    """
    if isinstance(documents, str):
        raise ValueError("documents must be a list of strings, not one string; to name a file, give a pathlib.Path")
    settings, team = settings or Settings(), join(device)
    if not team.leads:
        say, on_step = lambda line: None, lambda step, steps, loss: None
    source, folder = pretrained.locate(os.fspath(model)), Path(output).expanduser()
    outputs.check(folder, source)
    if not settings.resume:
        outputs.check_fresh(folder)
    saved = outputs.to_resume(folder) if settings.resume else None
    preparing.check_parallel(settings, team)

    register()
    config = pretrained.load_config(source)
    length, dtype = _row_length(settings.length, config), pretrained.dtype_on(team.device)
    settings = replace(settings, length=length, save_every=settings.save_every or (saved.save_every if saved else None))
    identity = Identity(team, saved)
    identity.add_settings(settings, dtype)
    identity.add_config(source)

    with ExitStack() as stack:
        # A batch of the corpus is a whole step, so the data does not depend on how a step is divided.
        rows = settings.batch * settings.accumulate * team.size
        with advised("data", settings):
            opened = open_corpus(documents, source, length=length, batch=rows, seed=settings.seed, say=say)
            corpus = stack.enter_context(opened)
        identity.add_data(corpus.fingerprint)
        steps = settings.steps or corpus.first_pass
        warmup = math.ceil(steps / 10) if settings.warmup is None else settings.warmup
        settings = replace(settings, steps=steps, warmup=warmup)
        identity.add_settings(settings, dtype)
        _describe(model, dtype, corpus, settings, team, say)
        if rate := pretrained.disable_attention_dropout(config):
            say(f"note           attention dropout ({rate:g}) is turned off, so that every --attention trains alike")

        if settings.save_every or settings.resume:
            stack.enter_context(determinism.repeatable(settings.attention))
        if team.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(team.device)
        with advised("weights", settings):
            network = preparing.load(source, config, settings, team, dtype, corpus.top_id)
            identity.add_weights(network)
            adapted = preparing.adapt(network, settings, team, say)
        with advised("adapter", settings):
            trainer = Trainer(adapted, settings, team)
            if saved:
                trainer.restore(saved.tensors)
                saved.tensors.clear()
        watched = stack.enter_context(watch())
        progress = saved.progress if saved else Progress(trainer.mean_loss(corpus.held_out))

        if settings.resume:
            say(f"resumed        after step {len(progress.losses):,}")
            if changes := identity.allowed_changes():
                say(f"note           {changes}, so the result may not be an unbroken run's bit for bit")
        elif team.leads and (kept := outputs.set_aside(folder)):
            say(f"note           the checkpoint of an interrupted run is now {kept}")
        loop = Loop(trainer, team, settings, identity.parts, progress, folder, say)
        with stopping.deferred() as stop:
            loop.train(corpus.batches(len(progress.losses)), stop, on_step)
            loss_after = trainer.mean_loss(corpus.held_out)
            loop.finish(loss_after)

    backend = "+".join(sorted(watched.backends)) if settings.attention == "warpwave" else settings.attention
    speed, peak = progress.tokens / progress.seconds, team.most(peak_memory(team.device))
    return Report(tuple(progress.losses), progress.loss_before, loss_after, speed, peak, backend, folder)


def _row_length(asked: int | None, config: PreTrainedConfig) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if asked and limit and asked > limit:
        raise ValueError(f"length {asked} is more than the {limit} positions that the model has")
    return asked or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)


def _describe(
    model: object, dtype: torch.dtype, corpus: Corpus, settings: Settings, team: Team, say: Callable[[str], None]
) -> None:
    where = torch.cuda.get_device_name(team.device) if team.device.type == "cuda" else team.device.type
    rows = settings.batch * settings.accumulate * team.size
    say(f"model          {model}, {str(dtype).removeprefix('torch.')} on {where}")
    if team.grouped:
        say(f"processes      {team.size}, with {settings.parallel.upper()} over {torch.distributed.get_backend()}")
    say(f"data           {corpus.training_tokens:,} tokens to train on, {corpus.held_out_tokens:,} held out")
    shape = f"{rows} x {settings.length:,} tokens"
    say(f"steps          {settings.steps:,} of up to {shape}; a pass takes {corpus.first_pass:,}")
