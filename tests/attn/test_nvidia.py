"""The tiles of the NVIDIA cards that were never measured. Budgets on a sample, unless `--whole-matrix` is given."""

import itertools
import re

import pytest

from tests.attn import oracle
from tests.offline import run_python
from warpwave.attn import tuning
from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import NVIDIA_TARGETS, Tiles
from warpwave.runtime import versions
from warpwave.runtime.target import Target

PASSES = ("forward", "dq", "dkdv")
HALVES = ("bfloat16", "float16")
EVERYTHING = "packed window dropout alibi rotary softcap sinks bias score-mod mask-mod"
CACHES = ("", " paged", " float8", " paged float8")
DECODES = ("--queries 1 --dim 64 128 256 512", "--queries 8 --dim 64 128 256", "--queries 16 --dim 64 128")

PLAIN = [  # These may spill nothing. 8 and 16 queries are 32 and 64 rows.
    *(
        f"--dim 16 32 64 128 256 512 --dtype {dtype} --with {options}"
        for dtype in HALVES
        for options in ("", "causal", "packed", "causal packed")
    ),
    *(f"{sizes} --dtype {dtype} --with causal{cache}" for dtype in HALVES for sizes in DECODES for cache in CACHES),
]
FITTING = [  # These must only fit, with matrix instructions.
    f"--dim 64 128 256 512 --with {EVERYTHING}",
    "--dim 64 128 256 512 --with causal spans bias",
    "--dim 64 128 256 512 --dtype float32",
    "--dim 33 80 192 320 --dtype float16 --with causal packed",
    "--queries 1 --dim 128 512 --dtype float32 --with causal paged",
    "--queries 16 --dim 128 512 --with causal window alibi rotary softcap sinks score-mod mask-mod paged append",
]
SAMPLE = [
    "sm80 --dim 256 --with packed",
    "sm86 --dim 512 --dtype float16",
    "sm86 --dim 32 --with",
    "sm86 --dim 32 --with causal packed",
    "sm89 --queries 1 --dim 128 --with causal paged float8",
    "sm100 --dim 64 128 256",
    "sm120 --dim 128 --with causal packed",
]


def pytest_generate_tests(metafunc):
    if "arguments" in metafunc.fixturenames:
        every = [f"{arch} {arguments}" for arguments in PLAIN + FITTING for arch in NVIDIA_TARGETS]
        metafunc.parametrize("arguments", every if metafunc.config.getoption("whole_matrix") else SAMPLE)


@pytest.mark.slow
def test_every_budget_is_kept(arguments):
    pytest.importorskip("triton")
    done = run_python("-m", "warpwave", "compile", "--target", *arguments.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("portable_decode: " if "--queries" in arguments else "portable_dkdv: ") in done.stdout
    newest_held = (3, 6) if "--queries" in arguments else versions.NEWEST_WITH_HOPPER
    if versions.installed() <= newest_held and arguments.partition(" ")[2] not in FITTING:
        assert set(re.findall(r"(\d+) B\b", done.stdout)) == {"0"}
    if arguments.startswith("sm100") and "--queries" not in arguments and "float32" not in arguments:
        assert re.search(r"portable_forward +UTCHMMA .* KiB +(128|256|512) ", done.stdout)


def shipped_shapes():
    """For each pass, the queries and keys of its tiles on any of these targets."""
    tables = [tuning.portable_table(Target("nvidia", arch, arch), "float16") for arch in NVIDIA_TARGETS]
    rows = [table.tiles(dim) for table in tables for dim in table.by_dim]
    return [sorted({row[name][:2] for row in rows}) for name in PASSES]


@pytest.mark.parametrize("shapes", list(itertools.zip_longest(*shipped_shapes(), fillvalue=(32, 32))), ids=str)
def test_every_shape_of_tile_gives_the_right_values(device, shapes):
    pytest.importorskip("triton")
    qkv = oracle.random_qkv(device, batch=1, q_len=137, kv_len=150, heads=(2, 1), dims=(16, 16))
    with pinned({name: Tiles(*shape, 4, 1) for name, shape in zip(PASSES, shapes, strict=True)}):
        oracle.assert_right(*qkv, causal=True, backend="portable")


def every_tile(arch):
    target = Target("nvidia", arch, arch)
    dims, kinds = (8, 64, 80, 128, 256, 512), ("plain", "busy", "float8")
    trained = [x for dim in dims for x in tuning.portable_table(target, "float16").tiles(dim).values()]
    asked = [(dim, rows, kind) for dim in dims for rows in (1, 17, 64, 500) for kind in kinds]
    return trained + [tuning.decode_tiles(target, "float16", *each) for each in asked]


@pytest.mark.parametrize(
    ("family", "relatives"),
    [("sm80", "sm87"), ("sm86", "sm88 sm89"), ("sm100", "sm101 sm103 sm110"), ("sm120", "sm121 sm130")],
)
def test_relatives_share_tiles_that_say_they_were_not_measured(family, relatives):
    tiles = every_tile(family)
    assert {x.source for x in tiles} == {f"compiled for {family}, not measured"}
    for arch in relatives.split():
        assert every_tile(arch) == tiles


@pytest.mark.parametrize("arch", NVIDIA_TARGETS)
def test_a_decode_of_more_rows_gets_a_taller_tile(arch):
    for dim in (8, 64, 128, 256):
        for kind in ("plain", "busy", "float8"):
            few, many = (tuning.decode_tiles(Target("nvidia", arch, arch), "float16", dim, n, kind) for n in (16, 17))
            assert (few.block_q, many.block_q) == (16, 32)
            assert min(few.resident, many.resident) >= 1


def test_an_h100_keeps_the_tiles_that_were_measured_on_it():
    target, measured = Target("nvidia", "sm90", "H100"), "measured on an H100"
    assert tuning.portable_table(target, "float16").tiles(128)["forward"] == Tiles(64, 64, 4, 3, source=measured)
    assert tuning.decode_tiles(target, "float16", 128, 4, "float8") == Tiles(16, 32, 2, 3, resident=4, source=measured)
