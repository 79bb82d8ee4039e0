"""`warpwave compile`, and that each of its budgets can be broken."""

import re

import pytest

from tests.offline import run_python

pytest.importorskip("triton")


def compile_with(*arguments, **tiles):
    code = f"""
import sys
from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import Tiles
from warpwave.cli.main import main
with pinned({tiles}):
    sys.exit(main(["compile", *sys.argv[1:]]))
"""
    return run_python("-c", code, *arguments)


def test_it_prints_what_each_kernel_of_a_call_costs_and_writes_the_assembly(tmp_path):
    done = run_python("-m", "warpwave", "compile", "--target", "gfx1101", "--dim", "64", "--asm", tmp_path)
    assert done.returncode == 0, done.stderr
    for name in ("forward", "dq", "dkdv"):
        row = re.search(rf"portable_{name} +v_wmma_f32_16x16x16_bf16 +(\d+) +\d+ B +[\d.]+ KiB +(\d+)", done.stdout)
        assembly = (tmp_path / f"gfx1101-bfloat16-64-portable_{name}.s").read_text()
        assert re.search(rf"\.vgpr_count: +{row[1]}\n", assembly)
        assert 100 < int(row[2]) < assembly.count("\n") / 2
    assert "spills 64 B" in done.stdout  # A sibling has its family's budget.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--target", "gfx1100", "radeon"], "'radeon' is not an architecture"),
        (["--target", "gfx906"], "gfx906 runs on the reference backend"),
        (["--target", "gfx942", "--queries", "0"], "--queries is 0"),
        pytest.param(["--target", "gfx942", "--with", "paged"], "give --queries", marks=pytest.mark.slow),
        pytest.param(["--target", "gfx942", "--queries", "1", "--with", "bias"], "have bias", marks=pytest.mark.slow),
        pytest.param(["--target", "gfx942", "--dim", "600"], "the limit is 512", marks=pytest.mark.slow),
        pytest.param(["--target", "gfx942", "--backend", "hopper"], "needs an H100", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_compiled_is_refused_in_one_line(arguments, cause):
    done = compile_with(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.slow
def test_spills_repeated_work_and_too_much_lds_each_break_a_budget():
    from warpwave.attn.tuning import Tiles

    tiles = {"forward": Tiles(256, 32, 8, 1), "dq": Tiles(16, 16, 4, 1), "dkdv": Tiles(16, 64, 4, 1)}
    done = compile_with("--target", "gfx1100", "--dim", "256", **tiles)
    assert done.returncode == 1, done.stderr
    assert "portable_forward needs 131072 bytes of shared memory, and there are 65536" in done.stdout
    assert re.search(r"the waves of portable_dq do its matrix work [23]\.\d\d times over", done.stdout)
    assert re.search(r"portable_dkdv spills \d{3,} bytes a thread", done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "product"), [("sm86", "HMMA"), ("sm90", "HGMMA")])
def test_it_reads_nvidia_kernels_too(arch, product):
    done = compile_with("--target", arch, "--dim", "128")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"_forward +{product}\S+ +\d+ +0 B +[\d.]+ KiB +\d{{3,}}", done.stdout)
