"""Which Triton is installed, and what differs between its releases."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

OLDEST = (3, 6)
NEWEST_WITH_HOPPER = (3, 9)
"""Gluon is experimental and changes between releases; this is the last one our Gluon kernels compile on."""
FIRST_SHORT_OF_REGISTERS = (3, 9)
"""From here LLVM works out what a kernel's roles have in common ahead of them all, which costs each a few registers."""
FIRST_WITH_GFX906 = (3, 8)
FIRST_WITHOUT_RDNA2 = (3, 9)


@functools.cache
def installed() -> tuple[int, int] | None:
    """Triton's major and minor version. Found by import, since ROCm ships it under another distribution name."""
    try:
        import triton
    except ImportError:
        return None
    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "y", "yes", "on", "true")


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 runs a C compiler for each kernel as it loads it. This leaves the result in its cache, with no GPU."""
    from triton.runtime import driver

    if installed() == (3, 6):
        driver.active.launcher_cls(compiled.src, compiled.metadata)


def start_up_steps() -> list[Callable[[], object]]:
    """What Triton does once, before its first compile: it hashes its own library, and builds its driver."""
    from triton.runtime import cache, driver

    return [cache.triton_key, lambda: driver.active]


@contextlib.contextmanager
def front_end_holding(lock: AbstractContextManager[Any], task: Callable[..., Any]) -> Iterator[None]:
    """Inside, this task of `AsyncCompileMode` holds `lock` while it turns Python into IR."""
    source = inspect.getclosurevars(task).nonlocals["src"]
    make_ir = source.make_ir

    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return make_ir(*args, **kwargs)

    source.make_ir = locked
    try:
        yield
    finally:
        del source.make_ir


def forget_unfinished(kernels: Sequence[Any]) -> None:
    """From 3.7 a compile in a thread leaves a placeholder in the kernel's cache if it fails or is interrupted."""
    from triton import FutureKernel

    for kernel in kernels:
        for compiled, *_ in kernel.device_caches.values():
            for key in [key for key, found in compiled.items() if isinstance(found, FutureKernel)]:
                del compiled[key]


def direct_launcher(
    compiled: Any, grid: int, boxes: Sequence[Any], constants: Sequence[Any]
) -> Callable[[int, Sequence[Any]], None] | None:
    """A function of (stream, buffers) that calls the C launcher of a compiled kernel, or None to take the public route.

    Triton's Python wrappers cost several times the launch itself, most of all with TMA descriptors. What lies
    beneath them is private, so this serves only the release and vendor it was run on.
    """
    metadata = compiled.metadata
    if installed() != (3, 6) or metadata.target.backend != "cuda":
        return None
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        return None
    launch = compiled.run.launch
    if boxes:
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    flags = (metadata.launch_cooperative_grid, metadata.launch_pdl)
    head = (compiled.function, *flags, None, None, compiled.packed_metadata, None, None, None)
    maps = [_tensor_map(box, meta) for box, meta in zip(boxes, metadata.tensordesc_meta or (), strict=True)]
    count = len(maps)

    def run(stream: int, buffers: Sequence[Any]) -> None:
        args = [grid, 1, 1, stream, *head]
        for tensor_map, buffer in zip(maps, buffers):  # noqa: B905  (a keyword makes zip three times slower)
            args += tensor_map(buffer.data_ptr())
        for buffer in buffers[count:]:
            args.append(buffer if buffer is None or isinstance(buffer, tuple) else buffer.data_ptr())
        args += constants
        launch(*args)

    return run


def _tensor_map(box: Any, meta: dict[str, Any]) -> Callable[[int], tuple[Any, ...]]:
    """From an address to the launcher's arguments for one TMA descriptor. Torch's allocator repeats its addresses."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
    from triton.runtime import driver

    encode, element = driver.active.utils.fill_tma_descriptor, TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]]
    geometry = (meta["swizzle"], meta["elem_size"], element, meta["block_size"], box.shape, box.strides, 0)
    return functools.lru_cache(maxsize=128)(lambda address: (encode(address, *geometry), *box.shape, *box.strides))
