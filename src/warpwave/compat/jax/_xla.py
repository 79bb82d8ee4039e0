"""A compiled kernel as a custom call of XLA's, through the Triton launcher in jaxlib. That API is private."""

import dataclasses
import functools
import math
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jaxlib import gpu_triton

from warpwave.compat.jax._entry import Driverless, Pointer, leaves, type_of
from warpwave.runtime.launch import Box, Launch, narrow_copies
from warpwave.runtime.target import Target

_jaxlib: Any = gpu_triton  # Its names depend on the plugin that is installed.


def call(
    launch: Launch,
    target: Target,
    boxes: Mapping[int, Box],
    arrays: Sequence[Array],
    shapes: Sequence[ShapeDtypeStruct],
    updated: Sequence[int],
) -> Sequence[Array]:
    """The kernel's buffers are `arrays` and then the first results. The last are `arrays[updated]`, in place."""
    if not hasattr(_jaxlib, "TritonKernel"):
        raise NotImplementedError(f"this build of JAX {jax.__version__} cannot launch Triton kernels")
    launch.check_grid(target)
    new = len(shapes) - len(updated)
    pointers = [Pointer(x.dtype.name, math.prod(x.shape) * x.dtype.itemsize) for x in (*arrays, *shapes[:new])]
    buffers = [boxes[index].descriptor(x) if index in boxes else x for index, x in enumerate(pointers)]
    compiled = dataclasses.replace(launch, kernel=Driverless(launch.kernel, target)).compile(buffers, target)
    narrow_copies(compiled, [boxes[index] for index in sorted(boxes)])
    parameters = [*_pointers(compiled, boxes, len(buffers)), *_numbers(launch.operands)]
    described = _jaxlib.TritonKernelCall(_kernel(compiled, target), launch.grid, 1, 1, parameters)
    opaque = zlib.compress(described.to_proto(compiled.name, b""))
    aliases = {index: new + count for count, index in enumerate(updated)}
    if _has_typed_calls():
        return jax.ffi.ffi_call("triton_kernel_call_ffi", shapes, input_output_aliases=aliases)(*arrays, opaque=opaque)
    legacy: dict[str, Any] = {"custom_call_api_version": 2, "legacy_backend_config": opaque}
    return jax.ffi.ffi_call("triton_kernel_call", shapes, input_output_aliases=aliases, **legacy)(*arrays)


def _has_typed_calls() -> bool:
    return hasattr(_jaxlib._cuda_triton or _jaxlib._hip_triton, "registrations")


def _kernel(compiled: Any, target: Target) -> Any:
    made = compiled.metadata
    if target.vendor == "nvidia":
        return _jaxlib.TritonKernel(
            made.name, made.num_warps, 1, made.shared, compiled.asm["ptx"], "", int(target.arch[2:])
        )
    # On AMD jaxlib counts warps of 64 threads, RDNA's too. It takes the code as a file, which it reads and deletes.
    warps, half = divmod(made.num_warps * target.wave_size, 64)
    if half:
        raise NotImplementedError(f"JAX cannot launch {made.name} with one warp on {target.arch}; tune it with more")
    with tempfile.NamedTemporaryFile(suffix=".hsaco", dir=_folder().name, delete=False) as file:
        file.write(compiled.asm["hsaco"])
    return _jaxlib.TritonKernel(made.name, warps, 1, made.shared, file.name, "", 0)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="warpwave-")


def _pointers(compiled: Any, boxes: Mapping[int, Box], count: int) -> Iterator[Any]:
    facts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    for index in range(count):
        if index not in boxes:
            yield _jaxlib.create_array_parameter(0, 16)
            continue
        from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

        box, fact = boxes[index], next(facts)
        element = TMA_DTYPE_DEVICE_TO_HOST[fact["elem_type"]]
        yield _jaxlib.create_tma_descriptor_parameter(
            element, fact["swizzle"], box.shape, box.strides, fact["block_size"], 0
        )
        yield from (_jaxlib.create_scalar_parameter(size, "i32") for size in box.shape)
        yield from (_jaxlib.create_scalar_parameter(stride, "i64") for stride in box.strides)


def _numbers(operands: tuple[Any, ...]) -> Iterator[Any]:
    for _, x in leaves(operands):
        if x is not None:
            yield _jaxlib.create_scalar_parameter(x, "i1" if isinstance(x, bool) else type_of(x))


@functools.cache
def check(target: Target) -> None:
    """Raise unless every thread of a trial kernel runs and sees its arguments. Fewer threads would fail in silence."""
    launch = Launch(_count, 2, (3, 0.5), 1024, {"num_warps": 4})
    with jax.core.eval_context():
        trial = jax.jit(lambda x: call(launch, target, {}, [x], [ShapeDtypeStruct(x.shape, x.dtype)], [0])[0])
        got = trial(jax.device_put(jnp.zeros(2048, jnp.float32), jax.local_devices()[0])).tolist()
    if got != [3 * i + 0.5 for i in range(2048)]:
        raise RuntimeError(
            f"JAX {jax.__version__} launched a trial kernel wrongly on {target.name}; use another release"
        )


@triton.jit
def _count(out: tl.tensor, step: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, index * step + first)
