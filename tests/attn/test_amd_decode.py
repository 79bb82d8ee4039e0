"""The decode kernels' budgets on every AMD target. A seeded sample, unless `--whole-matrix` is given."""

import itertools
import random

import pytest

from tests.offline import run_python
from warpwave.attn import tuning
from warpwave.runtime.target import Target

pytest.importorskip("triton")

EVERYTHING = "causal window alibi rotary softcap sinks score-mod mask-mod paged append"
PLAIN = [  # These have a budget of spills.
    f"--queries 1 --dim {dim} --dtype {dtype} --with causal{paged}"
    for dim, dtype, paged in itertools.product((64, 128, 256), ("bfloat16", "float16"), ("", " paged"))
]
FITTING = [  # These must only fit, with matrix instructions. 8 and 16 queries are 32 and 64 rows.
    "--queries 1 --dim 512 --with causal paged append",
    "--queries 1 --dim 512 --dtype float32",
    "--queries 16 --dim 128 --dtype float32 --with causal paged",
    "--queries 16 --dim 64 128 --with causal paged",
    "--queries 8 --dim 256 --dtype float16",
    "--queries 1 --dim 128 256 --with causal paged append float8",
    "--queries 1 --dim 128 --large",
    "--queries 1 --dim 33 --dtype float16 --with causal spans",
    f"--queries 16 --dim 128 --with {EVERYTHING}",
]


def pytest_generate_tests(metafunc):
    if "arguments" not in metafunc.fixturenames:
        return
    rng, whole = random.Random(0), metafunc.config.getoption("whole_matrix")
    others = rng.sample(FITTING, len(tuning.AMD_TARGETS))
    cases = [
        f"--target {arch} {arguments}"
        for number, arch in enumerate(tuning.AMD_TARGETS)
        for arguments in (PLAIN + FITTING if whole else [others[number] if number % 2 else rng.choice(PLAIN)])
    ]
    metafunc.parametrize("arguments", cases)


@pytest.mark.slow
def test_every_budget_is_kept(arguments):
    done = run_python("-m", "warpwave", "compile", *arguments.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "portable_decode: " in done.stdout
    assert ("merge_pieces" in done.stdout) != ("window" in arguments)  # A short window is never cut.
    assert ("append_tokens" in done.stdout) == ("append" in arguments)


@pytest.mark.parametrize("arch", [*tuning.AMD_TARGETS, "gfx1102"])
def test_more_rows_get_more_waves_and_say_that_nothing_was_measured(arch):
    target = Target("amd", arch, arch)
    for dim in (8, 64, 80, 128, 256, 512):
        one, *wider = (tuning.decode_tiles(target, "bfloat16", dim, rows, "plain") for rows in (1, 17, 64, 500))
        assert (one.block_q, one.source) == (16, f"compiled for {tuning.amd_family(arch)}, not measured")
        for tiles in wider:
            assert tiles.resident >= 1
            assert tiles.warps == 8 or tiles.block_q * one.warps == tiles.warps * one.block_q
