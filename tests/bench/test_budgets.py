"""The judging of compiled kernels, on made-up reports."""

from pathlib import Path

import pytest

from tests.offline import run_python

pytest.importorskip("triton")

from warpwave.attn.tuning import Tiles
from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Call
from warpwave.bench.compiled.passes import Pass, programs_that_fit
from warpwave.runtime.offline import Report
from warpwave.runtime.target import Target

TARGET = Target("amd", "gfx1201", "gfx1201", triton=(3, 6))
WMMA = "v_wmma_f32_16x16x16_f16"


def forward(dim, *, others=0, product=WMMA, spilled=0, after=""):
    """16 queries by 16 keys on one wave, beside a longer loop that masks."""
    loop = [product] * (2 * dim // 16) + ["v_exp_f32"] * others
    text = "".join(f"\t{code} v0\n" for code in [*loop, after] if code)
    report = Report("portable_forward", 100, spilled, 0, 1, 1, text, [[*loop, "v_cndmask_b32"], ["s_add_i32"], loop])
    return [Pass(report.name, Tiles(16, 16, 1, 1), dim, [report])]


def test_cost_counts_the_unmasked_loop_for_each_useful_flop():
    (made,) = forward(64, others=92)
    assert made.cost == pytest.approx(1e6 * 100 / (4 * 16 * 16 * 64))
    assert made.repeats == 1
    assert not list(budgets.broken(TARGET, Call(64), [made]))


@pytest.mark.parametrize(
    ("changes", "options", "complaint"),
    [
        ({"product": "v_fma_f32"}, ("causal",), "no matrix instruction"),
        ({"spilled": 4}, ("causal", "packed"), "spills 4 bytes"),
        ({"after": "buffer_atomic_add_f32"}, ("causal", "dropout"), "has atomics"),
    ],
)
def test_each_fault_gets_its_own_complaint(changes, options, complaint):
    (found,) = budgets.broken(TARGET, Call(64, options=options), forward(64, **changes))
    assert complaint in found


@pytest.mark.parametrize(("others", "cliffs"), [(203, 0), (205, 1)])
def test_head_dim_128_may_cost_a_tenth_more_than_64(others, cliffs):
    by_call = {Call(64): forward(64, others=92), Call(128): forward(128, others=others)}
    assert len(list(budgets.cliffs(TARGET, by_call))) == cliffs


def on_nvidia(arch, call=None, *, opcode="NOP", registers=128, spilled=0, shared=0, columns=0, resident=0):
    """The target, a forward of four warps on it, and the complaints."""
    target, text = Target("nvidia", arch, arch, triton=(3, 6)), f"  /*0000*/  {opcode} ;"
    report = Report("portable_forward", registers, spilled, shared, 4, 2, text, [["HMMA"]], tensor_columns=columns)
    made = Pass(report.name, Tiles(64, 64, 4, 2, resident=resident), 64, [report])
    return target, report, list(budgets.broken(target, call or Call(64), [made]))


@pytest.mark.parametrize(
    ("arch", "changes", "complaint"),
    [
        ("sm100", {"columns": 1024}, "needs 1024 columns of tensor memory, and there are 512"),
        ("sm100", {"opcode": "ATOMG.E.ADD"}, "has atomics"),
        ("sm89", {"shared": 100 << 10}, "there are 101376"),
        ("sm86", {"shared": 50 << 10, "resident": 2}, "counts on 2 programs a unit, and there is room for 1"),
        ("sm80", {"spilled": 8}, "spills 8 bytes"),
        ("sm121", {"spilled": 8, "call": Call(512, options=("packed",))}, "spills 8 bytes"),
        ("sm86", {"spilled": 8, "call": Call(128, options=("causal", "paged"), queries=16)}, "spills 8 bytes"),
    ],
)
def test_each_fault_on_nvidia_gets_its_own_complaint(arch, changes, complaint):
    (found,) = on_nvidia(arch, **changes)[2]
    assert complaint in found


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("sm103", {"columns": 512, "shared": 227 << 10, "opcode": "ATOMS.OR"}),
        ("sm90", {"spilled": 8}),
        ("sm86", {"spilled": 8, "call": Call(64, options=("causal", "dropout"))}),
    ],
)
def test_what_nvidia_allows_gets_no_complaint(arch, changes):
    assert not on_nvidia(arch, **changes)[2]


@pytest.mark.parametrize(
    ("arch", "changes", "programs"),
    [
        ("sm80", {"registers": 168}, 3),
        ("sm80", {"registers": 169}, 2),
        ("sm86", {"shared": 49 << 10}, 2),
        ("sm86", {"shared": 50 << 10}, 1),
        ("sm100", {"columns": 256}, 2),
    ],
)
def test_the_scarcest_of_registers_and_memories_limits_the_programs_on_a_multiprocessor(arch, changes, programs):
    assert programs_that_fit(*on_nvidia(arch, **changes)[:2]) == programs


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx1100", "gfx942"])
def test_an_atomic_on_16_bits_is_found_whatever_instructions_it_becomes(arch):
    done = run_python(Path(__file__).with_name("atomics_job.py"), arch)
    assert done.stdout.splitlines() == ["[]", *["['add has 16-bit atomics']"] * 2], done.stderr
