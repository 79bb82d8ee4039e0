"""Show the GPU and the versions, name known problems, and check attention and a 4-bit layer on each backend."""

import argparse
import contextlib
import getpass
import os
import platform
import re
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from warpwave.bench.results import Result
    from warpwave.bench.survey import Setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    import torch

    from warpwave.bench.machine import describe_machine
    from warpwave.bench.problems import known_problems
    from warpwave.bench.survey import survey

    setup = survey()
    device = torch.device("cuda", setup.current) if setup.gpus else torch.device("cpu")
    _show_versions(describe_machine(device))
    _show_setup(setup)
    # Before anything runs on the GPU: several of these problems kill the process.
    problems = known_problems(setup)
    for problem in problems:
        _show("Problem", f"{problem}.")
    if not problems:
        _show("Problems", "none known")
    _show("Tuning", _cache_state(device))
    _show_plans(device)
    return _check(device)


def _show_versions(machine: dict[str, Any]) -> None:
    gpu = "{gpu} ({arch}, {memory_gib} GiB)".format(**machine) if machine["gpu"] else "none that torch can see"
    _show("GPU", f"{gpu}, driver {machine['driver']}" if machine["driver"] else gpu)
    _show("warpwave", machine["warpwave"])
    _show("Python", machine["python"])
    _show("torch", machine["torch"])
    if machine["hip"]:
        _show("HIP", machine["hip"])
    else:
        _show("CUDA", machine["cuda"] or "none: this build of torch has neither CUDA nor HIP")
    _show("Triton", "{triton} (from {triton_distribution})".format(**machine) if machine["triton"] else "not installed")


def _show_setup(setup: "Setup") -> None:
    system = platform.system()
    with contextlib.suppress(OSError):
        system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
    _show("OS", f"{system} {platform.release()}, {platform.machine()}")
    for index, (target, memory, wave, _) in enumerate(setup.gpus):
        sizes = f"{memory / 2**30:.1f} GiB, waves of {wave}, {target.shared_bytes // 1024} KiB of shared memory"
        _show(f"cuda:{index}", f"{target.name}: {target.arch}, {target.units} units, {sizes}")
    if setup.amd_hardware:
        _show("amdgpu", f"the driver has {', '.join(setup.amd_hardware)}")
    _show("Variables", " ".join(f"{name}={value}" for name, value in setup.environment.items()) or "none set")


def _cache_state(device: "torch.device") -> str:
    from warpwave.attn.tuned import CACHE
    from warpwave.runtime import tuning
    from warpwave.runtime.target import target_of

    target = target_of(device)
    if tuning.location() is None:
        return "the cache is turned off by WARPWAVE_CACHE"
    if target.without_triton():
        return "nothing to tune, since no Triton kernel runs here"
    entries, complaint = CACHE.read(target)
    if complaint:
        return f"the cache {complaint}, so the shipped tiles are used; `warpwave tune` renews it"
    return (
        f"measured for {', '.join(entries)}"
        if entries
        else "no tiles of this GPU are in the cache; see `warpwave tune`"
    )


def _show_plans(device: "torch.device") -> None:
    """What a causal call would use."""
    import torch

    import warpwave as ww

    for dtype, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16")):
        for dim in (64, 128):
            x = torch.empty(1, 256, 2, dim, dtype=dtype, device=device)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of the cache, whose state is shown already.
                plan = ww.explain(x, x, x, causal=True)
            if not plan.tiles:
                _show("Tiles", f"none: calls run on the {plan.backend} backend")
                return
            for step, tiles in plan.tiles.items():
                _show("Tiles", f"{name}, dim {dim}, {plan.backend} {step}: {tiles} ({tiles.source})")


def _check(device: "torch.device") -> int:
    import torch

    from warpwave.bench.cases import Case
    from warpwave.bench.check import admit, expected
    from warpwave.bench.runners import backend_runner
    from warpwave.runtime.backends import BACKENDS

    def check(backend: str, dtype: torch.dtype, *lengths: int) -> "Result":
        case = Case(lengths, heads=2, dim=64, causal=True, dtype=dtype)  # The lengths end inside a tile.
        inputs = case.inputs(device)
        return admit(backend_runner(backend), case, inputs, lambda: expected(case, inputs, torch.float64))[1]

    print(f"\nAttention, forward and backward in fp16 on {device}, against float64:", flush=True)
    statuses, runnable = set(), []
    for backend in BACKENDS:
        result = check(backend, torch.float16, 200, 200)
        statuses.add(result.status)
        runnable += [] if result.status == "skipped" else [backend]
        _show(backend, _spoken(result))
    print("\nThe same in bf16:", flush=True)
    for backend in runnable:
        result = check(backend, torch.bfloat16, 136)
        statuses.add(result.status)
        _show("bf16", f"{backend}: {_spoken(result)}")
    print("\nA 4-bit layer with act-order, forward and backward in both, against float32:", flush=True)
    for backend in runnable:
        result = _check_layer(backend, device)
        statuses.add(result.status)
        _show("4-bit", f"{backend}: {_spoken(result)}")
    return 0 if "ok" in statuses and statuses <= {"ok", "skipped"} else 1


def _check_layer(backend: str, device: "torch.device") -> "Result":
    import torch

    from warpwave.bench.check import refusal, verdict
    from warpwave.bench.matmul import runners
    from warpwave.bench.matmul.cases import Matrix, Shape, run_error

    runner, errors = runners.ours(())[runners.ACT_ORDER], {}
    try:
        matrix = Matrix(Shape("", "", outputs=128, inputs=512), device)
        layer = runner.load(matrix)
        layer.backend = backend
        for dtype, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16")):
            for rows in (1, 9, 200):  # A kernel of each kind.
                x, grad = (matrix.normal(rows, width).to(dtype) for width in (layer.in_features, layer.out_features))
                out = layer(given := runner.ordered(matrix, x).requires_grad_())
                errors[f"out ({rows} x {out.shape[1]}, {name})"] = run_error(out.detach(), matrix.product(x))
            (dx,) = torch.autograd.grad(out, given, grad)
            errors[f"dx ({name})"] = run_error(dx, runner.ordered(matrix, matrix.gradient(grad)))
    except Exception as error:
        return refusal(runner, error)
    return verdict(True, *max(errors.items(), key=lambda item: item[1]))


def _spoken(result: "Result") -> str:
    if result.status == "ok":
        return f"ok, error {result.error:.1e}{' (the default)' if result.default else ''}"
    return f"{'cannot run' if result.status == 'skipped' else 'FAILED'}: {result.reason}"


def _show(name: str, text: str) -> None:
    print(f"{name:<10} {_anonymous(text)}", flush=True)


def _anonymous(text: str) -> str:
    """Error messages quote paths, and reports get pasted in public."""
    home = os.path.expanduser("~").rstrip("/\\")
    if home:
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        user = re.compile(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])")
        text = re.sub(r"\S*[/\\]\S*", lambda path: path[0] if "://" in path[0] else user.sub("USER", path[0]), text)
    return text
