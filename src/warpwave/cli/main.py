"""Parse the command line, run one command, and turn bad input into one line on stderr.

A command is a module of this package. The first line of its docstring is its help; it has `add_arguments(parser)`
and `run(args) -> int`, and imports torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import warpwave
from warpwave.cli import console

COMMANDS = ("generate", "chat", "perplexity", "finetune", "bench", "tune", "doctor", "compile")

_BAD_INPUT = (ValueError, NotImplementedError, OSError, MemoryError, ModuleNotFoundError, FloatingPointError)
# The extra of this package that brings each optional module.
_EXTRAS = {
    "accelerate": "models",
    "huggingface_hub": "models",
    "peft": "models",
    "psutil": "models",
    "safetensors": "models",
    "tqdm": "models",
    "transformers": "models",
    "matplotlib": "bench",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `warpwave ARGV`. Returns the exit status: 0, 1 for bad input, 2 for bad usage, 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    named = [name for name in COMMANDS if name in argv[:1]]
    parser = _parser(named or COMMANDS)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        line = _one_line(error) if isinstance(error, _BAD_INPUT) else _out_of_memory(error, args)
        if line is None or os.environ.get("WARPWAVE_TRACEBACK") == "1":
            raise
        console.complain(args.command, "error", line)
        return 1


def _parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warpwave", description="Fused attention and 4-bit inference for AMD and NVIDIA GPUs."
    )
    parser.add_argument("--version", action="version", version=f"warpwave {warpwave.__version__}")
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name in commands:
        module = importlib.import_module(f"warpwave.cli.{name}")
        about = module.__doc__ or ""
        subparser = subparsers.add_parser(name, help=about.partition("\n")[0], description=about)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _one_line(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (package := (error.name or "").partition(".")[0]) in _EXTRAS:
        extra = _EXTRAS[package]
        return (
            f"{package} is not installed; install warpwave with its '{extra}' extra "
            f"(in a checkout: pip install '.[{extra}]')"
        )
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error).strip() or type(error).__name__


def _out_of_memory(error: Exception, args: argparse.Namespace) -> str | None:
    """None for any other error. On a CPU, torch has no class for this one."""
    on_gpu = isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ()))
    if not on_gpu and not (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)):
        return None
    advice = "; lower --chunk, --context or --cache-tokens, or add --cache-dtype float8" if "chunk" in args else ""
    return f"{'the GPU' if on_gpu else 'the computer'} ran out of memory{advice}"
