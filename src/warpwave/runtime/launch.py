"""A kernel launch with everything decided but its buffers. No torch types, so any framework can run one."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from warpwave.runtime.target import Target

_INT32 = range(-(2**31), 2**31)
_settings = threading.Lock()


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def launch_options(early: bool, **others: int) -> dict[str, int]:
    """With `early`, for a kernel that waits for the one before it by itself: see `Target.starts_early`."""
    return {**others, "launch_pdl": True} if early else others


class Box(NamedTuple):
    """How the tensor memory accelerator (TMA) sees a buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    block: tuple[int, ...]
    layout: Any  # of a block in shared memory
    columns: int = 0  # If not 0, a copy fills only this many of each row of the block. The `spec` must hold it too.

    def descriptor(self, buffer: Any) -> Any:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        return TensorDescriptor(buffer, [*self.shape], [*self.strides], [*self.block], self.layout)


def narrow_copies(compiled: Any, boxes: Sequence[Box]) -> Any:
    """Write `Box.columns` where launchers read a copy's shape. Triton itself takes only the swizzle's whole width."""
    for index, box in enumerate(boxes):
        if box.columns:
            compiled.metadata.tensordesc_meta[index]["block_size"][-1] = box.columns
    return compiled


@dataclasses.dataclass(frozen=True)
class Launch:
    """`kernel(*buffers, *operands, spec)` on `grid` programs.

    Buffers are given at each call: anything with `data_ptr()` and `dtype`, None, or a tuple of those, whose members
    may have any alignment. The first `len(boxes)` reach the kernel as TMA descriptors.
    Operands are numbers and tuples of them; `spec` is the only constexpr.
    """

    kernel: Any
    grid: int
    operands: tuple[Any, ...]
    spec: Any
    options: Mapping[str, int]
    boxes: tuple[Box, ...] = ()

    def arguments(self, buffers: Sequence[Any]) -> tuple[Any, ...]:
        return (*self._described(buffers), *self.operands, self.spec)

    def check_grid(self, target: Target) -> None:
        most = target.most_programs(self.options.get("num_warps", 4))
        if self.grid > most:
            raise NotImplementedError(
                f"this call needs {self.grid} programs in one launch, and {target.arch} takes {most}; split the batch"
            )

    def compile(self, buffers: Sequence[Any], target: Target) -> Any:
        """Compile for Triton's active driver, or find in its cache, a kernel that serves any value of the operands.

        Triton stages a mod's loads in shared memory too, so a kernel that does not fit is given fewer stages.
        """
        options = dict(self.options)
        while True:
            with transposing_in_threads(target):
                compiled = self.warm_up(buffers, options)
            if compiled.metadata.shared <= target.shared_bytes or options.get("num_stages", 1) == 1:
                return narrow_copies(compiled, self.boxes)
            options["num_stages"] -= 1

    def warm_up(self, buffers: Sequence[Any], options: Mapping[str, int]) -> Any:
        """One request to Triton, whatever comes of it. The caller must be `transposing_in_threads`."""
        buffers = [_unremarkable(x) if isinstance(x, tuple) else x for x in buffers]
        args = (*self._described(buffers), *_unremarkable(self.operands), _with_constant_fields(self.spec))
        # Triton 3.9 warns that this default will change.
        return self.kernel.warmup(*args, grid=(1,), **{"enable_fp_fusion": True, **options})

    def _described(self, buffers: Sequence[Any]) -> Sequence[Any]:
        if not self.boxes:
            return buffers
        described = [box.descriptor(buffer) for box, buffer in zip(self.boxes, buffers, strict=False)]
        return (*described, *buffers[len(described) :])


@contextlib.contextmanager
def transposing_in_threads(target: Target) -> Iterator[None]:
    """Have Triton transpose a tile before it goes to LDS. Otherwise v is read back from there two bytes at a time.

    Triton does so by itself on gfx942, and from 3.8 on RDNA. The setting is process-wide, and part of its cache's key.
    """
    if not target.arch.startswith(("gfx11", "gfx12", "gfx90a")):
        yield
        return
    from triton import knobs

    with _settings, knobs.amd.scope():
        if knobs.amd.use_in_thread_transpose is None:
            knobs.amd.use_in_thread_transpose = True
        yield


@dataclasses.dataclass(frozen=True)
class _Unaligned:
    dtype: Any

    def data_ptr(self) -> int:
        return 1


def _unremarkable(value: Any) -> Any:
    """Replace each integer by one of the same width that is neither 1 nor a multiple of 16, and each buffer alike.

    Triton would compile again for those, and ignores `do_not_specialize` inside tuples.
    """
    if isinstance(value, tuple):
        items = map(_unremarkable, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if type(value) is int:
        return 3 if value in _INT32 else 2**32 + 3
    return _Unaligned(value.dtype) if hasattr(value, "data_ptr") else value


@functools.cache
def _with_constant_fields(spec: Any) -> Any:
    """Triton reads a constexpr's fields as plain ints, which it refuses in a shape. Wrapped, they work anywhere."""
    import triton.language as tl

    if not hasattr(spec, "__dataclass_fields__"):
        return spec
    return dataclasses.replace(spec, **{name: tl.constexpr(value) for name, value in vars(spec).items()})


class Queue(Protocol):
    """Somewhere to run launches: a GPU, the interpreter, or the offline compiler."""

    target: Target

    def stream(self) -> int | None:
        """The stream to launch on, or None while another GPU is the current one."""

    def bind(self, launch: Launch) -> Callable[..., None]:
        """A function of a stream and the launch's buffers. Every call must bring the same dtypes and alignments."""
