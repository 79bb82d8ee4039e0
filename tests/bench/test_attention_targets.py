"""The verdicts, on made-up speeds that just meet every target."""

from dataclasses import replace

import pytest

from warpwave.bench.attention import targets
from warpwave.bench.attention.grid import facts_of, label_of
from warpwave.bench.attention.sections import PAIRED
from warpwave.bench.attention.targets import FULL
from warpwave.bench.results import Result, Row

OURS = ("hopper", "portable")


def row_of(section, case, measure, unit, **values):
    results = {name: Result(name in OURS, value=x, default=name == "hopper") for name, x in values.items()}
    return Row(section, label_of(case), facts_of(case), measure, unit, results)


@pytest.fixture
def rows():
    rows = [
        Row("blas", "", {"dtype": "bfloat16"}, "product", "TFLOP/s", {"torch.mm": Result(False, value=rate)})
        for rate in (118, 50)
    ]
    for measure, portable, hopper in (("forward", 70.5, 109), ("backward", 60.5, 95)):
        cudnn = hopper / 1.09
        for case, _ in FULL.trials("dense"):
            rows += [row_of("dense", case, measure, "TFLOP/s", hopper=hopper, portable=portable, cudnn=cudnn, flash=50)]
        for section, (column, unit) in PAIRED.items():
            for case, _ in FULL.trials(section):
                values = {"hopper": 99.5 if unit == "us" else 95.5, column: 100}
                if (section, case.dim) in (("odd-dims", 96), ("odd-dims", 192)):
                    values |= {"hopper": 89.5, "cudnn": 81, "flash": 200}
                rows += [row_of(section, case, measure, unit, **values)]
        for case, base in FULL.trials("large"):
            rows += [row_of("large", case, measure, "TFLOP/s", hopper=201, portable=101)]
            rows += [row_of("large", base, measure, "TFLOP/s", hopper=200, portable=100)]
    return rows + [
        row_of("first-call", x, "forward+backward", "s", hopper=9.9, portable=9.9) for x in FULL.first_calls()
    ]


def unmet(rows):
    return [f"{verdict}: {section}: {aim}" for section, aim, verdict, *_ in targets.verdicts(rows) if verdict != "met"]


def chosen(rows, section, measure, **facts):
    found = [x for x in rows if (x.section, x.measure) == (section, measure) and facts.items() <= x.case.items()]
    assert found
    return found


def test_every_target_can_be_met(rows):
    assert unmet(rows) == []
    assert len(list(targets.verdicts(rows))) == 51


def test_the_cases_are_those_that_the_targets_name():
    dense = [case for case, _ in FULL.trials("dense")]
    assert len(dense) == 3 * 2 * 7
    assert (dense[0].lengths, dense[-1].lengths, dense[-1].dim) == ((512,) * 32, (32768,), 256)
    assert {(len(case.lengths), case.heads) for trial in FULL.trials("large") for case in trial} == {(4, 48)}
    assert {case.lengths[0] for case, _ in FULL.trials("edge")} == {4097, 16385, 32769}
    for section in ("odd-dims", "v-dim", "grouped", "fp16"):
        assert {case.lengths[0] for case, _ in FULL.trials(section)} >= {512, 32768}
    for section in ("grouped", "fp16", "edge"):
        assert {case.dim for case, _ in FULL.trials(section)} == {64, 128, 256}


ONE = {"length": 4096, "causal": True}
TIME = "time over the next power of 2"


@pytest.mark.parametrize(
    ("section", "measure", "facts", "name", "factor", "aim"),
    [
        ("dense", "forward", {}, "cudnn", 1.02, "forward over the faster peer, mean"),
        ("dense", "backward", {"dim": 256, **ONE}, "cudnn", 1.15, "backward over the faster peer, worst"),
        ("dense", "forward", {}, "portable", 0.99, "forward on portable over flash, mean"),
        ("dense", "backward", {}, "portable", 0.99, "backward on portable over flash, mean"),
        ("odd-dims", "backward", {"dim": 72, **ONE}, "hopper", 1.01, f"backward {TIME}, dim 72, most"),
        ("odd-dims", "forward", {"dim": 96}, "power of 2", 0.99, f"forward {TIME}, dim 96, mean at most"),
        ("odd-dims", "forward", {"dim": 192}, "cudnn", 0.99, "forward over the faster peer, dim 192, mean"),
        ("odd-dims", "backward", {"dim": 96}, "flash", 0.4, "backward over the faster peer, dim 96, mean"),
        ("v-dim", "forward", ONE, "hopper", 1.01, f"forward {TIME}, dim 192/128, most"),
        ("large", "forward", {"dim": 64, **ONE}, "portable", 1.02, "forward on portable, dim 128 over dim 64, worst"),
        ("large", "backward", {"dim": 128, **ONE}, "hopper", 0.99, "backward on hopper, dim 128 over dim 64, worst"),
        ("grouped", "backward", {"dim": 64, **ONE}, "hopper", 0.99, "backward over the plain case, worst"),
        ("fp16", "forward", {"dim": 128, **ONE}, "hopper", 0.99, "forward over the plain case, worst"),
        ("edge", "forward", {"dim": 128, "length": 4097}, "plain", 1.01, "forward over the plain case, worst"),
        ("first-call", "forward+backward", {"dim": 256}, "hopper", 1.02, "seconds on hopper, most"),
    ],
)
def test_falling_just_short_misses_that_target_and_no_other(rows, section, measure, facts, name, factor, aim):
    for row in chosen(rows, section, measure, **facts):
        row.results[name].value *= factor
    assert unmet(rows) == [f"missed: {section}: {aim}"]


def test_one_dim_cannot_hide_behind_the_others(rows):
    for dim, factor in ((64, 0.91), (256, 1.2)):
        for row in chosen(rows, "dense", "backward", dim=dim):
            row.results["hopper"].value *= factor
    assert unmet(rows) == ["missed: dense: backward over the faster peer, dim 64, mean"]


def test_the_peak_is_the_best_cell_at_dim_128_over_the_best_product_of_the_same_run(rows):
    aims = [f"dense: {measure} over the best of blas, dim 128, best" for measure in ("forward", "backward")]
    assert unmet(rows[2:]) == [f"incomplete: {aim}" for aim in aims]
    rows[1].results["torch.mm"].value = 119
    assert unmet(rows) == [f"missed: {aim}" for aim in aims]
    chosen(rows, "dense", "forward", dim=128)[0].results["hopper"].value = 110
    chosen(rows, "dense", "backward", dim=256)[0].results["hopper"].value = 110
    assert unmet(rows) == [f"missed: {aims[1]}"]


def test_no_target_is_met_against_the_slower_peer_alone(rows):
    chosen(rows, "dense", "forward", dim=256)[0].results["cudnn"] = Result(False, "skipped", reason="no kernel")
    assert unmet(rows) == [
        f"incomplete: dense: forward over the faster peer, {words}; no cudnn in 1"
        for words in ("mean", "dim 256, mean", "worst")
    ]


@pytest.mark.parametrize("status", ["skipped", "wrong", "not run"])
def test_no_target_is_met_without_every_cell(rows, status):
    row = chosen(rows, "grouped", "forward")[0]
    if status == "not run":
        rows.remove(row)
    else:
        row.results["hopper"] = Result(True, status, reason="because")
    assert unmet(rows) == ["incomplete: grouped: forward over the plain case, worst"]


def test_a_kernel_that_users_do_not_get_by_default_is_pointed_out(rows):
    for row in chosen(rows, "dense", "forward", dim=256):
        row.results["hopper"].default = False
    assert unmet(rows) == ["missed: dense: share of cases where hopper is the default"]


def test_a_run_in_fp16_is_judged_only_beside_bf16(rows):
    rows = [replace(row, case=row.case | {"dtype": "float16"}) for row in rows]
    assert {section for section, *_ in targets.verdicts(rows)} == {"fp16"}
