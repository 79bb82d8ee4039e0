"""Sparing Triton's interpreter work that changes no result. It is about a quarter of a kernel's time on a CPU."""

import dataclasses
import importlib.util
import os

import pytest

_NUMPY_TYPES = {}


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    # It repeats each sum and product of integers in 64 bits, and outside its debug mode throws the verdict away.
    options = interpreter.interpreter_builder.options
    options = dataclasses.replace(options, sanitize_overflow=options.debug)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)

    # It builds the whole table of types for each one that it looks up.
    look_up = interpreter._get_np_dtype

    def remembering(kind):
        if kind.name not in _NUMPY_TYPES:
            _NUMPY_TYPES[kind.name] = look_up(kind)
        return _NUMPY_TYPES[kind.name]

    monkeypatch.setattr(interpreter, "_get_np_dtype", remembering)
