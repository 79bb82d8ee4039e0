"""`warpwave compile`, and that each of its budgets can be broken."""

import re

import pytest

from tests.offline import run_python
from warpwave.cli.main import main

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


def test_matmul_prints_the_kernels_of_the_rows_asked_for_and_writes_the_assembly(tmp_path):
    layer = ("--matmul", "--dtype", "float16", "--rows", "9", "20", "--with", "act-order")
    done = run_python("-m", "warpwave", "compile", "--target", "gfx1101", *layer, "--asm", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "4 bits, groups of 128, 4096 inputs, float16, act-order. Budget: LDS 64 KiB" in done.stdout
    assert "quant_matrix: rows 9, 20, in tiles of 16 x 64 outputs" in done.stdout
    kernels = {"reorder": "none", "matrix": "v_wmma_f32_16x16x16_f16", "add": "none"}
    assert len(list(tmp_path.iterdir())) == len(kernels)
    for name, product in kernels.items():
        row = re.search(rf"quant_{name} +{product} +(\d+) +0 B", done.stdout)
        assembly = (tmp_path / f"gfx1101-float16-4bits-128-4096-quant_{name}.s").read_text()
        assert re.search(rf"\.vgpr_count: +{row[1]}\n", assembly)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--matmul --dim 64", "--dim is for attention, not --matmul"),
        ("--matmul --with causal", "--with causal is for attention, not --matmul"),
        ("--group-size 32", "--group-size needs --matmul"),
        ("--with act-order", "--with act-order needs --matmul"),
        ("--matmul --rows 1 0", "--rows is 0; it must be from 1 to 4096"),
        ("--matmul --inputs 131073", "--inputs is 131073; it must be from 1 to 131072"),
        ("--matmul --group-size 0", "--group-size is 0; it must be -1 or from 1"),
        ("--matmul --group-size -1 --with act-order", "a layer with one group cannot be act-order"),
    ],
)
def test_a_layer_that_cannot_be_compiled_is_refused_in_one_line(capsys, arguments, cause):
    assert main(["compile", "--target", "gfx942", *arguments.split()]) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert cause in error


@pytest.mark.slow
def test_a_layer_that_spills_breaks_its_budget():
    code = """
import sys
from warpwave.cli.main import main
from warpwave.quant import amd
from warpwave.quant.tiles import Tiles
amd.table = lambda *_: {1: Tiles("matrix", 64, 32, 1)}
sys.exit(main("compile --target gfx1100 --matmul --dtype float16 --rows 1".split()))
"""
    done = run_python("-c", code)
    assert done.returncode == 1, done.stderr
    assert re.search(r"over budget: .* quant_matrix spills \d+ bytes a thread, .* \(rows: 1\)", done.stdout)
