"""Saying which option to change, for the failures that one can mend."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from warpwave.llm.settings import Settings

Stage = Literal["data", "weights", "adapter", "step", "held out", "saving"]

_EAGER_ADVICE = re.compile(r'; [^;]*attn_implementation="eager"$')
# Only torch's allocator for GPUs has an error class of its own.
_HOST = re.compile(r"DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc")
_GPU = re.compile(r"(CUDA|HIP|Cuda)\b.*out of memory|BLAS_STATUS_ALLOC_FAILED")


class _OutOfMemory(MemoryError):
    """Has its advice already."""


@contextmanager
def advised(stage: Stage, settings: Settings) -> Iterator[None]:
    """The innermost of these blocks speaks."""
    try:
        yield
    except NotImplementedError as error:
        if _EAGER_ADVICE.search(str(error)):
            raise NotImplementedError(_EAGER_ADVICE.sub("; try --attention eager", str(error))) from error
        raise
    except _OutOfMemory:
        raise
    except Exception as error:
        # A library's error may have been put in one line, as a ValueError.
        if (on_gpu := _on_gpu(error.__cause__ or error)) is None and (on_gpu := _on_gpu(error)) is None:
            raise
        raise _OutOfMemory(f"out of {'GPU ' if on_gpu else ''}memory{_advice(stage, settings, on_gpu)}") from error


def _on_gpu(error: BaseException) -> bool | None:
    """Which memory ran out. None for any other error."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or _HOST.search(text):
        return False
    return True if isinstance(error, torch.OutOfMemoryError) or _GPU.search(text) else None


def _advice(stage: Stage, settings: Settings, on_gpu: bool) -> str:
    if stage == "data":
        return " while reading the data; split its longest records, or lower --length, --batch or --accumulate"
    if stage == "weights":
        sharding = "more processes" if settings.parallel == "fsdp" else "several GPUs with torchrun and --parallel fsdp"
        return f" while loading the weights; use a 4-bit or a smaller model{f', or {sharding}' * on_gpu}"
    if stage in ("adapter", "saving"):
        task = "saving" if stage == "saving" else "making room for the adapter and its optimizer"
        return f" while {task}; lower --rank ({settings.rank})"
    options = [f"lower --length ({settings.length})" + f" or --batch ({settings.batch})" * (settings.batch > 1)]
    if stage == "step" and not settings.checkpointing and not settings.offload:
        options.append("add --checkpointing")
    elif stage == "step" and on_gpu and not settings.offload:
        options.append("add --offload")
    elif stage == "step" and not on_gpu and settings.offload:
        options.append("use --checkpointing in place of --offload")
    if not settings.patch:
        options.append("leave out --no-patch")
    if settings.attention != "warpwave":
        options.append(f"leave out --attention {settings.attention}")
    return f"; {', or '.join(options)}" + "; --accumulate makes up for a lower --batch" * (settings.batch > 1)
