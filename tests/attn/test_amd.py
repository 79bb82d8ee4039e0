"""The budgets, on every AMD target. A seeded sample, unless `--whole-matrix` is given."""

import itertools
import random
from pathlib import Path

import pytest

from tests.offline import run_python
from warpwave.attn.tuning import AMD_TARGETS

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

HALVES = ("bfloat16", "float16")
EVERYTHING = "packed window dropout alibi rotary softcap sinks bias score-mod"


def plain(dims):
    forms = itertools.product(HALVES, ("", " packed"), ("", " --large"))
    return [f"--dim {dims} --dtype {dtype} --with causal{packed}{large}" for dtype, packed, large in forms]


def fitting():
    """Calls that must only fit, with matrix instructions: the widest heads, odd ones, float32 and every option."""
    for dim, dtype in itertools.product((64, 128, 256, 512), ("bfloat16", "float32")):
        for options in ("", f"{EVERYTHING} mask-mod", "causal spans bias"):
            yield f"--dim {dim} --dtype {dtype} --with {options}"
    yield from (f"--dim {dim} --dtype float16 --with causal packed" for dim in (8, 33, 80, 192, 320))


def pytest_generate_tests(metafunc):
    if "arguments" not in metafunc.fixturenames:
        return
    rng, cases = random.Random(0), []
    for arch in AMD_TARGETS:
        groups = [plain("64 128"), [*plain("256"), *fitting()]]
        chosen = itertools.chain(*groups) if metafunc.config.getoption("whole_matrix") else map(rng.choice, groups)
        cases += [f"--target {arch} {arguments}" for arguments in chosen]
    metafunc.parametrize("arguments", cases)


def test_every_budget_is_kept(arguments):
    done = run_python("-m", "warpwave", "compile", *arguments.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("portable_dkdv: ") >= 1


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_cases_of_bench_mods_keep_two_stages_in_the_forward(arch):
    done = run_python(Path(__file__).with_name("stages_job.py"), arch)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["2 stages, pipelined"] * 16
