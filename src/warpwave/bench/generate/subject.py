"""The model that is measured, and the work that it is given."""

import dataclasses
import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from warpwave.bench.generate.models import RandomWeights
from warpwave.llm import builder, config, loader, lora
from warpwave.llm.cache import PAGE, pages_for
from warpwave.llm.engine import MOST_ROWS, Engine
from warpwave.llm.weights import Stored, Weights
from warpwave.quant.formats.checkpoint import Checkpoint
from warpwave.runtime import backends, queues

USUAL_WORK, SLOW_WORK = (2048, 128), (128, 8)  # The tokens of a prompt and of a reply, with kernels and without.
DISTINCT_PROMPTS = 3  # Each costs a forward of the reference. No power of two divides it, so muddled rows show.


class Subject:
    """`ww.load` without a tokenizer. Making one reads no weight, and raises if the model cannot be loaded."""

    def __init__(self, name: str, settings: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> None:
        """`name` is a folder or a Hub id, unless the `settings` of a config are given for random weights."""
        self.name, self.settings, self.keywords = name, settings, keywords
        self.label = Path(name).resolve().name[:21] if settings is None else name
        self.random = settings is not None
        rope = keywords.get("rope_scaling"), keywords.get("rope_theta")
        self.weights: Weights
        if settings is None:
            folder, self.content, self.config = loader.find(name, keywords.get("revision"), *rope)
            self.weights = Stored(Checkpoint(folder), self.config)
        else:
            self.content = dict(settings)
            self.config = config.parse(settings, name, *rope)
            self.weights = RandomWeights(self.config)
        self.updates = {} if keywords.get("adapter") is None else lora.read(keywords["adapter"], self.config)
        fields = [field.name for field in dataclasses.fields(builder.Options)]
        self.options = builder.Options(**{name: keywords[name] for name in fields if name in keywords})

    def lay_out(self, **changes: Any) -> builder.Layout:
        release()
        return builder.lay_out(self.config, self.weights, dataclasses.replace(self.options, **changes))

    def build(self, **changes: Any) -> Engine:
        release()
        engine = builder.build(self.config, self.weights, dataclasses.replace(self.options, **changes))
        lora.apply(engine.network, self.updates)
        return engine


@dataclasses.dataclass(frozen=True)
class Work:
    subject: Subject
    length: int  # of a prompt
    tokens: int  # of a reply
    batch: int
    layout: builder.Layout  # with room for the batch, if it can run
    no_batch: str | None  # why it cannot

    @classmethod
    def of(cls, subject: Subject, length: int | None, tokens: int | None, batch: int) -> "Work":
        options = subject.options
        if batch > MOST_ROWS:
            raise ValueError(f"--batch is {batch}, and at most {MOST_ROWS} sequences run at once")
        devices = [share.device for share in subject.lay_out(context=1, cache_tokens=None).shares]
        quick = all(backends.runs_kernels(options.backend, queues.queue_of(device).target) for device in devices)
        usual_length, usual_tokens = USUAL_WORK if quick else SLOW_WORK
        room = options.context or min(subject.config.rope.reach, options.cache_tokens or subject.config.rope.reach)
        tokens = tokens or max(min(usual_tokens, room // 2), 4)
        length = length or max(min(usual_length, room - tokens), 1)
        if length + tokens > room:
            raise ValueError(f"a prompt of {length} tokens and a reply of {tokens} are past the context of {room}")
        context, wanted = options.context or length + tokens, batch * pages_for(length + tokens) * PAGE
        layout, no_batch = subject.lay_out(context=context), None
        if options.cache_tokens is None:
            try:
                layout = _in_the_same_place(subject.lay_out(context=context, cache_tokens=max(wanted, context)), layout)
            except MemoryError as error:
                no_batch = str(error)
        elif options.cache_tokens < wanted:
            no_batch = f"it needs a cache of {wanted} tokens, and --cache-tokens is {options.cache_tokens}"
        return cls(subject, length, tokens, batch, layout, no_batch)

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(share.device for share in self.layout.shares))

    @property
    def label(self) -> str:
        return f"{self.subject.label}, {self.length} tokens"

    def facts(self) -> dict[str, Any]:
        subject, dtypes = self.subject, {"dtype": self.layout.dtype, "cache_dtype": self.layout.cache_dtype}
        return {
            "model": subject.label,
            "random": subject.random,
            **{name: getattr(self, name) for name in ("length", "tokens", "batch")},
            **{name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()},
            "context": self.layout.context,
            "devices": [str(share.device) for share in self.layout.shares],
        }

    def engine(self, *, batched: bool = False, **changes: Any) -> Engine:
        room = {"cache_tokens": self.layout.cache_tokens} if batched else {}
        return self.subject.build(context=self.layout.context, **room, **changes)

    def prompts(self, count: int) -> Sequence[list[int]]:
        generator, shape = torch.Generator().manual_seed(0), (DISTINCT_PROMPTS, self.length)
        distinct = torch.randint(self.subject.config.vocab, shape, generator=generator).tolist()
        return [distinct[row % DISTINCT_PROMPTS] for row in range(count)]


def _in_the_same_place(batched: builder.Layout, alone: builder.Layout) -> builder.Layout:
    """One engine serves every case, and room for the batch must not slow the others."""
    devices = [{share.device for share in x.shares} for x in (batched, alone)]
    on_cpu = [sum(len(share.layers) for share in x.shares if share.device.type == "cpu") for x in (batched, alone)]
    if devices[0] != devices[1] or on_cpu[0] != on_cpu[1]:
        raise MemoryError(f"its cache would move layers; to allow that, give --cache-tokens {batched.cache_tokens}")
    return batched


def release() -> None:
    """Give the GPUs back what earlier models held."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
