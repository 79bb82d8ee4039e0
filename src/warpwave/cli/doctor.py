"""Show the GPU and the versions, and check each backend on a small problem."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    import torch

    from warpwave.bench.cases import Case
    from warpwave.bench.check import admit, expected
    from warpwave.bench.machine import describe_machine
    from warpwave.bench.runners import backend_runner
    from warpwave.runtime.backends import BACKENDS

    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    machine = describe_machine(device)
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

    # fp16, because Triton's interpreter gets bf16 wrong. The length ends inside a tile.
    case = Case(lengths=(200, 200), heads=2, dim=64, causal=True, dtype=torch.float16)
    inputs = case.inputs(device)
    want = expected(case, inputs, torch.float64)
    print(f"\nForward and backward in fp16 on {device}, against float64:")
    statuses = set()
    for backend in BACKENDS:
        _, result = admit(backend_runner(backend), case, inputs, want)
        statuses.add(result.status)
        if result.status == "ok":
            _show(backend, f"ok, error {result.error:.1e}{' (the default)' if result.default else ''}")
        else:
            _show(backend, f"{'cannot run' if result.status == 'skipped' else 'FAILED'}: {result.reason}")
    return 0 if "ok" in statuses and statuses <= {"ok", "skipped"} else 1


def _show(name: str, text: str) -> None:
    print(f"{name:<10} {text}", flush=True)
