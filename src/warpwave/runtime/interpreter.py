"""Running launches in Triton's interpreter, with its faults mended for the length of each launch.

As shipped (3.6 to 3.9) it multiplies the bit patterns of bfloat16 in `tl.dot` and truncates when it converts to
bfloat16, both in silence; 3.6 also fails on a `range` with a run-time bound under NumPy 2.4. A comparison of
scalars keeps its operands' type, and so cannot be combined with a tile of booleans. A `tl.condition` is
always true.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

_running = threading.Lock()  # The interpreter keeps its state in module globals.


class Interpreter:
    def __init__(self, target: Target) -> None:
        self.target = target

    def stream(self) -> int:
        return 0

    def bind(self, launch: Launch) -> Callable[..., None]:
        def run(stream: int, *buffers: Any) -> None:
            with _running, _mended():
                launch.kernel[(launch.grid,)](*launch.arguments(buffers))

        return run


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast, patch_tensor, patch_language = (
        builder.create_dot,
        builder.cast_impl,
        interpreter._patch_lang_tensor,
        interpreter._patch_lang,
    )
    binary = builder.binary_op
    scopes: dict[tuple[bool, bool], Any] = {}

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def mended_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, widened(a), widened(b), *rest)

    def mended_cast(self: Any, x: Any, to: Any) -> Any:
        if to.scalar != tl.bfloat16:
            return cast(self, widened(x), to)
        value = widened(x).data.astype(np.float32)
        bits = value.view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return handle(np.where(np.isnan(value), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)

    def mended_binary(self: Any, *args: Any) -> Any:
        result = binary(self, *args)
        return handle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def mended_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_language_once(function: Any) -> Any:
        # Triton patches its language again at every call of a helper, which takes most of its time, and never
        # undoes those patches. Ours are undone below, so the caller gets an empty scope.
        modules = function.__globals__.values()
        key = (any(module is tl for module in modules), any(module is tl.core for module in modules))
        if key not in scopes and any(key):
            scopes[key] = patch_language(function)
        return interpreter._LangPatchScope()

    with (
        mock.patch.multiple(builder, create_dot=mended_dot, cast_impl=mended_cast, binary_op=mended_binary),
        mock.patch.multiple(interpreter, _patch_lang_tensor=mended_tensor, _patch_lang=patch_language_once),
        mock.patch.object(tl.condition, "__bool__", lambda self: bool(self.condition), create=True),
        np.errstate(all="ignore"),
    ):
        try:
            yield
        finally:
            for scope in reversed(scopes.values()):
                scope.restore()
