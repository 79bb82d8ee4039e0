"""Running the commands that load a model: in this process with a stdin, or in one of their own."""

import io
import os
import subprocess
import sys
from pathlib import Path

import warpwave


def feed(monkeypatch, data, terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="\n")
    stdin.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", stdin)


def start(code, arguments, device, **variables):
    """`code` finds `main`. On a CPU, it runs as if Triton were not installed."""
    opening = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    opening += "sys.modules['triton'] = None\n" * (device == "cpu") + "from warpwave.cli.main import main\n"
    environment = {name: x for name, x in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONUNBUFFERED")}
    environment |= {"PYTHONPATH": str(Path(warpwave.__file__).parents[1]), **variables}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", opening + code, *map(str, arguments)], env=environment, **pipes)
