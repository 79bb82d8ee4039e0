"""LoRA fine-tuning of a Transformers model on packed documents."""

import itertools
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedConfig

from warpwave.compat.transformers import register, watch
from warpwave.llm import packing
from warpwave.llm.packing import Batch, count_tokens
from warpwave.llm.settings import DEFAULT_LENGTH, Settings
from warpwave.llm.training import adapter, pretrained
from warpwave.llm.training.isolation import check_isolation
from warpwave.llm.training.report import Report, peak_memory
from warpwave.quant.linear import QuantLinear

_HELD_OUT_BATCHES = 8
_EAGER_ADVICE = re.compile(r'; [^;]*attn_implementation="eager"$')


def finetune(
    model: str | os.PathLike[str],
    documents: Sequence[str],
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    say: Callable[[str], None] = lambda line: None,
    on_step: Callable[[int, int, float], None] = lambda step, steps, loss: None,
) -> Report:
    """Train an adapter for `model` (a folder or a Hub id) on `documents`, and save it in the folder `output`.

    Runs on the GPU if there is one, and seeds torch. `say` is given lines that describe the run, and `on_step` is
    called after each step, counting from 1. Nothing is written unless the run finishes.
    """
    if isinstance(documents, str):
        raise ValueError("documents must be a list of strings, not one string; read_documents(path) reads a file")
    settings = settings or Settings()
    # Making a tensor starts the GPU, as its memory statistics require, and gives a bare "cuda" its index.
    device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    source, output = pretrained.locate(os.fspath(model)), Path(output).expanduser()
    adapter.check_output(output, source)

    register()
    config = pretrained.load_config(source)
    length = _row_length(settings.length, config)
    tokenized = pretrained.tokenize(source, documents)
    training, held_out = packing.hold_out(tokenized, _HELD_OUT_BATCHES * settings.batch * length)
    held_out_batches = packing.batches(packing.pack(held_out, length), settings.batch)
    passes = packing.passes(training, length, settings.batch, settings.seed)
    first_pass = next(passes)
    steps = settings.steps or len(first_pass)
    batches = itertools.chain(first_pass, itertools.chain.from_iterable(passes))

    dtype = torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    say(f"model          {model}, {str(dtype).removeprefix('torch.')} on {where}")
    say(f"data           {count_tokens(training):,} tokens to train on, {count_tokens(held_out):,} held out")
    say(f"steps          {steps:,} of up to {settings.batch} x {length:,} tokens; a pass takes {len(first_pass):,}")
    if rate := pretrained.disable_attention_dropout(config):
        say(f"note           attention dropout ({rate:g}) is turned off, so that every --attention trains alike")

    with _advice(settings, length):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        adapted = _prepare(source, config, settings, device, dtype, top_id=max(int(ids.max()) for ids in tokenized))
        if packed := [module.packing.bits for module in adapted.modules() if isinstance(module, QuantLinear)]:
            say(f"weights        {len(packed)} layers stay packed at {' or '.join(map(str, sorted({*packed})))} bits")
        with watch() as watched:
            loss_before = _mean_loss(adapted, held_out_batches, device)
            losses, tokens_per_second = _train(adapted, batches, steps, settings.learning_rate, device, on_step)
            loss_after = _mean_loss(adapted, held_out_batches, device)
    _check_finite(loss_after, steps)

    adapter.save(adapted, output)
    backend = "+".join(sorted(watched.backends)) if settings.attention == "warpwave" else settings.attention
    return Report(losses, loss_before, loss_after, tokens_per_second, peak_memory(device), backend, output)


def _row_length(asked: int | None, config: PreTrainedConfig) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if asked and limit and asked > limit:
        raise ValueError(f"length {asked} is more than the {limit} positions that the model has")
    return asked or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)


def _prepare(
    source: str, config: PreTrainedConfig, settings: Settings, device: torch.device, dtype: torch.dtype, top_id: int
) -> PeftModel:
    """Load the model, check that it can be trained as promised, and give it an adapter."""
    network = pretrained.load_weights(source, config, settings.attention, device, dtype)
    embedding = network.get_input_embeddings()
    if isinstance(embedding, torch.nn.Embedding) and top_id >= embedding.num_embeddings:
        raise ValueError(f"the tokenizer gave id {top_id}, but the model has only {embedding.num_embeddings} tokens")
    with watch() as watched:
        check_isolation(network, embedding, device)
    if settings.attention == "warpwave" and not watched.calls:
        raise NotImplementedError(f"{type(network).__name__} computes attention itself and never reached warpwave's")
    if settings.checkpointing:
        # Transformers renamed this after 5.17, and warns about the old name.
        getattr(network, "activation_checkpointing_enable", network.gradient_checkpointing_enable)()
    torch.manual_seed(settings.seed)
    return adapter.attach(network, settings.rank)


def _loss(adapted: PeftModel, batch: Batch, device: torch.device) -> torch.Tensor:
    # With a cache, Transformers' own attention implementations stop keeping packed documents apart.
    return adapted(**{name: column.to(device) for name, column in batch._asdict().items()}, use_cache=False).loss


@torch.no_grad()
def _mean_loss(adapted: PeftModel, batches: Sequence[Batch], device: torch.device) -> float:
    adapted.eval()
    total = sum(_loss(adapted, batch, device).item() * batch.targets for batch in batches)
    return total / sum(batch.targets for batch in batches)


def _train(
    adapted: PeftModel,
    batches: Iterable[Batch],
    steps: int,
    learning_rate: float,
    device: torch.device,
    on_step: Callable[[int, int, float], None],
) -> tuple[tuple[float, ...], float]:
    """Take `steps` steps. Returns their losses and the tokens a second."""
    parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: _rate_factor(done, steps))
    adapted.train()
    losses, tokens, seconds = [], [], []
    for step, batch in enumerate(itertools.islice(batches, steps), start=1):
        start = time.perf_counter()
        loss = _loss(adapted, batch, device)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())  # Waits for the GPU, so the clock sees the whole step.
        seconds.append(time.perf_counter() - start)
        tokens.append(batch.tokens)
        _check_finite(losses[-1], step)
        on_step(step, steps, losses[-1])
    return tuple(losses), sum(tokens[1:] or tokens) / sum(seconds[1:] or seconds)


def _rate_factor(done: int, steps: int) -> float:
    """A linear rise over the first tenth of the steps, then a linear fall. No step is wasted on a rate of 0."""
    warmup = math.ceil(steps / 10)
    return min((done + 1) / warmup, (steps - done) / (steps - warmup + 1))


def _check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise ValueError(f"the loss became {loss} at step {step}, so nothing was saved; try a lower learning rate")


@contextmanager
def _advice(settings: Settings, length: int) -> Iterator[None]:
    """Say which option to change, for the failures that one can mend."""
    try:
        yield
    except NotImplementedError as error:
        if _EAGER_ADVICE.search(str(error)):
            raise NotImplementedError(_EAGER_ADVICE.sub("; try --attention eager", str(error))) from error
        raise
    except RuntimeError as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not on_gpu and "DefaultCPUAllocator" not in str(error):  # The CPU's has no class of its own.
            raise
        also = "" if settings.checkpointing else ", or add --checkpointing"
        raise MemoryError(
            f"out of {'GPU ' if on_gpu else ''}memory; lower --length ({length}) or --batch ({settings.batch}){also}"
        ) from error
